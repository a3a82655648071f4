"""Refusing a config that contradicts the tensors: an engine would believe the config."""

import reprlib
from collections.abc import Iterable, Iterator

from moeconv.checkpoint.config import (
    CONFIG,
    EXPERTS_KEYS,
    HIDDEN_KEYS,
    INTERMEDIATE_KEYS,
    Config,
    Json,
)
from moeconv.checkpoint.dialects import FORMAT_KEYS, FORMAT_NAMES
from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.names import layer_number
from moeconv.errors import Refusal
from moeconv.formats.format import WHOLE_ROW

_OTHER_PACKINGS = ("int4_", "int8", "awq", "gptq", "bitsandbytes")
_FIX = "Get the configs and the weights from one revision."


def cross_check(config: Config, layers: Iterable[SourceLayer]) -> None:
    size_keys = (EXPERTS_KEYS, HIDDEN_KEYS, INTERMEDIATE_KEYS)
    sizes = [(config.key(*keys), config.integer(*keys)) for keys in size_keys]
    sections = sections_in_force(config)
    for layer in layers:
        geometry = (layer.experts, layer.hidden, layer.intermediate)
        for (size_key, stated), found in zip(sizes, geometry, strict=True):
            if stated not in (None, found):
                raise Refusal(
                    f"{CONFIG} contradicts the tensors: {size_key} is {stated}, but "
                    f"{layer.prefix} has {found}. {_FIX}"
                )
        for file, section in sections:
            for key, value in _contradictions(section, layer):
                raise Refusal(
                    f"{file} contradicts the tensors: {key} is {reprlib.repr(value)}, but "
                    f"{layer.prefix} is {layer.format.name}. {_FIX}"
                )


def require_every_layer(config: Config, names: Iterable[str]) -> None:
    """With no index, nothing else tells that a file is absent."""
    count = config.integer("num_hidden_layers") or 0
    held = set(map(layer_number, names)) - {None}
    absent = next((number for number in range(count) if number not in held), None)
    if held and absent is not None:
        raise Refusal(
            f"{CONFIG} contradicts the tensors: num_hidden_layers is {count}, but no file has a "
            f"tensor of layer {absent}. If one is missing, finish the download. {_FIX}"
        )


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
    if layer.format.name not in formats:
        if formats or name.startswith(_OTHER_PACKINGS):
            yield key, section[key]
        return
    block = layer.format.scales.block if layer.format.scales else None
    if (
        block
        and block[0] == 1
        and block[1] != WHOLE_ROW
        and section.get("group_size") not in (None, block[1])
    ):
        yield "group_size", section["group_size"]
    if key == "quant_method" and section.get("weight_block_size") not in (None, list(block or ())):
        yield "weight_block_size", section["weight_block_size"]
