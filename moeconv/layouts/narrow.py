"""Float32 values, stored in a narrower type that holds them exactly."""

from dataclasses import dataclass

import numpy as np

from moeconv.errors import Refusal
from moeconv.experts import Shape
from moeconv.formats.dtypes import from_float32, to_float32


@dataclass(frozen=True)
class Narrow:
    dtype: str

    def shape(self, shape: Shape) -> Shape:
        return shape

    def apply(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        narrowed = from_float32(batch, self.dtype)
        inexact = to_float32(narrowed, self.dtype) != batch
        if inexact.any():
            raise Refusal(
                f"this kernel takes {self.dtype} values, which cannot hold the checkpoint's "
                f"{batch[inexact][0]}.",
                "Choose another --backend.",
                code="bad_values",
            )
        return narrowed

    def undo(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        return to_float32(batch, self.dtype)
