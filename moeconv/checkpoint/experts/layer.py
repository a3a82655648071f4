"""One layer of routed experts, and where each of its arrays lies in the source."""

from dataclasses import dataclass
from typing import Any

from moeconv.checkpoint.experts.names import Kind, NamePattern
from moeconv.experts import Gemm, gemms
from moeconv.formats import Format
from moeconv.io.header import Entries, Entry


@dataclass(frozen=True)
class TensorGroup:
    """The tensors of one name pattern: one for each expert, or a single stack of them all."""

    pattern: NamePattern
    kind: Kind
    order: tuple[int, int, int]  # of one expert's [roles, rows, columns], as stored
    entries: dict[int, Entry]  # by expert

    def __reduce__(self) -> tuple[Any, ...]:
        return _group, (
            self.pattern,
            self.kind,
            self.order,
            [*self.entries],
            Entries(self.entries.values()),
        )

    @property
    def dtype(self) -> str:
        return next(iter(self.entries.values())).dtype

    def roles_in(self, gemm: Gemm) -> slice:
        first = gemm.roles.index(self.pattern.roles[0])
        return slice(first, first + len(self.pattern.roles))

    def locate(self, expert: int) -> tuple[Entry, int]:
        """The tensor that holds an expert, and the offset in its file where the expert starts."""
        if not self.pattern.stacked:
            return self.entries[expert], self.entries[expert].offset
        stack = self.entries[0]
        return stack, stack.offset + expert * (stack.nbytes // stack.shape[0])


def _group(
    pattern: NamePattern,
    kind: Kind,
    order: tuple[int, int, int],
    experts: list[int],
    entries: Entries,
) -> TensorGroup:
    return TensorGroup(pattern, kind, order, dict(zip(experts, entries, strict=True)))


@dataclass(frozen=True)
class SourceLayer:
    prefix: str
    format: Format
    experts: int
    hidden: int
    intermediate: int
    gated: bool
    tensor_groups: tuple[TensorGroup, ...]

    @property
    def gemms(self) -> tuple[Gemm, Gemm]:
        return gemms(self.gated)

    def gemm_of(self, group: TensorGroup) -> Gemm:
        return self.gemms["down" in group.pattern.roles]

    @property
    def scale_dtype(self) -> str:
        """The narrowest type that holds all of its float scales."""
        dtypes = {entry.dtype for entry in self.entries("scales")}
        return dtypes.pop() if len(dtypes) == 1 else "F32"

    def has(self, kind: Kind) -> bool:
        return any(group.kind == kind for group in self.tensor_groups)

    def find(self, gemm: Gemm, kind: Kind) -> list[TensorGroup]:
        return [
            g for g in self.tensor_groups if g.kind == kind and g.pattern.roles[0] in gemm.roles
        ]

    def entries(self, *kinds: Kind) -> list[Entry]:
        """The layer's tensors of these kinds, or all of them."""
        chosen = (group for group in self.tensor_groups if not kinds or group.kind in kinds)
        return [entry for group in chosen for entry in group.entries.values()]
