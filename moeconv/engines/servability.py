"""Whether an engine can load an output. `plan`, `shard`, `pad` and the loaders all ask here."""

import dataclasses

from moeconv.checkpoint.config import CONFIG, INTERMEDIATE_KEYS, Config
from moeconv.checkpoint.families import find_family
from moeconv.checkpoint.guards.warnings import unsupported_source
from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.weights import Weights
from moeconv.engines import quant_config
from moeconv.engines.engine import BackendBinding, Engine
from moeconv.engines.serving import ENGINES, bindings
from moeconv.errors import Refusal
from moeconv.experts import LayerSpec, round_up
from moeconv.formats import FORMATS
from moeconv.shards.manifest import COMMON, Manifest
from moeconv.shards.output import Output
from moeconv.targets import find_target


def unservable_reason(
    engine: Engine, manifest: Manifest, model: Model, config: Config
) -> str | None:
    """Why not, if it cannot. `config` is the one that the engine will read."""
    common = [entry.name for entry in model.common]
    try:
        quant_config.renamed(dataclasses.replace(manifest, engine=engine.name), config, common)
        unnamed = None
    except Refusal as error:
        unnamed = f"{engine.title} has no name for this format: {error}"
    return (
        unsupported_source(model, manifest.activation_override)
        or unnamed
        or _unsupported_config(engine, manifest, config)
        or unsupported_layout(engine, manifest)
    )


def served_model(output: Output) -> Model:
    """An output as an engine meets it: its configs, common/, and the sizes of its experts."""
    manifest, config = output.manifest, output.served_config()
    layers = {
        p: SourceLayer(
            p, FORMATS[s.format], s.experts, s.hidden, s.intermediate, s.activation.gated, ()
        )
        for p, s in manifest.layers.items()
    }
    weights, family = Weights(output.entries(COMMON), {}, None, []), find_family(config)
    return Model(output.store, config, weights, family, layers, manifest.passed_through, [], [])


def unsupported_padded(engine: Engine, config: Config) -> str | None:
    """What more can stop a padded checkpoint, which keeps the source's name for its format."""
    if quant_config.is_foreign(config):
        return (
            f"{engine.title} cannot read experts in ModelOpt's "
            f"{quant_config.declared_algorithm(config)}. It can load what `moeconv shard` makes of "
            "them."
        )
    return None


def unsupported_layout(engine: Engine, manifest: Manifest) -> str | None:
    """The part that needs only the manifest, and so can be asked before any download."""
    if manifest.moe_tp > 1 and manifest.moe_ep > 1 and not engine.mixes_tp_and_ep:
        others = " or ".join(name for name, other in ENGINES.items() if other.mixes_tp_and_ep)
        return (
            f"{engine.title} shards experts by TP or by EP, never both. Give "
            f"--ep {manifest.parallel.ranks}, or no --ep, or --engine {others}."
        )
    for spec in dict.fromkeys(manifest.layers.values()):
        binding = engine.bindings.get((manifest.backend, spec.format))
        reason = (
            _mismatch(binding, spec, manifest)
            if binding
            else _other_backends(engine, spec, manifest.arch)
        )
        if reason:
            experts = f"these {spec.format} experts on {manifest.backend}"
            return f"{engine.title} cannot run {experts}: {reason}"
    if len({binding.backend for binding in bindings(engine, manifest).values()}) > 1:
        return f"{engine.title} has no one {engine.backend_flag} for all of this model's formats."
    return None


def _unsupported_config(engine: Engine, manifest: Manifest, config: Config) -> str | None:
    if not config.quantization():
        return "No config describes the quantization. Add the exporter's hf_quant_config.json."
    unfused = set(config.model_types) & set(engine.unfused_from_modelopt)
    if unfused and quant_config.declared_algorithm(config):
        return (
            f"{engine.title} runs ModelOpt's {unfused.pop()} without a MoE kernel. Give another "
            "--engine."
        )
    for spec in manifest.layers.values():
        stated = config.integer(*INTERMEDIATE_KEYS) or spec.intermediate
        if stated != (padded := manifest.moe_tp * spec.rank_intermediate):
            return (
                f"{CONFIG} gives the experts an intermediate size of {stated}, and they are padded "
                f"to {padded}. Restore the output's {CONFIG}. If it is as written, choose TP and "
                "EP sizes that need no padding: `moeconv plan` lists them."
            )
    return None


def _other_backends(engine: Engine, spec: LayerSpec, arch: str) -> str:
    backends = [backend for backend, format in engine.bindings if format == spec.format]
    here = [b for b in backends if find_target(b, arch, engine.name, spec.format)]
    return f"its loader does not support that backend. Give --backend {' or '.join(here)}."


def _mismatch(binding: BackendBinding, spec: LayerSpec, manifest: Manifest) -> str | None:
    if reason := binding.unsupported_reason(spec):
        return f"{reason}. Give another --engine."
    if spec.biased and "gemm1_bias" not in binding.param_names:
        return "it would leave out their biases."
    hidden = round_up(spec.hidden, binding.hidden_alignment)
    if binding.backend and hidden != spec.padded_hidden:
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
