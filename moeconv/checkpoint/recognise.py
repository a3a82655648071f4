"""Telling a layer's format and geometry from its tensors' suffixes, dtypes and shapes."""

import dataclasses
import math

from moeconv.checkpoint.families.family import Stacking
from moeconv.checkpoint.layer import Series, SourceLayer
from moeconv.checkpoint.names import Kind, Spelling, parse
from moeconv.errors import Refusal
from moeconv.experts import Shape
from moeconv.formats import FORMATS, Format
from moeconv.io import limits
from moeconv.io.dtypes import FLOATS
from moeconv.io.header import Entry

_SUPPORTED = f"moeconv takes {', '.join(FORMATS)}"
_AGAIN = "Get or export the checkpoint again."


def is_unquantized(tensors: dict[str, Entry]) -> bool:
    return all(entry.dtype in FLOATS and "scale" not in rest for rest, entry in tensors.items())


def recognise(prefix: str, tensors: dict[str, Entry], stacking: Stacking | None) -> SourceLayer:
    """Describe a quantized layer, given its tensors by what follows the prefix in their names."""
    series = _group(prefix, tensors, stacking)
    up, down = (_only(prefix, series, role, "codes") for role in ("up", "down"))
    (intermediate, up_columns), (hidden, down_columns) = _matrix_shape(up), _matrix_shape(down)
    if up.spelling.stacked and (up_columns, down_columns) == (2 * hidden, 2 * intermediate):
        raise Refusal(
            f"{_first(up).name} is packed and block-scaled along the output axis, not the input "
            "axis, as ModelOpt 0.49 exports stacked MXFP4 experts. No kernel reads that, and no "
            "reordering mends it: quantize the model again, to NVFP4 or FP8."
        )
    format = _format(prefix, series, up, intermediate, hidden)
    height = format.scales.block[0] if format.scales else 1
    interleaved = up.order.index(0) > up.order.index(1)
    if len(up.spelling.roles) > 1 and height > 1 and (interleaved or intermediate % height):
        raise Refusal(
            f"{_first(up).name} has scale blocks that cover both gate and up rows, so the two "
            "cannot be separated. Export it with a tensor for each projection."
        )
    if not format.scales:
        series = [
            dataclasses.replace(s, kind="global_scale") if s.kind == "scales" else s for s in series
        ]
    experts = (
        _first(up).shape[0] if up.spelling.stacked else 1 + max(max(s.entries) for s in series)
    )
    gated = any("gate" in s.spelling.roles for s in series)
    layer = SourceLayer(prefix, format, experts, hidden, intermediate, gated, tuple(series))
    _check_limits(layer)
    _check_complete(layer)
    return layer


def _group(prefix: str, tensors: dict[str, Entry], stacking: Stacking | None) -> list[Series]:
    groups: dict[Spelling, dict[int, Entry]] = {}
    for rest, entry in tensors.items():
        if entry.dtype == "I32" and rest.endswith(("qweight", "weight_packed")):
            raise Refusal(
                f"{entry.name} in {entry.file} holds packed integers: this is an INT4 or INT8 "
                f"model. {_SUPPORTED}; quantize the original model to one of them."
            )
    for rest, entry in sorted(tensors.items()):
        if not (parsed := parse(rest)):
            raise Refusal(
                f"{entry.name} in {entry.file} is an unknown expert tensor, and leaving it out "
                "could change the model. Remove it if it is unused, or export without it."
            )
        spelling, expert = parsed
        if (first := groups.setdefault(spelling, {}).setdefault(expert, entry)) is not entry:
            raise Refusal(f"{first.name} and {entry.name} name the same tensor. {_AGAIN}")
    stacked = {spelling.stacked for spelling in groups}
    if len(stacked) > 1:
        raise Refusal(f"{prefix} has both stacked and per-expert tensors. {_AGAIN}")
    if stacking is None and any(s.stacked or len(s.roles) > 1 for s in groups):
        raise Refusal(
            f"{prefix} stacks its matrices, and the model_type is unknown, so nothing says how "
            "they are ordered. Export it with a tensor for each matrix, or add its family."
        )
    return [Series(s, s.kind, s.order(stacking or Stacking()), e) for s, e in groups.items()]


def _first(series: Series) -> Entry:
    return series.entries[min(series.entries)]


def _only(prefix: str, series: list[Series], role: str, kind: Kind) -> Series:
    found = [s for s in series if s.kind == kind and role in s.spelling.roles]
    if not found:
        what = {"codes": "weights", "scales": "weight_scale"}.get(kind, kind.replace("_", " "))
        raise Refusal(f"{prefix} is missing the {what} of its {role} projections. {_AGAIN}")
    if len(found) > 1:
        names = " and ".join(_first(s).name for s in found[:2])
        raise Refusal(f"{names} both hold the {kind} of {role} projections. {_AGAIN}")
    return found[0]


def _matrix_shape(series: Series, entry: Entry | None = None) -> Shape:
    """[rows, columns] of one role of one expert, whatever the order and the spare axes."""
    entry = entry or _first(series)
    shape = entry.shape[series.spelling.stacked :]
    if series.kind == "bias" and len(shape) == 1:
        shape = (*shape, 1)
    if len(shape) < 2 or not all(entry.shape):
        raise Refusal(f"{entry.name} has shape {list(entry.shape)}, not a matrix's. {_AGAIN}")
    rows, columns = shape[0], math.prod(shape[1:])
    if series.order[0] == 2:
        rows, columns = columns, rows
    rows, odd = divmod(rows, len(series.spelling.roles))
    if odd:
        raise Refusal(f"{entry.name} has an odd number of rows for gate and up. {_AGAIN}")
    return rows, columns


def _format(prefix: str, series: list[Series], up: Series, rows: int, columns: int) -> Format:
    scales = _only(prefix, series, "up", "scales")
    codes_entry, scales_entry = _first(up), _first(scales)
    experts = codes_entry.shape[0]
    # A stack's scalars may be [experts, 1, 1], and no block can cover both gate and up.
    stored = scales_entry.shape[scales.spelling.stacked :]
    is_matrix = len(stored) >= 2 and math.prod(stored) >= len(scales.spelling.roles)
    grid = _matrix_shape(scales) if is_matrix else None
    for format in FORMATS.values():
        if codes_entry.dtype not in format.codes.dtypes:
            continue
        if format.scales:
            fits = scales_entry.dtype in format.scales.dtypes
            fits = fits and grid == format.scales.shape(rows, columns)
        else:
            fits = scales_entry.dtype in FLOATS and _holds_scalars(scales, scales_entry, experts)
        if fits:
            return format
    verdict = "That is no known format"
    if grid == (rows, 1) or stored == (rows * len(scales.spelling.roles),):
        verdict = "No kernel here takes a scale for each row"
    elif codes_entry.dtype in ("U8", "I8") and scales_entry.dtype in FLOATS:
        verdict = "That is how INT4 and INT8 models are stored"
    raise Refusal(
        f"{codes_entry.name} in {codes_entry.file} is {codes_entry.dtype} "
        f"{list(codes_entry.shape)}, with scales {scales_entry.dtype} {list(scales_entry.shape)}, "
        f"for a matrix of {rows} x {columns}. {verdict}: {_SUPPORTED}."
    )


def _holds_scalars(series: Series, entry: Entry, experts: int) -> bool:
    """One value; or, in a stack, one for each expert, or for each of its roles."""
    count, roles = math.prod(entry.shape), len(series.spelling.roles)
    by_expert = series.spelling.stacked and entry.shape[:1] == (experts,)
    return count == 1 or (by_expert and count in (experts, experts * roles))


def _check_limits(layer: SourceLayer) -> None:
    for what, size, limit in (
        ("experts", layer.experts, limits.EXPERTS),
        ("as its hidden size", layer.hidden, limits.WIDTH),
        ("as its intermediate size", layer.intermediate, limits.WIDTH),
        ("weights in a matrix", layer.hidden * layer.intermediate, limits.MATRIX_VALUES),
    ):
        if size > limit:
            raise Refusal(f"{layer.prefix} has {size:,} {what}; the limit is {limit:,}.")


def _check_complete(layer: SourceLayer) -> None:
    elements = layer.format.elements(layer.has("bias"))
    needed: list[Kind] = [*elements]
    if layer.format.has_global_scale:
        needed.append("global_scale")
    for gemm in layer.gemms:
        for role in gemm.roles:
            calibrated = any(role in s.spelling.roles for s in layer.find(gemm, "input_scale"))
            for kind in (*needed, "input_scale") if calibrated else needed:
                _only(layer.prefix, list(layer.series), role, kind)
    for series in layer.series:
        if series.kind not in (*needed, "input_scale"):
            raise Refusal(f"{_first(series).name} has no meaning in {layer.format.name}. {_AGAIN}")
        if (
            not series.spelling.stacked
            and series.kind in needed
            and len(series.entries) < layer.experts
        ):
            expert = next(e for e in range(layer.experts) if e not in series.entries)
            name = f"{layer.prefix}.{expert}.{series.spelling.projection}.{series.spelling.suffix}"
            raise Refusal(f"{name} is missing. {_AGAIN}")
        # Tensors of one dtype and shape stand or fall together.
        for entry in {(e.dtype, e.shape): e for e in series.entries.values()}.values():
            if not _fits(layer, series, entry):
                raise Refusal(
                    f"{entry.name} in {entry.file} is {entry.dtype} {list(entry.shape)}, which "
                    f"does not fit {layer.format.name} experts of {layer.intermediate} x "
                    f"{layer.hidden}. {_AGAIN}"
                )


def _fits(layer: SourceLayer, series: Series, entry: Entry) -> bool:
    if series.kind == "global_scale" or series.kind == "input_scale":
        return entry.dtype in FLOATS and _holds_scalars(series, entry, layer.experts)
    element = layer.format.elements(biased=True)[series.kind]
    size = layer.gemms["down" in series.spelling.roles].size(layer.hidden, layer.intermediate)
    return (
        entry.dtype in element.dtypes
        and _matrix_shape(series, entry) == element.shape(*size)
        and (not series.spelling.stacked or entry.shape[0] == layer.experts)
    )
