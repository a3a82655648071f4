"""A layer's per-matrix scalars, read for all its experts before they are assigned to ranks."""

from dataclasses import dataclass

import numpy as np

from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.names import Kind
from moeconv.checkpoint.files.weights import read_small
from moeconv.errors import Refusal, abbreviate
from moeconv.errors.problems import Problem
from moeconv.experts import Gemm, InputScales
from moeconv.formats.dtypes import storage_dtype, to_float32
from moeconv.io.header import Entry
from moeconv.stores.store import Store

_TINY = np.finfo(np.float32).tiny
_OUTLIER = 10_000  # E4M3 spans a factor of 30,000 before it loses precision
# Of a normed input, whose largest value would be 28,000 in FP8. It is the inverse of a usual one.
LARGEST_INPUT_SCALE = 64


@dataclass(frozen=True)
class Scalars:
    """Each array is [experts, roles], by GEMM."""

    global_scale: dict[Gemm, np.ndarray]
    # ModelOpt exports an all-zero matrix as NaN bytes beside a global scale of 0.
    all_zero: dict[Gemm, np.ndarray]
    input_scale: dict[Gemm, np.ndarray]  # NaN where there is none


def read_scalars(store: Store, layer: SourceLayer) -> Scalars:
    data = read_small(store, layer.entries("global_scale", "input_scale"))
    scalars = Scalars({}, {}, {})
    for gemm in layer.gemms:
        scale = _gather(layer, gemm, "global_scale", data, absent=1)
        if len(unusable := np.argwhere(~((scale >= 0) & (scale < np.inf)))):
            expert, role = unusable[0]
            raise Refusal(
                f"{scalar_name(layer, gemm, 'global_scale', expert, role)} gives a global scale of "
                f"{scale[expert, role]}, but it must be finite and not negative.",
                "Export the checkpoint again.",
                code="bad_values",
            )
        # A zero matrix can have any scale. Use the other half's, so that no merge is triggered.
        other_half = scale.max(axis=1, keepdims=True)
        scalars.all_zero[gemm] = scale == 0
        scalars.global_scale[gemm] = np.where(
            scale > 0, scale, np.where(other_half > 0, other_half, 1)
        )
        scalars.input_scale[gemm] = _gather(layer, gemm, "input_scale", data, absent=np.nan)
    return scalars


def layer_input_scales(
    layer: SourceLayer, scalars: Scalars
) -> tuple[InputScales | None, list[str]]:
    """The largest usable input scale of each GEMM, and a warning that names the unusable ones."""
    largest, unusable, warnings = [], [], []
    for gemm, values in scalars.input_scale.items():
        usable = is_usable(values)
        if not usable.any():
            return None, []
        largest.append(float(values[usable].max()))
        unusable += [scalar_name(layer, gemm, "input_scale", *at) for at in np.argwhere(~usable)]
    if names := abbreviate(list(dict.fromkeys(unusable)), 12):
        warnings.append(
            "Missing, zero, negative, denormal or not finite, so left out of the layer's "
            f"maximum: {names}."
        )
    return InputScales(*largest), warnings


def outlier_input_scale(layer: SourceLayer, scalars: Scalars) -> Problem | None:
    """For a kernel that gives every expert the largest of its layer."""
    for gemm, values in scalars.input_scale.items():
        usable = np.sort(values[is_usable(values)]).tolist()
        if not usable:
            continue
        if usable[-1] > _OUTLIER * usable[(len(usable) - 1) // 2]:
            size = f"over {_OUTLIER:,} times its layer's median"
        elif gemm == layer.gemms[0] and usable[-1] > LARGEST_INPUT_SCALE:
            size = f"equivalent to {usable[-1]:.3g}, where a calibrated one is below 1"
        else:
            continue
        name = scalar_name(layer, gemm, "input_scale", *np.argwhere(values == usable[-1])[0])
        return Problem(
            "outlier_input_scale",
            f"{name} is {size}. It would be every expert's input scale, and the kernel may round "
            "their inputs to zero.",
            "Calibrate the model again.",
        )
    return None


def is_usable(input_scales: np.ndarray) -> np.ndarray:
    return np.asarray((input_scales >= _TINY) & (input_scales <= 1 / _TINY))


def _gather(
    layer: SourceLayer, gemm: Gemm, kind: Kind, data: dict[str, bytes], absent: float
) -> np.ndarray:
    gathered = np.full((layer.experts, len(gemm.roles)), absent, np.float32)
    for group in layer.find(gemm, kind):
        columns = gathered[:, group.roles_in(gemm)]
        for dtype in {entry.dtype for entry in group.entries.values()}:
            held = {n: data[e.name] for n, e in group.entries.items() if e.dtype == dtype}
            values = to_float32(np.frombuffer(b"".join(held.values()), storage_dtype(dtype)), dtype)
            if group.pattern.stacked:
                columns[...] = values.reshape(min(len(values), layer.experts), -1)
            else:
                columns[[*held]] = values[:, None]
        if group.pattern.reciprocal:
            with np.errstate(all="ignore"):
                np.reciprocal(columns.copy(), out=columns)
    return gathered


def locate_scalar(layer: SourceLayer, gemm: Gemm, expert: int, role: int) -> tuple[Entry, int]:
    """The tensor that holds a matrix's global scale, and that number's flat index in it."""
    (group,) = (g for g in layer.find(gemm, "global_scale") if gemm.roles[role] in g.pattern.roles)
    entry = group.entries[0 if group.pattern.stacked else expert]
    count = entry.nbytes // storage_dtype(entry.dtype).itemsize
    indices = np.arange(count).reshape(min(count, layer.experts), -1)
    by_role = np.broadcast_to(indices, (layer.experts, len(group.pattern.roles)))
    return entry, int(by_role[expert, role - group.roles_in(gemm).start])


def scalar_name(layer: SourceLayer, gemm: Gemm, kind: Kind, expert: int, role: int) -> str:
    for group in layer.find(gemm, kind):
        if gemm.roles[role] in group.pattern.roles:
            if group.pattern.stacked:
                return group.entries[0].name
            return f"{layer.prefix}.{expert}.{group.pattern.projection}.{group.pattern.suffix}"
    return f"the {kind} of {layer.prefix}.{expert}'s {gemm.roles[role]} projection"
