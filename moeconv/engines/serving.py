"""What an engine needs of an output's configs, and the command that serves it."""

import contextlib
import os
import shlex
from collections.abc import Sequence

from moeconv.checkpoint.config import Config
from moeconv.engines import quant_config as naming
from moeconv.engines.engine import BackendBinding, Engine
from moeconv.engines.sglang.facts import SGLANG
from moeconv.engines.vllm.facts import VLLM
from moeconv.errors import Refusal
from moeconv.experts import LayerSpec
from moeconv.parallel import round_up
from moeconv.shards.manifest import Manifest

ENGINES = {engine.name: engine for engine in (VLLM, SGLANG)}


def engine_config(manifest: Manifest, config: Config, common: Sequence[str]) -> Config:
    """The configs with the quantization named as the engine knows it, if it knows it at all.

    `config` already has the padded intermediate size. `common` names the unconverted tensors.
    """
    with contextlib.suppress(Refusal):
        return naming.renamed(manifest, config, common)
    return config


def obstacle(manifest: Manifest, config: Config, common: Sequence[str]) -> str | None:
    """Why the engine cannot load these shards, if it cannot."""
    engine = ENGINES[manifest.engine]
    try:
        naming.renamed(manifest, config, common)
    except Refusal as error:
        return f"{engine.title} has no name for this format: {error}"
    return _unsupported_config(engine, config) or unsupported_layout(engine, manifest)


def unsupported_padded(manifest: Manifest, config: Config, common: Sequence[str]) -> str | None:
    """Why the unmodified engine cannot load the padded checkpoint, if it cannot."""
    reason = obstacle(manifest, config, common)
    if reason is None and naming.is_foreign(config):
        return (
            f"{ENGINES[manifest.engine].title} cannot read experts in ModelOpt's "
            f"{naming.declared_algorithm(config)}. It can load what `moeconv shard` makes of them."
        )
    return reason


def unsupported_layout(engine: Engine, manifest: Manifest) -> str | None:
    """Why this engine cannot run these layers at this degree, whatever the configs say."""
    if manifest.moe_tp > 1 and manifest.moe_ep > 1 and not engine.mixes_tp_and_ep:
        others = " or ".join(name for name, other in ENGINES.items() if other.mixes_tp_and_ep)
        return (
            f"{engine.title} either splits every expert or deals out whole ones, never both. Give "
            f"--ep {manifest.parallel.ranks}, or no --ep, or --engine {others}."
        )
    for spec in dict.fromkeys(manifest.layers.values()):
        binding = engine.bindings.get((manifest.backend, spec.format))
        reason = _mismatch(binding, spec, manifest) if binding else _alternatives(engine, spec)
        if reason:
            experts = f"these {spec.format} experts on {manifest.backend}"
            return f"{engine.title} cannot run {experts}: {reason}"
    if len({binding.backend for binding in bindings(engine, manifest).values()}) > 1:
        return f"{engine.title} has no one {engine.backend_flag} for all of this model's formats."
    return None


def bindings(engine: Engine, manifest: Manifest) -> dict[str, BackendBinding]:
    """By layer, for a manifest with no obstacle."""
    return {
        p: engine.bindings[manifest.backend, spec.format] for p, spec in manifest.layers.items()
    }


def serve_command(manifest: Manifest, location: str, revision: str | None = None) -> str:
    engine = ENGINES[manifest.engine]
    return command(engine, manifest, location, revision, engine.shard_arguments)


def padded_serve_command(manifest: Manifest, location: str) -> str:
    return command(ENGINES[manifest.engine], manifest, location, None, ())


def command(
    engine: Engine, manifest: Manifest, location: str, revision: str | None, more: Sequence[str]
) -> str:
    if reason := unsupported_layout(engine, manifest):
        raise Refusal(reason)
    used = list(bindings(engine, manifest).values())
    words = [
        *dict.fromkeys(
            word for binding in used for word in binding.environment.get(manifest.arch, ())
        ),
        *engine.serve,
        f"./{location}" if location.startswith("-") else location,
        *([f"--revision={revision}"] if revision else []),
        *more,
        *engine.parallel_arguments(manifest.parallel),
        *(engine.backend_flag, used[0].backend),
        *dict.fromkeys(
            word for binding in used for word in binding.arguments.get(manifest.arch, ())
        ),
    ]
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """For a shell. What a terminal would hide or obey is spelled out by its bytes, in $'...'."""
    if word.isprintable():
        return shlex.quote(word)
    spelled = (
        c if c.isprintable() and c not in "'\\" else "".join(f"\\{b:03o}" for b in os.fsencode(c))
        for c in word
    )
    return f"$'{''.join(spelled)}'"


def _unsupported_config(engine: Engine, config: Config) -> str | None:
    if not config.quantization():
        return "No config describes the quantization. Add the exporter's hf_quant_config.json."
    unfused = set(config.model_types) & set(engine.unfused_from_modelopt)
    if unfused and naming.declared_algorithm(config):
        return (
            f"{engine.title} runs ModelOpt's {unfused.pop()} without a MoE kernel. Give another "
            "--engine."
        )
    return None


def _alternatives(engine: Engine, spec: LayerSpec) -> str:
    backends = [backend for backend, format in engine.bindings if format == spec.format]
    return f"the loader has no way to that kernel. Give --backend {' or '.join(backends)}."


def _mismatch(binding: BackendBinding, spec: LayerSpec, manifest: Manifest) -> str | None:
    if unsupported_reason := binding.unsupported_reason(spec):
        return f"{unsupported_reason}. Give another --engine."
    if spec.biased and "gemm1_bias" not in binding.param_names:
        return "it would leave out their biases."
    if (hidden := round_up(spec.hidden, binding.hidden_alignment)) != spec.padded_hidden:
        return (
            f"it gives the kernel a hidden size of {hidden}, not {spec.padded_hidden}. Give "
            "another --backend, or leave out --align-hidden."
        )
    alignment = binding.gated_alignment if spec.activation.gated else binding.ungated_alignment
    if spec.rank_intermediate % alignment:
        return f"it pads each rank's columns further. Add --align {alignment}."
    if spec.experts % manifest.moe_ep and not binding.uneven_experts:
        return f"each rank must hold as many as the next. Give an --ep that divides {spec.experts}."
    return None
