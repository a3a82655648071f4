"""Layouts that split axes and reorder them, written as einops patterns.

einops itself copies at every step. Here each step returns a view.
"""

import functools
import math
import re
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

import numpy as np

from moeconv.experts import Shape
from moeconv.layouts.layout import dense


class Rearrange:
    """For example, `Rearrange("(tile a b) k -> (tile b a) k", a=8, b=4)`."""

    def __init__(self, pattern: str, **sizes: int) -> None:
        self._pattern, self._sizes = pattern, tuple(sizes.items())

    def shape(self, shape: Shape) -> Shape:
        return _solve(self._pattern, self._sizes, shape).result

    def apply(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        return _reorder(batch, *_solve(self._pattern, self._sizes, shape).forward)

    def undo(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        return _reorder(batch, *_solve(self._pattern, self._sizes, shape).backward)


class _Solution(NamedTuple):
    result: Shape
    forward: tuple[Shape, list[int]]  # the named axes' sizes, and their new order
    backward: tuple[Shape, list[int]]


@functools.lru_cache(4096)
def _solve(pattern: str, given: tuple[tuple[str, int], ...], shape: Shape) -> _Solution:
    before, after = (
        [group.strip("()").split() for group in re.findall(r"\(.*?\)|\w+", side)]
        for side in pattern.split("->")
    )
    sizes = dict(given)
    for group, length in zip(before, shape, strict=True):
        (free,) = (name for name in group if name not in sizes)
        sizes[free], rest = divmod(length, math.prod(sizes.get(name, 1) for name in group))
        assert not rest, f"{shape} is not aligned for {pattern} with {given}"
    old, new = ([name for group in side for name in group] for side in (before, after))
    return _Solution(
        tuple(math.prod(sizes[name] for name in group) for group in after),
        (tuple(sizes[name] for name in old), [old.index(name) for name in new]),
        (tuple(sizes[name] for name in new), [new.index(name) for name in old]),
    )


def _reorder(batch: np.ndarray, sizes: Shape, order: list[int]) -> np.ndarray:
    batch, axes = split_axes(batch, sizes)
    return batch.transpose([0, *(axis for named in order for axis in axes[named])])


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
    held_bounds, wanted_bounds = (
        list(accumulate(shape, mul, initial=1)) for shape in (held, wanted)
    )
    bounds = sorted({*held_bounds, *wanted_bounds})
    if any(high % low for low, high in pairwise(bounds)):
        return None
    axes = tuple(
        range(bounds.index(a) + 1, bounds.index(b) + 1) for a, b in pairwise(wanted_bounds)
    )
    return tuple(high // low for low, high in pairwise(bounds)), axes
