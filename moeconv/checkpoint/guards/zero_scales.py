"""Scales of 0 that would erase weights.

A quantizer divides by the scale. So where it gave 0, the codes are zeros, NaNs or its largest.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.scalars import Scalars, scalar_name
from moeconv.checkpoint.guards.samples import codes_and_scales, sampled_scales, stored_part
from moeconv.errors.problems import GET_AGAIN, Problem
from moeconv.experts import Gemm
from moeconv.formats.dtypes import E8M0
from moeconv.stores.store import Store

_LEAST = 256  # erased weights of a matrix that are reported
_IN_A_ROW = 8  # of scales that are bytes, whose range is so narrow that one may underflow


def is_zero(scales: np.ndarray) -> np.ndarray:
    """An exponent's zero byte means 2**-127."""
    return np.asarray(np.abs(scales) <= E8M0[0])


def zeroed_global_scale(store: Store, layer: SourceLayer, scalars: Scalars) -> Problem | None:
    """Of the first that is not an idle expert's, which `zero_matrix` repairs."""
    for gemm, zero in scalars.all_zero.items():
        for expert, role in np.argwhere(zero).tolist():
            name = scalar_name(layer, gemm, "global_scale", expert, role)
            if 2 * (count := int(zero[:, role].sum())) > layer.experts > 1:
                cause = f"{name} is 0, as it is for {count} of the {layer.experts} experts."
                return Problem("zero_scale", cause, GET_AGAIN)
            if not _is_idle(store, layer, scalars, gemm, expert, role):
                cause = f"{name} is 0, which would erase a matrix that holds weights."
                return Problem("zero_scale", cause, GET_AGAIN)
    return None


def _is_idle(
    store: Store, layer: SourceLayer, scalars: Scalars, gemm: Gemm, expert: int, role: int
) -> bool:
    """Whether its block scales or its codes are all NaN or zero."""
    for part, part_format in reversed(layer.format.parts.items()):  # the smaller first
        assert part_format.values is not None
        nothing = ~np.nan_to_num(part_format.values).reshape(256, -1).any(axis=1)
        if nothing[stored_part(store, layer, scalars, gemm, part, expert)[role]].all():
            return True
    return False


def zeroed_block_scales(
    store: Store, layer: SourceLayer, scalars: Scalars, experts: list[int]
) -> Problem | None:
    """Padding has zero scales in every expert, so only the one that has the most is decoded."""
    groups = [group for group in layer.tensor_groups if experts and group.kind == "scales"]
    for group in groups:
        gemm = layer.gemm_of(group)
        zero = is_zero(sampled_scales(store, layer, group, experts))
        if zero.any() and layer.format.parts["scales"].values is not None:
            windows = sliding_window_view(zero, min(_IN_A_ROW, zero.shape[1]), axis=1)
            zero = np.asarray(windows.all(axis=2))
        zeros = zero.sum(axis=1)
        zeros[scalars.all_zero[gemm][experts, group.roles_in(gemm)].any(axis=1)] = 0
        if not zeros.any():
            continue
        expert = experts[zeros.argmax()]
        roles = map(gemm.roles.index, group.pattern.roles)
        count = sum(_erased(store, layer, scalars, gemm, expert, role) for role in roles)
        if count >= _LEAST:
            return Problem(
                "zero_scale",
                f"{group.locate(expert)[0].name} has scales of 0, which would erase {count:,} "
                f"weights of expert {expert}.",
                GET_AGAIN,
            )
    return None


def _erased(
    store: Store, layer: SourceLayer, scalars: Scalars, gemm: Gemm, expert: int, role: int
) -> int:
    assert layer.format.codes.values is not None
    largest, count = np.nanmax(layer.format.codes.values), 0
    for codes, scales in codes_and_scales(store, layer, scalars, gemm, expert, role):
        if np.isnan(scales).any():  # the reader refuses that, with its position
            return 0
        sizes = np.abs(codes[is_zero(scales)])
        count += int(np.count_nonzero((sizes > 0) & (sizes < largest)))
    return count
