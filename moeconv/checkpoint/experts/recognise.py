"""Telling a layer's format and geometry from its tensors' suffixes, dtypes and shapes."""

import dataclasses
import math
from collections import defaultdict

from moeconv.checkpoint.experts import diagnosis
from moeconv.checkpoint.experts.diagnosis import UnknownLayout, WrongAxis
from moeconv.checkpoint.experts.find import within
from moeconv.checkpoint.experts.layer import SourceLayer, TensorGroup
from moeconv.checkpoint.experts.names import Kind, NamePattern, parse
from moeconv.checkpoint.families.family import Stacking
from moeconv.errors import Refusal
from moeconv.errors.problems import GET_AGAIN
from moeconv.experts import Shape
from moeconv.formats import FORMATS, Format
from moeconv.formats.dtypes import FLOATS
from moeconv.io import limits
from moeconv.io.header import Entry


def is_unquantized(prefix: str, entries: list[Entry]) -> bool:
    return all(e.dtype in FLOATS and "scale" not in within(prefix, e.name) for e in entries)


def recognise(
    prefix: str, tensors: dict[str, Entry], stacking: Stacking | None, format: Format | None = None
) -> SourceLayer:
    """Describe a quantized layer, given its tensors by what follows the prefix in their names.

    If `format` is given the layer must have it, and no other format that fits can claim it.
    """
    expected = format
    try:
        groups = _group(prefix, tensors, stacking)
        up, down = (_only(prefix, groups, role, "codes") for role in ("up", "down"))
        intermediate, hidden = _sizes(up, down)
        format = _format(_only(prefix, groups, "up", "scales"), up, intermediate, hidden, expected)
    except Refusal:
        if hint := diagnosis.other_integers(tensors.values()):
            raise Refusal(hint, code="unknown_layout") from None
        raise
    if expected and format is not expected:
        raise Refusal(
            f"{prefix} has format {format.name}, not {expected.name}.", code="unknown_layout"
        )
    if up.order[0] == 2 and format.codes.packing(up.dtype) > 1:
        raise Refusal(
            f"{_first(up).name} is a transposed stack of packed words, which moeconv does not "
            "read.",
            "Export it with a tensor for each projection.",
            code="unknown_layout",
        )
    height = format.scales.block[0] if format.scales else 1
    interleaved = up.order.index(0) > up.order.index(1)
    if len(up.pattern.roles) > 1 and height > 1 and (interleaved or intermediate % height):
        raise Refusal(
            f"{_first(up).name} has scale blocks that cover both gate and up rows, so the two "
            "cannot be separated.",
            "Export it with a tensor for each projection.",
            code="unknown_layout",
        )
    if not format.scales:
        groups = [
            dataclasses.replace(g, kind="global_scale") if g.kind == "scales" else g for g in groups
        ]
    experts = _first(up).shape[0] if up.pattern.stacked else 1 + max(max(g.entries) for g in groups)
    gated = any("gate" in g.pattern.roles for g in groups)
    layer = SourceLayer(prefix, format, experts, hidden, intermediate, gated, tuple(groups))
    _check_limits(layer)
    _check_complete(layer)
    return layer


def _group(prefix: str, tensors: dict[str, Entry], stacking: Stacking | None) -> list[TensorGroup]:
    groups: dict[NamePattern, dict[int, Entry]] = defaultdict(dict)
    for rest, entry in tensors.items():
        if not (parsed := parse(rest)):
            raise UnknownLayout(
                f"{entry.name} in {entry.file} is an unknown expert tensor, and leaving it out "
                "could change the model."
            )
        pattern, expert = parsed
        if (first := groups[pattern].setdefault(expert, entry)) is not entry:
            raise Refusal(
                f"{first.name} and {entry.name} name the same tensor.",
                GET_AGAIN,
                code="unknown_layout",
            )
    stacked = {pattern.stacked for pattern in groups}
    if len(stacked) > 1:
        raise UnknownLayout(f"{prefix} has both stacked and per-expert tensors.")
    if stacking is None and any(p.stacked or len(p.roles) > 1 for p in groups):
        raise UnknownLayout(
            f"{prefix} stacks or fuses its matrices, and the model_type is unknown, so nothing "
            "says how they are ordered."
        )
    return [
        TensorGroup(p, p.kind, p.order(stacking or Stacking()), e)
        for p, e in sorted(groups.items())
    ]


def _first(group: TensorGroup) -> Entry:
    return group.entries[min(group.entries)]


def _only(prefix: str, groups: list[TensorGroup], role: str, kind: Kind) -> TensorGroup:
    found = [g for g in groups if g.kind == kind and role in g.pattern.roles]
    if not found:
        what = {"codes": "weights", "scales": "weight_scale"}.get(kind, kind.replace("_", " "))
        raise UnknownLayout(f"moeconv finds no {what} for the {role} projections of {prefix}.")
    if len(found) > 1:
        names = " and ".join(_first(g).name for g in found[:2])
        raise UnknownLayout(f"{names} both hold the {kind} of {role} projections.")
    return found[0]


def _matrix_shape(group: TensorGroup, entry: Entry | None = None) -> Shape:
    """[rows, columns] of one role of one expert, whatever the order and the spare axes."""
    entry = entry or _first(group)
    shape = entry.shape[group.pattern.stacked :]
    by_row = group.kind != "codes" and len(shape) == 1  # a bias, or a scale for each row
    if len(shape) + by_row < 2 or not all(entry.shape):
        raise UnknownLayout(f"{entry.name} has shape {list(entry.shape)}, not a matrix's.")
    rows, columns = shape[0], math.prod(shape[1:])
    if group.order[0] == 2 and not by_row:
        rows, columns = columns, rows
    rows, odd = divmod(rows, len(group.pattern.roles))
    if odd:
        raise UnknownLayout(f"{entry.name} has an odd number of rows for gate and up.")
    return rows, columns


def _sizes(up: TensorGroup, down: TensorGroup) -> tuple[int, int]:
    """The intermediate and hidden sizes. They are counted in rows, which are never packed."""
    (intermediate, up_columns), (hidden, down_columns) = _matrix_shape(up), _matrix_shape(down)
    if up.pattern.stacked and (up_columns, down_columns) == (2 * hidden, 2 * intermediate):
        raise WrongAxis(
            f"{_first(up).name} has the shape of a stack that is packed along the output axis, not "
            "the input axis."
        )
    return intermediate, hidden


def _format(
    scales: TensorGroup, up: TensorGroup, rows: int, columns: int, preferred: Format | None
) -> Format:
    """The first format that fits the up projection's codes and scales."""
    codes_entry, scales_entry = _first(up), _first(scales)
    experts = codes_entry.shape[0]
    # A stack's scalars may be [experts, 1, 1], and no block can cover both gate and up.
    stored = scales_entry.shape[scales.pattern.stacked :]
    is_matrix = len(stored) >= 2 and math.prod(stored) >= len(scales.pattern.roles)
    by_row = stored == (rows * len(scales.pattern.roles),)
    grid = _matrix_shape(scales) if is_matrix or by_row else None
    for format in filter(None, (preferred, *FORMATS.values())):
        if codes_entry.dtype not in format.codes.dtypes:
            continue
        in_words = format.codes.packing(codes_entry.dtype) > 1  # which may hold other widths too
        if in_words and _matrix_shape(up) != format.codes.stored_shape(
            codes_entry.dtype, rows, columns
        ):
            continue
        if format.scales:
            fits = scales_entry.dtype in format.scales.dtypes
            fits = fits and grid == format.scales.shape(rows, columns)
        else:
            fits = scales_entry.dtype in FLOATS and _holds_scalars(scales, scales_entry, experts)
        if fits:
            return format
    raise UnknownLayout(diagnosis.unknown_format(codes_entry, scales_entry, (rows, columns)))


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
        limits.require(size, limit, f"{layer.prefix} has {size:,} {what}")


def _check_complete(layer: SourceLayer) -> None:
    part_formats = layer.format.part_formats(layer.has("bias"))
    needed: list[Kind] = [*part_formats]
    if layer.format.has_global_scale:
        needed.append("global_scale")
    for gemm in layer.gemms:
        for role in gemm.roles:
            calibrated = any(role in g.pattern.roles for g in layer.find(gemm, "input_scale"))
            for kind in (*needed, "input_scale") if calibrated else needed:
                _only(layer.prefix, list(layer.tensor_groups), role, kind)
    for group in layer.tensor_groups:
        if group.kind not in (*needed, "input_scale", "shape"):
            raise UnknownLayout(f"{_first(group).name} has no meaning in {layer.format.name}.")
        if (
            not group.pattern.stacked
            and group.kind in needed
            and len(group.entries) < layer.experts
        ):
            expert = next(e for e in range(layer.experts) if e not in group.entries)
            name = f"{layer.prefix}.{expert}.{group.pattern.projection}.{group.pattern.suffix}"
            raise Refusal(f"{name} is missing.", GET_AGAIN, code="missing_tensor")
        # One tensor of each dtype and shape is enough to check.
        for entry in {(e.dtype, e.shape): e for e in group.entries.values()}.values():
            if not _fits(layer, group, entry):
                raise UnknownLayout(
                    f"{entry.name} in {entry.file} is {entry.dtype} {list(entry.shape)}, which "
                    f"does not fit {layer.format.name} experts of {layer.intermediate} x "
                    f"{layer.hidden}."
                )


def _fits(layer: SourceLayer, group: TensorGroup, entry: Entry) -> bool:
    if group.kind == "global_scale" or group.kind == "input_scale":
        return entry.dtype in FLOATS and _holds_scalars(group, entry, layer.experts)
    if group.kind == "shape":
        return entry.dtype in ("I32", "I64") and entry.shape[group.pattern.stacked :] == (2,)
    part_format = layer.format.part_formats(biased=True)[group.kind]
    size = layer.gemm_of(group).size(layer.hidden, layer.intermediate)
    return (
        entry.dtype in part_format.dtypes
        and _matrix_shape(group, entry) == part_format.stored_shape(entry.dtype, *size)
        and not part_format.shape(*size)[1] % part_format.packing(entry.dtype)
        and (not group.pattern.stacked or entry.shape[0] == layer.experts)
    )
