"""Which tensors grow, and how, when the config gives the experts a larger intermediate size."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from moeconv.checkpoint.dialects import SUFFIXES
from moeconv.checkpoint.dialects.dialect import WHOLE_MATRIX_KINDS
from moeconv.checkpoint.experts.find import find_experts, within
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.names import NamePattern, parse
from moeconv.checkpoint.experts.towers import LayerId, is_beside, stack_of, tower_of
from moeconv.checkpoint.families.family import Stacking
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.sizes import INTERMEDIATE, Sizes, shared_size
from moeconv.checkpoint.model import Model
from moeconv.convert.copies import Copy
from moeconv.errors import Refusal
from moeconv.experts import ceil_div
from moeconv.formats import FORMATS, Format
from moeconv.formats.dtypes import FLOATS, from_float32, storage_dtype
from moeconv.io.header import Entry

_SHARED = re.compile(r".*\.shared?_experts?\.(.+)")
_DENSE = re.compile(r".*\.[0-9]+\.(?:mlp|feed_forward)\.((?:gate|up|gate_up|down)_proj\..+)")
_SIZE_KEY = re.compile("intermediate_size|share.*(?:size|dim)")

# Float scales may belong to a shared expert or a dense MLP in a format that moeconv only copies.
_FLOAT_SCALE_BLOCKS = (128, 32, 16)

_NO_PADDING = "Choose a TP size that needs no padding: `moeconv plan` lists them."


@dataclass(frozen=True)
class _Growth:
    rest: str  # of the name, as if the tensor were a routed expert's
    multiple: int = 1  # of the intermediate size: DeepSeek fuses its shared experts


def widen(
    model: Model, entries: Collection[Entry], sizes: Mapping[str, int], served: Config | None = None
) -> list[Copy]:
    """Copies of these tensors for `served`, a config that gives the layers these sizes."""
    copies = _with_routed(model, entries, sizes)
    old, new = shared_size(model.config), shared_size(served or model.config)
    if not (old and new and new > old):
        return copies
    _require_one_tower(model)
    like = replace(next(iter(model.layers.values())), intermediate=old)
    return [
        _widen(model, copy.entry, _Growth(f"0.{match[1]}"), like, new)
        if (match := _SHARED.fullmatch(copy.entry.name)) and is_beside(copy.entry.name, like.prefix)
        else copy
        for copy in copies
    ]


def _with_routed(model: Model, entries: Collection[Entry], sizes: Mapping[str, int]) -> list[Copy]:
    """The routed experts, and all that an engine sizes by them."""
    grown = [layer for prefix, layer in model.layers.items() if sizes[prefix] != layer.intermediate]
    if not grown:
        return [Copy(entry, entry.shape) for entry in entries]
    _require_one_tower(model)
    config, stated = model.config, Sizes(model.config)
    # A layer with an entry of its own in the config leaves the other layers as they are.
    own = {
        LayerId.of(p): x for p, x in model.layers.items() if stated.is_by_layer(p, x.intermediate)
    }
    general = next((x for x in grown if own.get(LayerId.of(x.prefix)) is not x), None)
    keys = stated.keys_giving(INTERMEDIATE, grown[0].prefix, grown[0].intermediate)
    size_keys = [key for key in config.text if _SIZE_KEY.search(key) and config.key(key)]
    shared_follows = stated.shared_follows(grown[0].prefix)
    dense_follows = keys == [INTERMEDIATE.general] and not any(
        "mlp" in key or "dense" in key for key in size_keys
    )
    routed = {e.name: p for p, found in find_experts(entries)[0].items() for e in found}

    def growth(name: str) -> _Growth | None:
        if prefix := routed.get(name):
            return _Growth(within(prefix, name))
        if shared_follows and (match := _SHARED.fullmatch(name)):
            return _Growth(f"0.{match[1]}", config.shared_experts)
        if dense_follows and (match := _DENSE.fullmatch(name)):
            return _Growth(f"0.{match[1]}")
        return None

    def copy_of(entry: Entry) -> Copy:
        if found := growth(entry.name):
            layer = own.get(LayerId.of(entry.name), general)
            grows = layer and sizes[layer.prefix] != layer.intermediate
            if layer and grows and is_beside(entry.name, layer.prefix):
                return _widen(model, entry, found, layer, sizes[layer.prefix])
        return Copy(entry, entry.shape)

    return list(map(copy_of, entries))


def widen_whole(
    model: Model, sizes: Mapping[str, int], served: Config | None = None
) -> dict[str, Copy]:
    """Every tensor by name, for an ordinary checkpoint. Only its readers heed a stated shape."""
    copies = {
        copy.entry.name: copy
        for copy in widen(model, model.weights.tensors.values(), sizes, served)
    }
    for name, copy in copies.items():
        packed = name.endswith(".weight_shape") and copies.get(f"{name[:-5]}packed")
        if packed and packed.resized:
            *experts, rows, words = packed.shape
            shape = np.full((*experts, 2), (rows, 8 * words), storage_dtype(copy.entry.dtype))
            copies[name] = Copy(copy.entry, copy.shape, data=shape.tobytes())
    return copies


def _require_one_tower(model: Model) -> None:
    """Only the language model's size is rewritten, so no other tower's experts may be padded."""
    own = stack_of(min(model.layers, key=lambda prefix: len(tower_of(prefix))))
    for prefix in model.layers:
        if stack_of(prefix) != own or LayerId.of(prefix).is_in(model.config.other_towers):
            raise Refusal(
                f"{prefix} is quantized, but is no part of the language model, and moeconv can "
                f"give a padded size in {model.config.name} only to that.",
                _NO_PADDING,
                code="unservable",
            )


def _widen(model: Model, entry: Entry, growth: _Growth, layer: SourceLayer, size: int) -> Copy:
    old, new = layer.intermediate * growth.multiple, size * growth.multiple
    cannot_widen = Refusal(
        f"{entry.name} ({entry.dtype} {list(entry.shape)}) must grow with the intermediate size "
        f"in {model.config.name}, from {old} to {new}, and moeconv cannot tell how.",
        _NO_PADDING,
        code="unservable",
    )
    parsed = parse(growth.rest)
    unordered = parsed and len(parsed[0].roles) > 1 and model.family.stacking is None
    if not parsed or (parsed[0].stacked and (model.stacking is None or unordered)):
        raise cannot_widen
    pattern, shape = parsed[0], list(entry.shape)
    down, first, roles = pattern.roles == ("down",), int(pattern.stacked), len(pattern.roles)
    if not _has_intermediate_axis(pattern, entry, layer):
        return Copy(entry, entry.shape)
    stacking = model.stacking if model.stacking and pattern.stacked else Stacking()
    axis = first + (down != (pattern.order(stacking)[0] == 2))
    if len(shape) == first + 1 and not down:  # a value for each row
        axis = first
    if len(shape) == 4 and not pattern.stacked:  # ModelOpt's block scales, [N/128, 1, K/128, 1]
        axis *= 2
    if axis >= len(shape):
        raise cannot_widen
    steps = [
        s
        for s in _steps(pattern, entry.dtype, layer.format)
        if roles * ceil_div(old, s) == shape[axis]
    ]
    if not steps and pattern.kind == "scales" and shape[axis] == 1:  # one for the whole axis
        return Copy(entry, entry.shape)
    if not steps or not entry.nbytes:
        raise cannot_widen
    segments = math.prod(shape[:axis]) * (1 if stacking.interleaved else roles)
    shape[axis] = roles * ceil_div(new, steps[0])
    fill = b"\0"
    if pattern.kind == "scales" and entry.dtype in (*FLOATS, "U8", "F8_E8M0"):
        fill = from_float32(np.ones(1, np.float32), entry.dtype).tobytes()
    elif entry.dtype == "I32":  # 4-bit codes, unless a row has too many words for that
        if pattern.kind != "codes" or not (down or 8 * shape[-1] == layer.hidden):
            raise cannot_widen
        fill = bytes([int(next(f.codes.pad for f in FORMATS.values() if "I32" in f.codes.dtypes))])
    return Copy(entry, tuple(shape), segments, fill)


def _has_intermediate_axis(pattern: NamePattern, entry: Entry, layer: SourceLayer) -> bool:
    """Scalars have none, nor do down's bias and per-row scales."""
    down, shape = pattern.roles == ("down",), entry.shape[pattern.stacked :]
    if pattern.kind in WHOLE_MATRIX_KINDS:
        return False
    if pattern.kind != "scales":
        return not (down and pattern.kind == "bias")
    if len(shape) < 2:
        return not down and math.prod(shape) > len(pattern.roles)
    scales = layer.format.scales
    if scales and scales.block == (1, layer.intermediate):  # one group, which only looks per-row
        return True
    return not (down and entry.dtype in FLOATS and sorted(shape) == [1, layer.hidden])


def _steps(pattern: NamePattern, dtype: str, likeliest: Format) -> tuple[int, ...]:
    """How much of the intermediate size one index of such a tensor can cover."""
    parts = (item for format in (likeliest, *FORMATS.values()) for item in format.parts.items())
    known = [part_format for part, part_format in parts if part == pattern.kind]
    if pattern.roles != ("down",):  # the intermediate size counts its rows
        square = _FLOAT_SCALE_BLOCKS if dtype == "F8_E8M0" else ()  # DeepSeek-V4.1's are 32 x 32
        return (1, *(part.block[0] for part in known), *square)
    if block := SUFFIXES[pattern.suffix].block:
        return (block,)
    widths = tuple(part.block[1] * part.packing(dtype) for part in known if dtype in part.dtypes)
    if pattern.kind == "scales" and (dtype in FLOATS or not widths):
        return (*widths, *_FLOAT_SCALE_BLOCKS)
    return widths or (1,)
