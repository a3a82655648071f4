"""Rewriting a config whose ModelOpt format the engines run only under another name."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace

from moeconv.checkpoint.dialects import compressed_tensors, modelopt, openai
from moeconv.checkpoint.files.config import CONFIG, QUANT_CONFIG, Config, Json
from moeconv.engines.engine import Engine
from moeconv.engines.serving import ENGINES
from moeconv.errors import Refusal, abbreviate
from moeconv.experts import Shape
from moeconv.formats import FP8_BLOCK, FP8_CHANNEL, MXFP4, MXFP8, NVFP4, Format
from moeconv.shards.manifest import Manifest


def _algorithms(format: Format) -> list[str]:
    names = modelopt.DIALECT.format_names
    return [name.upper() for name, formats in names.items() if format.name in formats]


_BLOCK_FP8, _CHANNEL_FP8, _MXFP4 = map(_algorithms, (FP8_BLOCK, FP8_CHANNEL, MXFP4))
_PRODUCER = {"name": modelopt.DIALECT.methods[0]}
_PLAIN_CACHE: Json = {"kv_cache_quant_algo": None}
_DEMANDED = dict.fromkeys(_algorithms(MXFP8), _PLAIN_CACHE)
_DEMANDED |= dict.fromkeys(_algorithms(NVFP4), _PLAIN_CACHE | {"group_size": 16})
_KV_SCALES = (".k_scale", ".v_scale")


def declared_algorithm(config: Config) -> str:
    named = (section.get("quant_algo") for _, section in config.quantization())
    return next((str(name).upper() for name in named if name), "")


def completed(config: Config, common: Collection[str]) -> Config:
    """With what vLLM demands of an hf_quant_config.json that alone describes the quantization.

    With no producer it would ignore the file. The tensors say which modules are excluded.
    """
    separate = config.files.get(QUANT_CONFIG, {})
    alone = {file for file, _ in config.quantization()} == {QUANT_CONFIG}
    if not alone or not isinstance(section := separate.get("quantization"), dict):
        return config
    demanded = _DEMANDED.get(declared_algorithm(config), {})
    missing = {key: value for key, value in demanded.items() if key not in section}
    if demanded and "exclude_modules" not in section:
        missing["exclude_modules"] = _unquantized(common)
    named = {} if separate.keys() & {"producer", "quant_method"} else {"producer": _PRODUCER}
    whole = named | separate | {"quantization": section | missing}
    return replace(config, files=config.files | {QUANT_CONFIG: whole})


def _unquantized(common: Collection[str]) -> list[str]:
    modules = {name.removesuffix(".weight") for name in common if name.endswith(".weight")}
    return sorted(modules - {name.removesuffix(".weight_scale") for name in common})


def method_of(config: Config) -> str:
    """The `quant_method` that the engines go by, once `renamed` has given them one they know."""
    algorithm = declared_algorithm(config)
    if algorithm in _MXFP4:
        return openai.DIALECT.methods[0]
    if algorithm in _CHANNEL_FP8:
        return compressed_tensors.DIALECT.methods[0]
    named = (section.get("quant_method") for _, section in config.quantization())
    method = next((str(name).lower() for name in named if name), "")
    return modelopt.DIALECT.methods[0] if algorithm else method.replace("d_t", "d-t")


def is_foreign(config: Config) -> bool:
    """Whether the engines would fail on the experts under the name that the config gives."""
    return declared_algorithm(config) in (*_BLOCK_FP8, *_CHANNEL_FP8, *_MXFP4)


def renamed_for(
    engine: Engine, manifest: Manifest, config: Config, common: Sequence[str]
) -> Config:
    """The configs under a name that this engine knows. Refuses if there is none."""
    algorithm = declared_algorithm(config)
    if algorithm in _BLOCK_FP8 and not engine.modelopt_block_linears and _linears(common):
        able = [name for name, each in ENGINES.items() if each.modelopt_block_linears]
        other = f"Or serve it with --engine {' or '.join(able)}."
        raise Refusal(_only_experts(algorithm, _linears(common)), other, code="unservable")
    return renamed(manifest, config, common)


def renamed(manifest: Manifest, config: Config, common: Sequence[str]) -> Config:
    """The same for any engine that takes the model."""
    algorithm, linears = declared_algorithm(config), _linears(common)
    formats = {spec.format for spec in manifest.layers.values()}
    if algorithm in _BLOCK_FP8:
        return _with_section(config, _as_mixed(config, [*manifest.layers, *linears]))
    if algorithm in _CHANNEL_FP8:
        return _with_section(config, _as_compressed(config, common))
    if algorithm in _MXFP4:
        if others := linears + [name for name in common if name.endswith(_KV_SCALES)]:
            raise Refusal(_only_experts(algorithm, others), code="unservable")
        return _with_section(config, {"quant_method": openai.DIALECT.methods[0]})
    if algorithm == "MIXED_PRECISION" and (odd := formats & {MXFP4.name, FP8_CHANNEL.name}):
        raise Refusal(
            f"the engines take no {min(odd)} experts in a MIXED_PRECISION checkpoint.",
            "Export those layers as NVFP4 or MXFP8.",
            code="unservable",
        )
    return config


def _linears(common: Sequence[str]) -> list[str]:
    return [name.removesuffix(".weight_scale") for name in common if name.endswith(".weight_scale")]


def _only_experts(algorithm: str, others: Sequence[str]) -> str:
    return (
        f"it runs ModelOpt's {algorithm} only in routed experts, and this checkpoint also "
        f"quantizes {abbreviate(others, 1)}. Export it with only the experts quantized."
    )


def served_shape(config: Config, name: str, shape: Shape) -> Shape:
    """Of a tensor of common/ under the new name: compressed-tensors has row scales as a column."""
    by_row = name.endswith(".weight_scale") and len(shape) == 1
    return (*shape, 1) if by_row and declared_algorithm(config) in _CHANNEL_FP8 else shape


def _as_mixed(config: Config, modules: Sequence[str]) -> Json:
    """Both engines take block-FP8 experts from ModelOpt only as layers of a mixed checkpoint."""
    return {
        # Under plain "modelopt", SGLang takes a mix with no NVFP4 for another format.
        "quant_method": "modelopt_mixed",
        "quant_algo": "MIXED_PRECISION",
        "kv_cache_scheme": cache_scheme(config),
        "ignore": [],
        "quantized_layers": {module: {"quant_algo": "FP8_PB_WO"} for module in modules},
    }


def _as_compressed(config: Config, common: Sequence[str]) -> Json:
    """They take per-channel experts only from compressed-tensors."""
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    cache = cache_scheme(config)
    return {
        "quant_method": compressed_tensors.DIALECT.methods[0],
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "kv_cache_scheme": cache and fp8 | {"strategy": "tensor"} | cache,
        "ignore": _unquantized(common),
    }


def cache_scheme(config: Config) -> Json | None:
    sections = [section for _, section in config.quantization()]
    if any(str(s.get("kv_cache_quant_algo")).upper() == "FP8" for s in sections):
        return {"dynamic": False, "num_bits": 8, "type": "float"}
    return next((s["kv_cache_scheme"] for s in sections if s.get("kv_cache_scheme")), None)


def _with_section(config: Config, section: Json) -> Config:
    """Both engines prefer config.json's section to hf_quant_config.json."""
    changed = Config(copy.deepcopy(config.files))
    changed.text.pop("quantization_config", None)
    changed.files[CONFIG]["quantization_config"] = section
    return changed
