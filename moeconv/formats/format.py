"""What a quantization format declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from moeconv.experts import Part, ceil_div
from moeconv.formats.dtypes import storage_dtype

WHOLE_ROW = 2**62  # as a block's width: one element a row, whatever the row's length


@dataclass(frozen=True)
class PartFormat:
    """How one part of a quantized matrix, such as its codes or its block scales, is held."""

    dtypes: tuple[str, ...]  # as checkpoints type it
    block: tuple[int, int]  # the weights that one element covers
    values: np.ndarray | None  # the meaning of each byte; None where it is held as float32
    pad: float
    valid: Callable[[np.ndarray], bool] | None = None  # None where every element is
    combine: Literal["multiply", "subtract"] = "multiply"  # with the values so far

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.values is None else np.uint8)

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        return ceil_div(rows, self.block[0]), ceil_div(columns, self.block[1])

    def packing(self, dtype: str) -> int:
        """How many of the held elements lie in one of a checkpoint's: bytes, in a wider word."""
        return 1 if self.values is None else storage_dtype(dtype).itemsize

    def stored_shape(self, dtype: str, rows: int, columns: int) -> tuple[int, int]:
        rows, columns = self.shape(rows, columns)
        return rows, ceil_div(columns, self.packing(dtype))


def finite(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all())


def finite_and_unsigned(scales: np.ndarray) -> bool:
    return bool(((scales >= 0) & (scales < np.inf)).all())


def no_e4m3_nan(codes: np.ndarray) -> bool:
    # The NaNs 0xFF and 0x7F are the largest unsigned and signed bytes; a maximum makes no copy.
    return bool(codes.max() < 0xFF and codes.view(np.int8).max() < 0x7F)


def no_e8m0_nan(scales: np.ndarray) -> bool:
    return bool(scales.max() < 0xFF)


BIAS = PartFormat(("BF16", "F32", "F16"), (1, WHOLE_ROW), None, 0, finite)


@dataclass(frozen=True)
class Format:
    """A weight is its code's value, combined with each further part in order, times the matrix's
    global scale."""

    name: str
    parts: dict[Part, PartFormat]  # "codes" first; then any of "scales", zero points and the like
    has_global_scale: bool

    @property
    def codes(self) -> PartFormat:
        return self.parts["codes"]

    @property
    def scales(self) -> PartFormat | None:
        return self.parts.get("scales")

    def part_formats(self, biased: bool) -> dict[Part, PartFormat]:
        return self.parts | ({"bias": BIAS} if biased else {})
