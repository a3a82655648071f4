"""Requantizing block FP8 so that every scale is a power of two.

The arithmetic is DeepGEMM's `per_block_cast_to_fp8`, in float32. A block whose scale already is
a power of two keeps its bytes. No matrix is dequantized: a block has only 127 magnitudes, so their
histogram gives its largest value and the exact error, and a table recodes it.
"""

import numpy as np

from moeconv.experts import Matrices
from moeconv.formats import Format
from moeconv.formats.dtypes import E4M3_MAX, E8M0, round_to_e4m3
from moeconv.transforms.recode import MAGNITUDES, count_magnitudes, loss, recode
from moeconv.transforms.transform import Loss, ValueTransform

_SMALLEST_AMAX = np.float32(1e-4)


def _is_exponent(scales: np.ndarray) -> np.ndarray:
    return (np.frexp(scales)[0] == 0.5) & (scales >= E8M0[0])


def _ceil_to_ue8m0(scales: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(scales)
    return np.ldexp(np.float32(1), exponent - (fraction == 0.5))


def _has_mantissas(matrices: Matrices) -> np.ndarray:
    if "scales" not in matrices.parts:
        return np.zeros(matrices.global_scale.shape, bool)
    return np.asarray(~_is_exponent(matrices.parts["scales"]).all(axis=(2, 3)))


def _requantize(matrices: Matrices, expert: int, role: int, format: Format) -> Loss:
    codes, scales = matrices.parts["codes"][expert, role], matrices.parts["scales"][expert, role]
    counts = count_magnitudes(codes, scales.shape)
    before = scales[..., None] * MAGNITUDES  # [block rows, block columns, 127]
    amax = np.where(counts > 0, before, 0).max(axis=-1)
    ceiling = _ceil_to_ue8m0(np.maximum(amax, _SMALLEST_AMAX) / np.float32(E4M3_MAX))
    scales[...] = np.where(_is_exponent(scales), scales, ceiling)
    tables = round_to_e4m3(before / scales[..., None])
    recode(codes, tables)
    return loss(counts, before, MAGNITUDES[tables] * scales[..., None])


REQUANTIZE_UE8M0 = ValueTransform(
    name="requantize_ue8m0",
    lossy=True,
    reason="this kernel takes only powers of two as scales, so blocks must be requantized to UE8M0",
    touches=_has_mantissas,
    change=_requantize,
    alters=lambda format: ["codes", "scales"],
)
