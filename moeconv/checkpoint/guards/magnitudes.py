"""Whether a layer's decoded weights have a size that training gives.

A scale that is inverted, missing or applied twice makes them thousands of times too large or small.
"""

import math

import numpy as np

from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.checkpoint.guards.samples import codes_and_scales, sampled_scales
from moeconv.errors.problems import Problem
from moeconv.experts import Gemm
from moeconv.stores.store import Store

# Of the root mean square, which is near 0.02 in trained experts. Idle experts do decay to nothing,
# so both limits are on a layer's largest matrix.
LARGEST, SMALLEST = 50.0, 1e-4

EXPORT_AGAIN = "Export the checkpoint again."


@np.errstate(all="ignore")
def implausible_size(
    store: Store, layer: SourceLayer, scalars: Scalars, experts: list[int]
) -> Problem | None:
    if not experts:
        return None
    for gemm in layer.gemms:
        if (  # none can be too large, and the first is not too small
            _ceiling(layer, scalars, gemm) <= LARGEST
            and _bounds(store, layer, scalars, gemm, experts[:1]).min() >= 100 * SMALLEST
        ):
            continue
        for role, bounds in enumerate(_bounds(store, layer, scalars, gemm, experts).T):
            # A bound is seldom 100 times the size, and never below it by much.
            if 100 * SMALLEST <= bounds.max() <= LARGEST:
                continue
            expert = experts[bounds.argmax()]
            size = _measure(store, layer, scalars, gemm, expert, role)
            # A rank's few experts may all be idle ones.
            if size > LARGEST or (0 < size < SMALLEST and len(experts) == layer.experts):
                return Problem(
                    "implausible_scales",
                    f"{layer.prefix}, expert {expert}: its {gemm.roles[role]} weights decode to a "
                    f"typical size of {size:.2g}, and a trained model's are near 0.02. Its scales "
                    "may be damaged, inverted or misnamed.",
                    EXPORT_AGAIN,
                )
    return None


def _ceiling(layer: SourceLayer, scalars: Scalars, gemm: Gemm) -> float:
    """The largest weight that the format can give with these global scales."""
    tables = [part.values for part in layer.format.part_formats(biased=False).values()]
    largest = (np.inf if values is None else float(np.nanmax(values)) for values in tables)
    return math.prod(largest, start=float(scalars.global_scale[gemm].max()))


def _bounds(
    store: Store, layer: SourceLayer, scalars: Scalars, gemm: Gemm, experts: list[int]
) -> np.ndarray:
    """[experts, roles]: the largest code, times the global scale and a typical block scale."""
    codes = layer.format.codes
    assert codes.values is not None
    bounds = scalars.global_scale[gemm][experts].astype(np.float64) * np.nanmax(codes.values)
    bounds[scalars.all_zero[gemm][experts]] = 0
    if not layer.format.scales:
        return bounds
    for group in layer.find(gemm, "scales"):
        blocks = np.nan_to_num(np.abs(sampled_scales(store, layer, group, experts)))
        bounds[:, group.roles_in(gemm)] *= blocks.mean(1, np.float64)[:, None]
    return bounds


def _measure(
    store: Store, layer: SourceLayer, scalars: Scalars, gemm: Gemm, expert: int, role: int
) -> float:
    if scalars.all_zero[gemm][expert, role]:
        return 0
    rows = codes_and_scales(store, layer, scalars, gemm, expert, role)
    total = sum(float(np.square(codes.astype(np.float64) * scales).sum()) for codes, scales in rows)
    if not math.isfinite(total):  # the reader refuses that, with its position
        return 0
    size = math.sqrt(total / (layer.hidden * layer.intermediate))
    return size * float(scalars.global_scale[gemm][expert, role])
