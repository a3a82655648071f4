"""DeepGEMM's packed scales on sm100: four exponents in an int32, one row for every weight row."""

from dataclasses import dataclass

import numpy as np

from moeconv.experts import Shape, ceil_div
from moeconv.layouts.layout import dense


@dataclass(frozen=True)
class PackExponents:
    """Bytes [rows, blocks] to int32 [ceil(blocks / 4), rows * repeat]: stored transposed."""

    repeat: int

    def shape(self, shape: Shape) -> Shape:
        rows, blocks = shape
        return ceil_div(blocks, 4), rows * self.repeat

    def apply(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        padded = np.pad(dense(batch, shape), ((0, 0), (0, 0), (0, -shape[1] % 4)))
        words = padded.view(np.uint32).transpose(0, 2, 1)
        return np.broadcast_to(words[..., None], (*words.shape, self.repeat))

    def undo(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        words = dense(batch, self.shape(shape))[..., :: self.repeat].transpose(0, 2, 1)
        return words.copy().view(np.uint8)[..., : shape[1]]
