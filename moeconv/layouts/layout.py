"""What a layout is, and how layouts are chained.

A layout acts on a batch: axis 0 counts experts, and the remaining axes, read in C order, are
one expert's array of a given `shape`. They may split that shape more finely. This lets a chain
of moves stay a single strided view, so that the bytes are copied once, by whoever reads it.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from moeconv.experts import Shape
from moeconv.layouts.arrays import contiguous


class Layout(Protocol):
    """Each method takes the shape of one expert's array before the move."""

    def shape(self, shape: Shape) -> Shape: ...

    def apply(self, batch: np.ndarray, shape: Shape) -> np.ndarray: ...

    def undo(self, batch: np.ndarray, shape: Shape) -> np.ndarray: ...


class Chain:
    """Layouts applied in turn."""

    def __init__(self, *layouts: Layout) -> None:
        self.layouts: Sequence[Layout] = layouts

    def shape(self, shape: Shape) -> Shape:
        for layout in self.layouts:
            shape = layout.shape(shape)
        return shape

    def apply(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        for layout in self.layouts:
            batch, shape = layout.apply(batch, shape), layout.shape(shape)
        return batch

    def undo(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        if not self.layouts:
            return batch
        first, *rest = self.layouts
        return first.undo(Chain(*rest).undo(batch, first.shape(shape)), shape)


def dense(batch: np.ndarray, shape: Shape) -> np.ndarray:
    """The batch as a contiguous [experts, *shape] array."""
    return contiguous(batch).reshape(len(batch), *shape)
