"""Nibbles that hold an integer plus 8, stored in two's complement."""

import numpy as np

from moeconv.experts import Shape


class SignedNibbles:
    def shape(self, shape: Shape) -> Shape:
        return shape

    def apply(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        return batch ^ np.uint8(0x88)

    undo = apply
