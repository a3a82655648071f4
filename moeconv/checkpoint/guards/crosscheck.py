"""Refusing a config that contradicts the tensors: an engine would believe the config."""

import re
import reprlib
from collections.abc import Iterable, Iterator

from moeconv.checkpoint.dialects import EXPERT_FORMAT_KEYS, FORMAT_KEYS, FORMAT_NAMES
from moeconv.checkpoint.dialects.deepseek import FP4_BY_DEFAULT
from moeconv.checkpoint.experts.diagnosis import unread_keys
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.families import UNKNOWN, find_family
from moeconv.checkpoint.files.config import Config, Json
from moeconv.checkpoint.files.sizes import EXPERTS, HIDDEN, INTERMEDIATE, Size, Sizes
from moeconv.checkpoint.guards.settings import as_object
from moeconv.errors import Refusal, abbreviate
from moeconv.formats import MXFP4
from moeconv.formats.format import WHOLE_ROW, Format

_OTHER_PACKINGS = ("int4_", "int8", "awq", "gptq", "bitsandbytes")
_OF_EXPERTS = re.compile("expert|moe|routed")
_FIX = "Get the configs and the weights from one revision."


def cross_check(config: Config, layers: Iterable[SourceLayer]) -> None:
    sizes, sections = Sizes(config), sections_in_force(config)
    scopes = (config.text, *(section for _, section in sections))
    specific = {format for scope in scopes for format in _experts_formats(scope)}
    unmarked = not any(scope.get("expert_dtype") for scope in scopes)
    if unmarked and any(name.startswith(FP4_BY_DEFAULT) for name in config.model_types):
        specific.add(MXFP4.name)
    for layer in layers:
        for size, found in _geometry(layer):
            if (stated := sizes.stated(size, layer.prefix, found)) not in (None, found):
                key = config.spelling(sizes.at(layer.prefix).key(*size.keys) or "")
                raise disagreement(config, config.name, f"{key} is {stated}", layer, f"has {found}")
        if layer.format.name in specific:
            continue
        for file, section in sections:
            if contradiction := next(_contradictions(section, layer), None):
                key, value = contradiction
                claim = f"{key} is {reprlib.repr(value)}"
                raise disagreement(config, file, claim, layer, f"is {layer.format.name}")


def disagreement(config: Config, file: str, claim: str, layer: SourceLayer, fact: str) -> Refusal:
    """The file is blamed only if moeconv has read all that could explain the difference."""
    both = f"{claim}, but {layer.prefix} {fact}"
    known, unread = find_family(config) is not UNKNOWN, unread_keys(config)
    unread = [key for key in unread if not (known and key in config.text)]
    if known and not unread:
        return Refusal(f"{file} contradicts the tensors: {both}.", _FIX, code="bad_config")
    keys = f" Keys not read: {abbreviate(unread, 6)}." if unread else ""
    return Refusal(
        f"In {file}, {both}.",
        f"If that is as the model was published, its layout is not supported.{keys}",
        code="bad_config",
    )


def unstated_sizes(config: Config, layers: Iterable[SourceLayer]) -> str | None:
    """A warning, for an unknown model that has only a general key, and that with another value."""
    sizes = Sizes(config)
    for layer in layers:
        for size, found in _geometry(layer):
            key = sizes.at(layer.prefix).key(*size.keys)
            if key and key == size.general and sizes.stated(size, layer.prefix, found) is None:
                return (
                    f"{layer.prefix} has {found} for its {key}, which no key of {config.name} is "
                    "known to give. The tensors decide."
                )
    return None


def _geometry(layer: SourceLayer) -> Iterator[tuple[Size, int]]:
    return zip(
        (EXPERTS, HIDDEN, INTERMEDIATE),
        (layer.experts, layer.hidden, layer.intermediate),
        strict=True,
    )


def _experts_formats(scope: Json) -> Iterator[str]:
    """Those named by a key that no dialect lists, but that is plainly the experts'."""
    for key, value in scope.items():
        if isinstance(value, str) and _OF_EXPERTS.search(key) and "share" not in key:
            yield from FORMAT_NAMES.get(value.lower(), ()) if key not in FORMAT_KEYS else ()


def sections_in_force(config: Config) -> list[tuple[str, Json]]:
    sections = config.quantization()
    # ModelOpt leaves the section of the model that it started from in place, beside its own.
    if own := [(file, section) for file, section in sections if section.get("quant_algo")]:
        return own
    # DeepSeek-V4's section describes its other weights, and this key lies outside it.
    outside = {"expert_dtype": config.word("expert_dtype")}
    return [(file, outside | section) for file, section in sections]


def _contradictions(section: Json, layer: SourceLayer) -> Iterator[tuple[str, object]]:
    if isinstance(by_module := section.get("quantized_layers"), dict):
        matrices = (f"{layer.prefix}.0.{name}" for name in ("up_proj", "w3"))
        found = [by_module[name] for name in (layer.prefix, *matrices) if name in by_module]
        section = found[0] if found and isinstance(found[0], dict) else {}
    key = next((key for key in FORMAT_KEYS if section.get(key)), "quant_method")
    name = section[key][:100].strip().lower() if isinstance(section.get(key), str) else ""
    formats = FORMAT_NAMES.get(name, ())
    if layer.format.name not in formats and (formats or name.startswith(_OTHER_PACKINGS)):
        yield key, section[key]
        return
    if key not in EXPERT_FORMAT_KEYS:  # or the groups are of the other weights
        yield from _unfitting_groups(section, layer.format)
    if not formats:
        return
    block = layer.format.scales.block if layer.format.scales else None
    if (size := _group_size(layer.format)) and section.get("group_size") not in (None, size):
        yield "group_size", section["group_size"]
    if key == "quant_method" and section.get("weight_block_size") not in (None, list(block or ())):
        yield "weight_block_size", section["weight_block_size"]


def _group_size(format: Format) -> int | None:
    """How many of a row's weights share a scale, if the format has such groups."""
    rows, columns = format.scales.block if format.scales else (1, WHOLE_ROW)
    return columns if rows == 1 and columns != WHOLE_ROW else None


def _unfitting_groups(section: Json, format: Format) -> Iterator[tuple[str, object]]:
    """What the first of `config_groups` says wrongly, if none of them could be of this format."""
    fitting: dict[str, tuple[object, ...]] = {"num_bits": (8 // format.codes.block[1],)}
    if size := _group_size(format):
        fitting["group_size"] = (size,)
    elif format.scales and format.scales.block[0] > 1:
        rows, columns = format.scales.block
        fitting["block_structure"] = [rows, columns], f"{rows}x{columns}"
    groups = [
        [
            (f"config_groups.{name[:40]}.weights.{key}", weights[key])
            for key, values in fitting.items()
            if weights.get(key) not in (None, *values)
        ]
        for name, group in as_object(section.get("config_groups")).items()
        if (weights := as_object(as_object(group).get("weights")))
    ]
    if groups and all(groups):
        yield from groups[0]
