"""Whether an engine can load an output. `plan`, `shard`, `pad` and the loaders all ask here."""

import dataclasses
from collections.abc import Iterator
from functools import partial

from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.families import find_family
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.sizes import stated_intermediate
from moeconv.checkpoint.files.weights import Weights
from moeconv.checkpoint.guards.declared_shapes import unexcluded_experts
from moeconv.checkpoint.guards.warnings import other_activation
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.modules import find_modules
from moeconv.engines.configs import quant_config
from moeconv.engines.configs.reading import Reading
from moeconv.engines.configs.repairs import unlisted
from moeconv.engines.engine import BackendBinding, Engine
from moeconv.engines.layer_context import AUTO, EngineArgs, LayerContext
from moeconv.engines.serving import ENGINES
from moeconv.engines.shared_expert import shared_problem
from moeconv.errors import Refusal, abbreviate
from moeconv.errors.problems import Problem
from moeconv.experts import LayerSpec, round_up
from moeconv.formats import FORMATS
from moeconv.formats.dtypes import FLOATS
from moeconv.shards.manifest import COMMON, Manifest
from moeconv.shards.reading import Shards
from moeconv.targets import DEFAULT_ARCHS, find_target
from moeconv.targets.gpus import ARCHS
from moeconv.targets.portable import PORTABLE

_problem = partial(Problem, "unservable")


def serving_problem(
    engine: Engine,
    manifest: Manifest,
    model: Model,
    config: Config,
    engine_args: EngineArgs | None,
    arch: str | None,
) -> Problem | None:
    """Why not, if it cannot. `config` is the one that the engine will read.

    `engine_args` are a launch command's, if it is not the one that moeconv prints. `arch` is the
    GPU's, if that is known for portable shards.
    """
    return (
        load_problem(engine, manifest, model, config)
        or _placement_problem(engine, manifest, engine_args or EngineArgs(manifest.parallel))
        or _kernel_problem(engine, manifest, model, config, engine_args, arch)
        or shared_problem(engine, manifest, model, config, engine_args)
    )


def load_problem(
    engine: Engine, manifest: Manifest, model: Model, config: Config
) -> Problem | None:
    """The part that holds whatever the command. A loader sees the rest for itself."""
    if cause := other_activation(model, manifest.activation_override) or unexcluded_experts(model):
        return _problem(cause)
    if problem := _unlisted_experts(engine, model, config):
        return problem
    try:
        quant_config.renamed_for(engine, manifest, config, [entry.name for entry in model.common])
    except Refusal as error:
        return _problem(f"{engine.title} has no name for this format: {error.cause}", error.remedy)
    return (
        undescribed(config)
        or _config_problem(manifest, config)
        or binding_problem(engine, manifest)
    )


def _unlisted_experts(engine: Engine, model: Model, config: Config) -> Problem | None:
    """In shards of a release that did not repair that, or in those made for another engine."""
    plain = tuple(f"{p}.0." for p, why in model.passed_through.items() if why == "unquantized")
    if not plain:
        return None
    reading = Reading(engine, config)
    firsts = (entry.name for entry in model.common if entry.name.startswith(plain))
    layers = unlisted(reading, [m for m in find_modules(config, firsts) if m.experts])
    if not (wrong := [layer.name for layer in layers if not reading.entry_against(layer)]):
        return None
    return _problem(
        f"{reading.file} calls {abbreviate(wrong, 2)} quantized, but the tensors are not.",
        f"Run `moeconv shard --engine {engine.name}`, which repairs that.",
    )


def served_model(output: Shards) -> Model:
    """An output as an engine meets it: its configs, common/, and the sizes of its experts."""
    manifest, config = output.manifest, output.served_config()
    layers = {
        p: SourceLayer(
            p, FORMATS[s.format], s.experts, s.hidden, s.intermediate, s.activation.gated, ()
        )
        for p, s in manifest.layers.items()
    }
    weights, family = Weights(output.entries(COMMON), {}, None, []), find_family(config)
    passed_through, common = manifest.passed_through, [*weights.tensors.values()]
    return Model(output.store, config, weights, family, layers, passed_through, common, [], {})


def layer_context(
    manifest: Manifest, model: Model, prefix: str, engine_args: EngineArgs, arch: str | None
) -> LayerContext:
    return LayerContext(
        manifest.layers[prefix],
        quant_config.method_of(model.config),
        frozenset(model.config.model_types),
        calibrated=prefix in manifest.input_scales or model.layers[prefix].has("input_scale"),
        mixed_precision=quant_config.declared_algorithm(model.config) == "MIXED_PRECISION",
        beside_unquantized="unquantized" in manifest.passed_through.values(),
        arch=ARCHS[arch].runs_like or arch if arch in ARCHS else None,
        engine_args=engine_args,
        kernel_ready=manifest.kernel_ready,
        plain_shared_expert=_has_plain_shared_expert(manifest, model),
    )


def _has_plain_shared_expert(manifest: Manifest, model: Model) -> bool:
    shared = next((p for p, why in manifest.passed_through.items() if why == "shared"), None)
    weights = (model.weights.tensors.get(f"{shared}.{name}.weight") for name in ("down_proj", "w2"))
    return any(entry and entry.dtype in FLOATS for entry in weights)


def printed_switches(
    engine: Engine, manifest: Manifest, model: Model, arch: str | None
) -> list[str]:
    """What the command that moeconv prints needs for this model, beyond what the manifest says."""
    if manifest.unservable:
        return []
    contexts = layer_contexts(manifest, model, _printed(engine, manifest), arch)
    return [f"--{switch.name}" for switch in engine.switches(contexts)]


def layer_contexts(
    manifest: Manifest, model: Model, engine_args: EngineArgs, arch: str | None
) -> Iterator[LayerContext]:
    """One for each kind of layer. A draft's is like one of the model's."""
    specs = ((p, s) for p, s in manifest.layers.items() if p not in manifest.drafts)
    kinds = {(s.format, s.activation, s.experts, s.intermediate): prefix for prefix, s in specs}
    return (layer_context(manifest, model, prefix, engine_args, arch) for prefix in kinds.values())


def padded_problem(engine: Engine, config: Config) -> Problem | None:
    """What more can stop a padded checkpoint, which keeps the source's name for its format."""
    if not quant_config.is_foreign(config):
        return None
    return _problem(
        f"{engine.title} cannot read experts in ModelOpt's "
        f"{quant_config.declared_algorithm(config)}.",
        "It can load what `moeconv shard` makes of them.",
    )


def binding_problem(engine: Engine, manifest: Manifest) -> Problem | None:
    """The part that needs only the manifest, and so can be asked before any download."""
    for spec in dict.fromkeys(manifest.layers.values()):
        binding = engine.bindings.get((manifest.backend, spec.format))
        found = _mismatch(binding, spec) if binding else _other_backends(engine, spec, manifest)
        if found:
            return _problem(f"{_cannot_run(engine, manifest, spec)}: {found.cause}", found.remedy)
    return None


def _cannot_run(engine: Engine, manifest: Manifest, spec: LayerSpec) -> str:
    where = f" on {manifest.backend}" if manifest.kernel_ready else ""
    return f"{engine.title} cannot run these {spec.format} experts{where}"


def _placement_problem(
    engine: Engine, manifest: Manifest, engine_args: EngineArgs
) -> Problem | None:
    parallel = engine_args.parallel
    if parallel.moe_tp > 1 and parallel.ep > 1 and not engine.mixes_tp_and_ep:
        others = " or ".join(name for name, other in ENGINES.items() if other.mixes_tp_and_ep)
        return _problem(
            f"{engine.title} shards experts by TP or by EP, never both.",
            f"Give --ep {parallel.ranks}, or no --ep, or --engine {others}.",
        )
    used = {
        spec: engine.bindings[manifest.backend, spec.format] for spec in manifest.layers.values()
    }
    for spec, binding in used.items():
        if not binding.uneven_experts and (problem := uneven_problem(engine, spec, engine_args)):
            return problem
    if len({binding.backend for binding in used.values()}) > 1:
        return _problem(
            f"{engine.title} has no one {engine.backend_flag} for all of this model's formats.",
            f"Give --backend {PORTABLE}.",
        )
    return None


def uneven_problem(engine: Engine, spec: LayerSpec, engine_args: EngineArgs) -> Problem | None:
    """For a kernel under which each rank must hold as many experts as the next."""
    redundant, ep = engine_args.redundant_experts, engine_args.parallel.ep
    if redundant is None or not (slots := spec.experts + redundant) % ep:
        return None
    return _problem(
        f"{engine.title} cannot run {slots} {spec.format} experts on {ep} ranks: each rank must "
        "hold as many as the next.",
        f"Choose an EP size that divides {slots}, or launch it with EPLB and "
        f"{redundant + -slots % ep} redundant experts.",
    )


def _kernel_problem(
    engine: Engine,
    manifest: Manifest,
    model: Model,
    config: Config,
    launched: EngineArgs | None,
    arch: str | None,
) -> Problem | None:
    archs = [manifest.arch] if manifest.kernel_ready else [arch] if arch in ARCHS else DEFAULT_ARCHS
    served = dataclasses.replace(model, config=config)  # a repair may have changed the method
    engine_args = launched or _printed(engine, manifest)
    contexts = (c for each in archs for c in layer_contexts(manifest, served, engine_args, each))
    for context in contexts:
        cannot = _cannot_run(engine, manifest, context.spec)
        other = f" Or give --gpu, if yours is not {context.arch}." if len(archs) > 1 else ""
        for kernel in engine.kernels(context):
            if wrong := engine.wrong_result(context, kernel):
                return _problem(f"{cannot}: {wrong.cause}.", f"{wrong.remedy}.{other}")
            asked = engine_args.backend if manifest.kernel_ready and not launched else kernel
            if cause := engine.kernel_problem(context, asked):
                remedy = _remedy(engine, context, launched is not None)
                return _problem(f"{cannot}: {cause}.", remedy + other)
            if cause := engine.beyond_limits(context, kernel):
                return _problem(f"{cannot}: {cause}.", _other_kernel(engine, context) + other)
    return None


def _printed(engine: Engine, manifest: Manifest) -> EngineArgs:
    """Those of the command that moeconv prints."""
    prefix, spec = next(iter(manifest.layers.items()))
    binding, parallel = engine.bindings[manifest.backend, spec.format], manifest.parallel
    settings = binding.environment.get(manifest.target(prefix).archs[0], ())
    return EngineArgs(
        parallel,
        binding.backend or AUTO,
        engine.usual_all_to_all(parallel),
        environment=dict(setting.split("=") for setting in settings),
    )


def _remedy(engine: Engine, context: LayerContext, launched: bool) -> str:
    engine_args = dataclasses.replace(context.engine_args, backend=AUTO)
    free = dataclasses.replace(context, engine_args=engine_args, kernel_ready=False)
    faults = engine.kernel_problem, engine.wrong_result
    if any(fault(free, kernel) for fault in faults for kernel in engine.kernels(free)):
        return "Serve it with another engine."
    return f"Leave out {engine.backend_flag}." if launched else f"Give --backend {PORTABLE}."


def _other_kernel(engine: Engine, context: LayerContext) -> str:
    for (backend, format), binding in engine.bindings.items():
        target = find_target(backend, context.arch or "", engine.name, format)
        kernel = binding.backend
        if format == context.format and target and kernel and engine.would_run(context, kernel):
            return f"Launch it with {engine.backend_flag} {kernel}."
    return f"Launch it with another {engine.backend_flag}."


def undescribed(config: Config) -> Problem | None:
    if config.quantization():
        return None
    return _problem(
        "No config describes the quantization.", "Add the exporter's hf_quant_config.json."
    )


def _config_problem(manifest: Manifest, config: Config) -> Problem | None:
    for prefix, spec in manifest.layers.items():
        padded = spec.config_intermediate(manifest.moe_tp)
        if (stated := stated_intermediate(config, prefix, padded) or spec.intermediate) != padded:
            return _problem(
                f"{config.name} gives the experts an intermediate size of {stated}, and they are "
                f"padded to {padded}.",
                f"Restore the output's {config.name}. If it is as written, choose TP and EP sizes "
                "that need no padding: `moeconv plan` lists them.",
            )
    return None


def _other_backends(engine: Engine, spec: LayerSpec, manifest: Manifest) -> Problem:
    backends = [backend for backend, format in engine.bindings if format == spec.format]
    here = [b for b in backends if find_target(b, manifest.arch, engine.name, spec.format)]
    return _problem(
        "its loader does not support that backend.", f"Give --backend {' or '.join(here)}."
    )


def _mismatch(binding: BackendBinding, spec: LayerSpec) -> Problem | None:
    if spec.biased and "gemm1_bias" not in binding.param_names:
        return _problem("it would leave out their biases.")
    hidden = round_up(spec.hidden, binding.hidden_alignment)
    if binding.backend and hidden != spec.padded_hidden:
        return _problem(
            f"it gives the kernel a hidden size of {hidden}, not {spec.padded_hidden}.",
            f"Give --backend {PORTABLE}, or leave out --align-hidden.",
        )
    alignment = binding.alignment(spec.activation.gated)
    if spec.rank_intermediate % alignment:
        return _problem("it pads each rank's columns further.", f"Add --align {alignment}.")
    return None
