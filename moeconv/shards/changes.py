"""The record of every value that differs from the source's."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from moeconv.formats import Format
from moeconv.runtime.spans import to_spans
from moeconv.transforms.transform import Loss, ValueTransform


@dataclass(frozen=True)
class Change:
    """What one transform did to one layer on one rank."""

    layer: str
    rank: int
    step: str
    lossy: bool
    parts: list[str]  # of each matrix: "codes", "scales" or "global_scale"
    experts: dict[str, str]  # by role: those whose matrix changed, as in "0,2-5"
    squared_error: float
    squared_norm: float


@dataclass(frozen=True)
class LossyStep:
    layer: str
    step: str
    relative_error: float  # L2, of the weights, over the matrices that changed
    inherited: bool = False  # it was applied in making the source, which was shards or their merge


@dataclass(frozen=True)
class Repair:
    """A fault of the source that the output does not have. `merge` undoes the repair."""

    step: str
    cause: str  # what is wrong with the source
    stock: str  # what an engine does with the source: "refuses", "wrong" or "unknown"


class Ledger:
    """Collects changes matrix by matrix. The result does not depend on their order."""

    def __init__(self, layer: str, format: Format) -> None:
        self._layer, self._format = layer, format
        self._losses: dict[tuple[int, ValueTransform], dict[tuple[str, int], Loss]] = {}

    def add(self, rank: int, step: ValueTransform, role: str, expert: int, loss: Loss) -> None:
        self._losses.setdefault((rank, step), {})[role, expert] = loss

    def changes(self, rank: int) -> list[Change]:
        return [
            Change(
                self._layer,
                rank,
                step.name,
                step.lossy,
                step.alters(self._format),
                {role: to_spans(e for r, e in losses if r == role) for role, _ in sorted(losses)},
                _sum(loss.squared_error for loss in losses.values()),
                _sum(loss.squared_norm for loss in losses.values()),
            )
            for (owner, step), losses in sorted(self._losses.items(), key=lambda i: i[0][1].name)
            if owner == rank
        ]


def lossy_steps(changes: Iterable[Change]) -> list[LossyStep]:
    groups: dict[tuple[str, str], list[Change]] = defaultdict(list)
    for change in changes:
        if change.lossy:
            groups[change.layer, change.step].append(change)
    steps = []
    for key, group in groups.items():
        error, norm = _sum(c.squared_error for c in group), _sum(c.squared_norm for c in group)
        steps.append(LossyStep(*key, float(f"{math.sqrt(error / norm):.6g}") if norm else 0.0))
    return steps


def _sum(values: Iterable[float]) -> float:
    """Rounded, so that the manifest does not show how a processor orders additions."""
    return float(f"{math.fsum(values):.9g}")
