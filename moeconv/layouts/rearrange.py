"""Layouts that split axes and reorder them, written as einops patterns.

einops itself copies at every step. Here each step returns a view.
"""

import functools
import math
import re
from itertools import accumulate, pairwise
from operator import mul

import numpy as np

from moeconv.experts import Shape
from moeconv.layouts.layout import dense


class Rearrange:
    """For example, `Rearrange("(tile a b) k -> (tile b a) k", a=8, b=4)`."""

    def __init__(self, pattern: str, **sizes: int) -> None:
        self._before, self._after = (
            [group.strip("()").split() for group in re.findall(r"\(.*?\)|\w+", side)]
            for side in pattern.split("->")
        )
        self._given = sizes

    def shape(self, shape: Shape) -> Shape:
        sizes = self._sizes(shape)
        return tuple(math.prod(sizes[name] for name in group) for group in self._after)

    def apply(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        return _reorder(batch, self._sizes(shape), self._before, self._after)

    def undo(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        return _reorder(batch, self._sizes(shape), self._after, self._before)

    def _sizes(self, shape: Shape) -> dict[str, int]:
        sizes = dict(self._given)
        for group, length in zip(self._before, shape, strict=True):
            (free,) = (name for name in group if name not in self._given)
            sizes[free], rest = divmod(length, math.prod(self._given.get(n, 1) for n in group))
            assert not rest, f"{shape} is not aligned for {group} with {self._given}"
        return sizes


def _reorder(
    batch: np.ndarray, sizes: dict[str, int], before: list[list[str]], after: list[list[str]]
) -> np.ndarray:
    names = [name for group in before for name in group]
    batch, axes = split_axes(batch, tuple(sizes[name] for name in names))
    order = [axis for group in after for name in group for axis in axes[names.index(name)]]
    return batch.transpose(0, *order)


def split_axes(batch: np.ndarray, shape: Shape) -> tuple[np.ndarray, tuple[range, ...]]:
    """The batch, reshaped so that each axis of `shape` is a run of its axes; and those runs."""
    refinement = _refine(batch.shape[1:], shape)
    if refinement is None:
        return split_axes(dense(batch, shape), shape)
    finer, axes = refinement
    return batch.reshape(len(batch), *finer), axes  # splitting an axis never copies


@functools.lru_cache(4096)
def _refine(held: Shape, wanted: Shape) -> tuple[Shape, tuple[range, ...]] | None:
    """The coarsest shape that splits both, if there is one."""
    held_cuts, wanted_cuts = (list(accumulate(shape, mul, initial=1)) for shape in (held, wanted))
    cuts = sorted({*held_cuts, *wanted_cuts})
    if any(high % low for low, high in pairwise(cuts)):
        return None
    axes = tuple(range(cuts.index(a) + 1, cuts.index(b) + 1) for a, b in pairwise(wanted_cuts))
    return tuple(high // low for low, high in pairwise(cuts)), axes
