"""The format in which an engine builds a module that the config's list does not leave out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from moeconv.checkpoint.dialects import (
    FORMAT_NAMES,
    compressed_tensors,
    deepseek,
    minimax,
    openai,
    quark,
)
from moeconv.checkpoint.experts.find import block_of
from moeconv.checkpoint.files.config import Json
from moeconv.checkpoint.guards.settings import as_list, as_object
from moeconv.checkpoint.module_lists import ModuleList
from moeconv.checkpoint.modules import Module
from moeconv.engines.configs.reading import AUTO_ROUND, MODELOPT, Reading, is_head
from moeconv.formats import FORMATS, FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, MXFP4, MXFP8, NVFP4
from moeconv.formats.int4 import EVERY_INT4

FP8, COMPRESSED = deepseek.DIALECT.methods[0], compressed_tensors.DIALECT.methods[0]
MIXED = "mixed_precision"

_CLASSES = ("Linear", "FusedMoE", "RoutedExperts")
_BY_STRATEGY = {"block": FP8_BLOCK, "channel": FP8_CHANNEL, "tensor": FP8_TENSOR}
_BY_GROUP = {
    ("float", 4, 16): NVFP4,
    ("float", 4, 32): MXFP4,
    ("float", 8, 32): MXFP8,
    **{("int", 4, format.parts["scales"].block[1]): format for format in EVERY_INT4},
}


@dataclass(frozen=True)
class Scheme:
    formats: tuple[str, ...] = ()  # those that it may mean; none if moeconv cannot tell
    calibrated: bool = False  # whether it reads an input scale

    def takes(self, *formats: str) -> bool:
        return not (self.formats and formats) or any(name in self.formats for name in formats)


class Schemes:
    def __init__(self, reading: Reading) -> None:
        self.reading, self._section = reading, reading.section
        self._groups = list(map(as_object, as_object(self._section.get("config_groups")).values()))
        by_method: dict[str, Callable[[Module], Scheme | None]] = {
            MODELOPT: self._modelopt,
            f"{MODELOPT}_{MXFP8.name}": self._modelopt,
            FP8: self._fp8,
            minimax.DIALECT.methods[0]: self._mxfp8,
            quark.DIALECT.methods[0]: self._quark,
            **dict.fromkeys(openai.DIALECT.methods, self._only_experts),
            **({AUTO_ROUND: self._auto_round} if reading.exclusion else {}),
            **({COMPRESSED: self._compressed} if self._groups else {}),
        }
        self._of = by_method.get(reading.method)

    @property
    def known(self) -> bool:
        """Whether moeconv can tell what the engine builds."""
        return self._of is not None

    @property
    def understood(self) -> bool:
        """Whether a module that nothing targets is surely not quantized."""
        return self.reading.method != COMPRESSED or self._targets.understood

    def of(self, module: Module) -> Scheme | None:
        """None if the config does not ask for it to be quantized."""
        assert self._of
        exclusion = self.reading.exclusion
        by_name = self.reading.method in (COMPRESSED, AUTO_ROUND)
        if is_head(module.name) and not (by_name or (exclusion and exclusion.head)):
            return None
        return self._of(module)

    def _names(self, module: Module) -> list[str]:
        return [n for name in (module.name, *module.pieces) for n in self.reading.spellings(name)]

    @cached_property
    def _layers(self) -> tuple[Json, ModuleList]:
        layers = as_object(self._section.get("quantized_layers"))
        return layers, ModuleList(layers)

    def _modelopt(self, module: Module) -> Scheme | None:
        algorithm = self.reading.algorithm
        if algorithm == MIXED:
            layers, listed = self._layers
            entry = listed.find(self._names(module), ("exact", "child"))
            if not entry and module.experts and self.reading.facts.experts_follow_block:
                entry = listed.find(self.reading.spellings(block_of(module.name)), ("child",))
            if not entry:
                return None
            algorithm = str(as_object(layers[entry]).get("quant_algo")).lower()
        elif self._groups and not any(group.get("input_activations") for group in self._groups):
            return Scheme(FORMAT_NAMES.get(algorithm, ()), algorithm == FP8)  # only weights
        formats = (FP8_TENSOR.name,) if algorithm == FP8 else FORMAT_NAMES.get(algorithm, ())
        return Scheme(formats, algorithm in (NVFP4.name, FP8))

    def _fp8(self, module: Module) -> Scheme:
        if module.experts and (formats := self._experts_own()) is not None:
            return Scheme(formats)
        if not (block := self._section.get("weight_block_size")):
            return Scheme((FP8_TENSOR.name,), self._section.get("activation_scheme") == "static")
        return Scheme((FP8_BLOCK.name,) if block == list(FP8_BLOCK.parts["scales"].block) else ())

    def _experts_own(self) -> tuple[str, ...] | None:
        """The format that an FP8 config gives the experts apart, if it does."""
        reading, facts = self.reading, self.reading.facts
        if reading.is_a(facts.goes_by_expert_dtype):
            return (self._named_apart() or (MXFP4.name,)) if expects_fp4(reading) else None
        if apart := self._named_apart():
            return apart
        if reading.is_a(facts.goes_by_tensors):
            return MXFP4.name, FP8_BLOCK.name
        return (MXFP4.name,) if marks_mxfp4(reading) else None

    def _named_apart(self) -> tuple[str, ...]:
        return FORMAT_NAMES.get(str(self._section.get("moe_quant_algo")).lower(), ())

    def _mxfp8(self, module: Module) -> Scheme:
        return Scheme((module.experts and self._named_apart()) or (MXFP8.name,))

    def _only_experts(self, module: Module) -> Scheme | None:
        return Scheme((MXFP4.name,)) if module.experts else None

    @cached_property
    def _by_target(self) -> dict[str, Json]:
        return {str(t): group for group in self._groups for t in as_list(group.get("targets"))}

    @cached_property
    def _targets(self) -> ModuleList:
        return ModuleList(self._by_target)

    def _compressed(self, module: Module) -> Scheme | None:
        classes = () if is_head(module.name) else _CLASSES if module.experts else _CLASSES[:1]
        target = self._targets.find(self._names(module), ("exact", "regex", "suffix"))
        if not (target := target or self._targets.find(reversed(classes), ("exact",))):
            return None
        group = self._by_target[target]
        weights, inputs = as_object(group.get("weights")), as_object(group.get("input_activations"))
        key = [weights.get(name) for name in ("type", "num_bits", "group_size")]
        format = next((f for known, f in _BY_GROUP.items() if [*known] == key), None)
        if not format and key[:2] == ["float", 8]:
            format = _BY_STRATEGY.get(str(weights.get("strategy")))
        static = bool(inputs) and inputs.get("dynamic") is not True
        return Scheme((format.name,) if format else (), static and format in (NVFP4, FP8_TENSOR))

    @cached_property
    def _overrides(self) -> tuple[Json, ModuleList]:
        layers = as_object(self._section.get("layer_quant_config"))
        return layers, ModuleList(layers)

    def _quark(self, module: Module) -> Scheme:
        layers, listed = self._overrides
        entry = listed.find(self._names(module), ("exact", "glob", "regex", "child"))
        if not entry and self._section.get("layer_type_quant_config"):
            return Scheme()
        own = as_object(layers[entry] if entry else self._section.get("global_quant_config"))
        dtype = str(as_object(own.get("weight")).get("dtype"))
        per_byte = 2 if dtype == "fp4" else 1 if dtype.startswith(FP8) else None
        formats = tuple(name for name, f in FORMATS.items() if f.codes.block[1] == per_byte)
        return Scheme(formats, as_object(own.get("input_tensors")).get("is_dynamic") is False)

    def _auto_round(self, module: Module) -> Scheme | None:
        names = self._names(module)
        if any(name in as_object(self._section.get("extra_config")) for name in names):
            return Scheme()
        blocks = self._section.get("block_name_to_quantize")
        blocks = blocks.split(",") if isinstance(blocks, str) else map(str, as_list(blocks))
        starts = tuple(blocks) or ("",)
        inside = any(name.startswith(starts) for name in names)
        return Scheme() if inside and not is_head(module.name) else None


def expects_fp4(reading: Reading) -> bool:
    """For a model whose experts the engine builds by `expert_dtype`."""
    config = reading.config
    # Only a model with a text_config of its own has the key lifted out of its section.
    scopes = config.root, config.text, {} if config.text is config.root else reading.section
    return next((s["expert_dtype"] for s in scopes if "expert_dtype" in s), None) != FP8


def marks_mxfp4(reading: Reading) -> bool:
    keys = (key for key, types in reading.facts.mxfp4_keys.items() if reading.is_a(types))
    return any(reading.section.get(key) == MXFP4.name for key in keys)
