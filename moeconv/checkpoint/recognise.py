"""Telling a layer's format and geometry from its tensors' suffixes, dtypes and shapes."""

import dataclasses
import math

from moeconv.checkpoint.families.family import Stacking
from moeconv.checkpoint.layer import SourceLayer, TensorGroup
from moeconv.checkpoint.names import Kind, NamePattern, parse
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
    groups = _group(prefix, tensors, stacking)
    up, down = (_only(prefix, groups, role, "codes") for role in ("up", "down"))
    (intermediate, up_columns), (hidden, down_columns) = _matrix_shape(up), _matrix_shape(down)
    if up.pattern.stacked and (up_columns, down_columns) == (2 * hidden, 2 * intermediate):
        raise Refusal(
            f"{_first(up).name} is packed and block-scaled along the output axis, not the input "
            "axis, as ModelOpt 0.49 exports stacked MXFP4 experts. No kernel reads that, and no "
            "reordering mends it: quantize the model again, to NVFP4 or FP8."
        )
    format = _format(prefix, groups, up, intermediate, hidden)
    height = format.scales.block[0] if format.scales else 1
    interleaved = up.order.index(0) > up.order.index(1)
    if len(up.pattern.roles) > 1 and height > 1 and (interleaved or intermediate % height):
        raise Refusal(
            f"{_first(up).name} has scale blocks that cover both gate and up rows, so the two "
            "cannot be separated. Export it with a tensor for each projection."
        )
    if not format.scales:
        groups = [
            dataclasses.replace(s, kind="global_scale") if s.kind == "scales" else s for s in groups
        ]
    experts = _first(up).shape[0] if up.pattern.stacked else 1 + max(max(s.entries) for s in groups)
    gated = any("gate" in s.pattern.roles for s in groups)
    layer = SourceLayer(prefix, format, experts, hidden, intermediate, gated, tuple(groups))
    _check_limits(layer)
    _check_complete(layer)
    return layer


def _group(prefix: str, tensors: dict[str, Entry], stacking: Stacking | None) -> list[TensorGroup]:
    groups: dict[NamePattern, dict[int, Entry]] = {}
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
        pattern, expert = parsed
        if (first := groups.setdefault(pattern, {}).setdefault(expert, entry)) is not entry:
            raise Refusal(f"{first.name} and {entry.name} name the same tensor. {_AGAIN}")
    stacked = {pattern.stacked for pattern in groups}
    if len(stacked) > 1:
        raise Refusal(f"{prefix} has both stacked and per-expert tensors. {_AGAIN}")
    if stacking is None and any(s.stacked or len(s.roles) > 1 for s in groups):
        raise Refusal(
            f"{prefix} stacks its matrices, and the model_type is unknown, so nothing says how "
            "they are ordered. Export it with a tensor for each matrix, or add its family."
        )
    return [TensorGroup(s, s.kind, s.order(stacking or Stacking()), e) for s, e in groups.items()]


def _first(group: TensorGroup) -> Entry:
    return group.entries[min(group.entries)]


def _only(prefix: str, groups: list[TensorGroup], role: str, kind: Kind) -> TensorGroup:
    found = [s for s in groups if s.kind == kind and role in s.pattern.roles]
    if not found:
        what = {"codes": "weights", "scales": "weight_scale"}.get(kind, kind.replace("_", " "))
        raise Refusal(f"{prefix} is missing the {what} of its {role} projections. {_AGAIN}")
    if len(found) > 1:
        names = " and ".join(_first(s).name for s in found[:2])
        raise Refusal(f"{names} both hold the {kind} of {role} projections. {_AGAIN}")
    return found[0]


def _matrix_shape(group: TensorGroup, entry: Entry | None = None) -> Shape:
    """[rows, columns] of one role of one expert, whatever the order and the spare axes."""
    entry = entry or _first(group)
    shape = entry.shape[group.pattern.stacked :]
    if group.kind == "bias" and len(shape) == 1:
        shape = (*shape, 1)
    if len(shape) < 2 or not all(entry.shape):
        raise Refusal(f"{entry.name} has shape {list(entry.shape)}, not a matrix's. {_AGAIN}")
    rows, columns = shape[0], math.prod(shape[1:])
    if group.order[0] == 2:
        rows, columns = columns, rows
    rows, odd = divmod(rows, len(group.pattern.roles))
    if odd:
        raise Refusal(f"{entry.name} has an odd number of rows for gate and up. {_AGAIN}")
    return rows, columns


def _format(
    prefix: str, groups: list[TensorGroup], up: TensorGroup, rows: int, columns: int
) -> Format:
    scales = _only(prefix, groups, "up", "scales")
    codes_entry, scales_entry = _first(up), _first(scales)
    experts = codes_entry.shape[0]
    # A stack's scalars may be [experts, 1, 1], and no block can cover both gate and up.
    stored = scales_entry.shape[scales.pattern.stacked :]
    is_matrix = len(stored) >= 2 and math.prod(stored) >= len(scales.pattern.roles)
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
    if grid == (rows, 1) or stored == (rows * len(scales.pattern.roles),):
        verdict = "No kernel here takes a scale for each row"
    elif codes_entry.dtype in ("U8", "I8") and scales_entry.dtype in FLOATS:
        verdict = "That is how INT4 and INT8 models are stored"
    raise Refusal(
        f"{codes_entry.name} in {codes_entry.file} is {codes_entry.dtype} "
        f"{list(codes_entry.shape)}, with scales {scales_entry.dtype} {list(scales_entry.shape)}, "
        f"for a matrix of {rows} x {columns}. {verdict}: {_SUPPORTED}."
    )


def _holds_scalars(group: TensorGroup, entry: Entry, experts: int) -> bool:
    """One value; or, in a stack, one for each expert, or for each of its roles."""
    count, roles = math.prod(entry.shape), len(group.pattern.roles)
    by_expert = group.pattern.stacked and entry.shape[:1] == (experts,)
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
    part_formats = layer.format.part_formats(layer.has("bias"))
    needed: list[Kind] = [*part_formats]
    if layer.format.has_global_scale:
        needed.append("global_scale")
    for gemm in layer.gemms:
        for role in gemm.roles:
            calibrated = any(role in s.pattern.roles for s in layer.find(gemm, "input_scale"))
            for kind in (*needed, "input_scale") if calibrated else needed:
                _only(layer.prefix, list(layer.tensor_groups), role, kind)
    for group in layer.tensor_groups:
        if group.kind not in (*needed, "input_scale"):
            raise Refusal(f"{_first(group).name} has no meaning in {layer.format.name}. {_AGAIN}")
        if (
            not group.pattern.stacked
            and group.kind in needed
            and len(group.entries) < layer.experts
        ):
            expert = next(e for e in range(layer.experts) if e not in group.entries)
            name = f"{layer.prefix}.{expert}.{group.pattern.projection}.{group.pattern.suffix}"
            raise Refusal(f"{name} is missing. {_AGAIN}")
        # Tensors of one dtype and shape stand or fall together.
        for entry in {(e.dtype, e.shape): e for e in group.entries.values()}.values():
            if not _fits(layer, group, entry):
                raise Refusal(
                    f"{entry.name} in {entry.file} is {entry.dtype} {list(entry.shape)}, which "
                    f"does not fit {layer.format.name} experts of {layer.intermediate} x "
                    f"{layer.hidden}. {_AGAIN}"
                )


def _fits(layer: SourceLayer, group: TensorGroup, entry: Entry) -> bool:
    if group.kind == "global_scale" or group.kind == "input_scale":
        return entry.dtype in FLOATS and _holds_scalars(group, entry, layer.experts)
    part_format = layer.format.part_formats(biased=True)[group.kind]
    size = layer.gemms["down" in group.pattern.roles].size(layer.hidden, layer.intermediate)
    return (
        entry.dtype in part_format.dtypes
        and _matrix_shape(group, entry) == part_format.shape(*size)
        and (not group.pattern.stacked or entry.shape[0] == layer.experts)
    )
