"""The modules that pass through: which tensors each has, and which of them the engines fuse."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from moeconv.checkpoint.dialects import SUFFIXES
from moeconv.checkpoint.dialects.dialect import Kind
from moeconv.checkpoint.experts.find import prefix_of
from moeconv.checkpoint.experts.towers import LayerId
from moeconv.checkpoint.files.config import Config
from moeconv.formats import FORMATS, Format
from moeconv.io.header import Entry

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

_FUSIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED = {piece: whole for whole, pieces in _FUSIONS.items() for piece in pieces}
_EXPERTS = re.compile(r"(.*?\.experts)\.(.*)|(.*\.moe)\.((?:gate|up|down)_proj\..*)")


@dataclass(frozen=True)
class Module:
    """A linear, or a layer of experts, as an engine builds it. Tensors' names alone tell this."""

    name: str
    # The checkpoint's modules in it, and whether each has scales. Of experts, the first one's.
    pieces: Mapping[str, bool]
    experts: bool = False
    draft: bool = False

    @property
    def quantized(self) -> bool:
        return any(self.pieces.values())


def matrices(names: Iterable[str]) -> dict[str, dict[Kind, str]]:
    """For each module that may hold a matrix, the names of its tensors by what they hold."""
    found: dict[str, dict[Kind, str]] = defaultdict(dict)
    for name in names:
        module, _, suffix = name.rpartition(".")
        if suffix in SUFFIXES:
            found[module][SUFFIXES[suffix].kind] = name
    return found


def find_modules(config: Config, names: Iterable[str]) -> list[Module]:
    """In an order that does not depend on that of the names."""
    layers: dict[str, list[str]] = defaultdict(list)
    others = []
    for name in names:
        if match := _EXPERTS.fullmatch(name):
            layers[prefix_of(match[1] or match[3])].append(match[2] or match[4])
        else:
            others.append(name)
    fused: dict[str, dict[str, bool]] = defaultdict(dict)
    for name, kinds in sorted(matrices(others).items()):
        parent, _, own = name.rpartition(".")
        if "codes" in kinds:
            scaled = "scales" in kinds or "global_scale" in kinds
            fused[f"{parent}.{_FUSED[own]}" if own in _FUSED else name][name] = scaled
    modules = [
        # A piece that is alone is not fused: Nemotron's up_proj has no gate.
        Module(name if len(pieces) > 1 else min(pieces), pieces, draft=is_draft(config, name))
        for name, pieces in fused.items()
    ]
    for prefix, rests in sorted(layers.items()):
        scaled = any("scale" in rest for rest in rests)
        modules.append(experts_module(prefix, rests, scaled, is_draft(config, prefix)))
    return modules


def experts_module(prefix: str, rests: Iterable[str], scaled: bool, draft: bool = False) -> Module:
    """`rests` are what follows the prefix in its tensors' names."""
    own = sorted({rest.split(".")[1] for rest in rests if rest.startswith("0.")}) or PROJECTIONS
    return Module(prefix, {f"{prefix}.0.{name}": scaled for name in own}, True, draft)


def is_draft(config: Config, name: str) -> bool:
    count = config.text.get("num_hidden_layers")
    return LayerId.of(name, count if type(count) is int else None).role == "draft"


def stored_formats(codes: Entry, scales: Entry) -> list[Format]:
    """Those that a linear could be in. There are none if moeconv does not know its format."""

    def fits(format: Format) -> bool:
        if len(codes.shape) != 2 or codes.dtype not in format.codes.dtypes:
            return False
        if not format.scales:
            return math.prod(scales.shape) == 1
        columns = codes.shape[1] * format.codes.block[1] * format.codes.packing(codes.dtype)
        count = math.prod(format.scales.shape(codes.shape[0], columns))
        return scales.dtype in format.scales.dtypes and math.prod(scales.shape) == count

    return list(filter(fits, FORMATS.values()))
