"""Giving gate and up one global scale, for a kernel that has a single scalar for both.

The larger scale is kept, so nothing overflows. The ratio goes into the other matrix's nearest
E4M3 numbers: its block scales if it has any, or else its codes.
"""

import dataclasses

import numpy as np

from moeconv.experts import Matrices
from moeconv.formats import Format
from moeconv.formats.dtypes import round_to_e4m3
from moeconv.layouts.arrays import compiled
from moeconv.transforms.recode import MAGNITUDES, count_magnitudes, loss, recode
from moeconv.transforms.transform import Loss, ValueTransform


def _smaller(matrices: Matrices) -> np.ndarray:
    return matrices.global_scale < matrices.global_scale.max(axis=1, keepdims=True)


@compiled
def _weigh(codes: np.ndarray, scales: np.ndarray, squares: np.ndarray, sums: np.ndarray) -> None:
    """Add each block's squared codes to the bin of its scale."""
    width = codes.shape[1] // scales.shape[1]
    for row in range(scales.shape[0]):
        for block in range(scales.shape[1]):
            total = np.float32(0)
            for column in range(width):
                total += squares[codes[row, block * width + column]]
            sums[scales[row, block]] += total


def _raise_to_larger(matrices: Matrices, expert: int, role: int, format: Format) -> Loss:
    old, new = matrices.global_scale[expert, role], matrices.global_scale[expert].max()
    codes = matrices.parts["codes"][expert, role]
    if format.scales:
        assert format.codes.values is not None
        absorbing, counts = matrices.parts["scales"][expert, role], np.zeros(len(MAGNITUDES))
        _weigh(codes, absorbing, (format.codes.values.reshape(256, -1) ** 2).sum(axis=1), counts)
    else:
        absorbing, counts = codes, count_magnitudes(codes, (1, 1))
    before = MAGNITUDES * np.float64(old)
    table = round_to_e4m3(before / new)
    recode(absorbing, table[None, None])
    matrices.global_scale[expert, role] = new
    return loss(counts, before, MAGNITUDES[table] * np.float64(new))


MERGE_SCALES = ValueTransform(
    name="merge_gate_up_scales",
    lossy=True,
    reason="gate and up have different global scales, and this kernel has one scalar for both",
    touches=_smaller,
    change=_raise_to_larger,
    alters=lambda format: ["scales" if format.scales else "codes", "global_scale"],
    concerns=lambda spec: spec.activation.gated,
)

MERGE_SCALES_IF_CLAMPED = dataclasses.replace(
    MERGE_SCALES,
    reason="gate and up have different global scales, and this kernel clamps both in one unit",
    concerns=lambda spec: bool(spec.activation.constants),
)
