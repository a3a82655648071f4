"""Refusing a config that contradicts the tensors: an engine would believe the config."""

from collections.abc import Iterator

from moeconv.checkpoint.config import (
    CONFIG,
    EXPERTS_KEYS,
    HIDDEN_KEYS,
    INTERMEDIATE_KEYS,
    Config,
    Json,
)
from moeconv.checkpoint.layer import SourceLayer
from moeconv.errors import Refusal
from moeconv.formats import FORMATS

_KNOWN_NAMES = {name for format in FORMATS.values() for name in format.declared_as}
_INTEGER_SCHEMES = ("int4", "int8", "awq", "gptq", "bitsandbytes", "pack-quantized")
_REMEDY = "Get the configs and the weights from one revision."


def cross_check(config: Config, layer: SourceLayer) -> None:
    sizes = {
        EXPERTS_KEYS: layer.experts,
        HIDDEN_KEYS: layer.hidden,
        INTERMEDIATE_KEYS: layer.intermediate,
    }
    for keys, found in sizes.items():
        if (stated := config.integer(*keys)) not in (None, found):
            raise Refusal(
                f"{CONFIG} contradicts the tensors: {config.key(*keys)} is {stated}, but "
                f"{layer.prefix} has {found}. {_REMEDY}"
            )
    sections = config.quantization()
    # ModelOpt leaves the section of the model that it started from in place, beside its own.
    own = [(file, section) for file, section in sections if section.get("quant_algo")]
    for file, section in own or sections:
        for key, value in _contradictions(section, layer):
            raise Refusal(
                f"{file} contradicts the tensors: {key} is {str(value)[:60]}, but {layer.prefix} "
                f"is {layer.format.name}. {_REMEDY}"
            )


def _contradictions(section: Json, layer: SourceLayer) -> Iterator[tuple[str, object]]:
    if isinstance(by_module := section.get("quantized_layers"), dict):
        matrices = (f"{layer.prefix}.0.{name}" for name in ("up_proj", "w3"))
        found = [by_module[name] for name in (layer.prefix, *matrices) if name in by_module]
        section = found[0] if found and isinstance(found[0], dict) else {}
    keys = ("moe_quant_algo", "expert_dtype", "quant_algo", "format", "quant_method")
    key = next((key for key in keys if section.get(key)), "")
    name = str(section.get(key, "")).strip().lower()
    if name not in layer.format.declared_as:
        if name in _KNOWN_NAMES or name.startswith(_INTEGER_SCHEMES):
            yield key, section[key]
        return
    block = layer.format.scales.block if layer.format.scales else None
    if block and block[0] == 1 and section.get("group_size") not in (None, block[1]):
        yield "group_size", section["group_size"]
    if key == "quant_method" and section.get("weight_block_size") not in (None, list(block or ())):
        yield "weight_block_size", section["weight_block_size"]
