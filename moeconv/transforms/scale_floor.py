"""Raising a dead expert's block scales, near 1e-23, for a kernel that overflows on them."""

import numpy as np

from moeconv.experts import Matrices
from moeconv.formats import Format
from moeconv.transforms.recode import MAGNITUDES, count_magnitudes, loss
from moeconv.transforms.transform import Loss, ValueTransform

FLOOR = np.float32(1e-10)  # as in vLLM's prepare_fp8_moe_layer_for_fi


def _below_floor(matrices: Matrices) -> np.ndarray:
    if "scales" not in matrices.parts:
        return np.zeros(matrices.global_scale.shape, bool)
    return matrices.parts["scales"].min(axis=(2, 3)) < FLOOR


def _raise_to_floor(matrices: Matrices, expert: int, role: int, format: Format) -> Loss:
    codes, scales = matrices.parts["codes"][expert, role], matrices.parts["scales"][expert, role]
    before = scales[..., None] * MAGNITUDES
    np.maximum(scales, FLOOR, out=scales)
    return loss(count_magnitudes(codes, scales.shape), before, scales[..., None] * MAGNITUDES)


FLOOR_SCALES = ValueTransform(
    name="floor_block_scales",
    lossy=False,
    reason=(
        "block scales below 1e-10, a dead expert's, overflow this kernel, and are raised to that"
    ),
    touches=_below_floor,
    change=_raise_to_floor,
    alters=lambda format: ["scales"],
)
