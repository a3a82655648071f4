"""The output that one choice of target would give, from headers alone."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace

from moeconv.checkpoint.describe import activation_if_known, activation_of, routing_of
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.families.family import Stacking
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.sizes import Sizes, with_intermediates
from moeconv.checkpoint.model import Model
from moeconv.convert.copies import Copy
from moeconv.convert.options import Options
from moeconv.convert.slicing import LayerSharder
from moeconv.convert.widening import widen
from moeconv.engines.configs import quant_config
from moeconv.engines.configs.agreement import agreement
from moeconv.engines.layer_context import EngineArgs, LayerContext
from moeconv.engines.servability import layer_contexts, padded_problem, serving_problem
from moeconv.engines.shared_expert import with_whole_blocks
from moeconv.errors import Refusal
from moeconv.errors.problems import Problem
from moeconv.experts import Activation, LayerSpec, round_up
from moeconv.io import limits
from moeconv.runtime.spans import whole_number
from moeconv.runtime.version import __version__
from moeconv.shards.manifest import FORMAT_VERSION, Manifest, Source
from moeconv.targets import Target, find_target
from moeconv.targets.gpus import ANY_ARCH
from moeconv.targets.portable import PORTABLE


@dataclass(frozen=True)
class Plan:
    model: Model
    options: Options  # with a backend and an architecture
    manifest: Manifest  # a draft, which lacks the files
    config: Config  # as the output will have it
    common: list[Copy]  # none for a padded checkpoint
    problem: Problem | None  # why the engine could not serve the output
    why: str = ""  # this target suits the launch command
    # `prescan` adds these two, and the manifest's input scales and fingerprint.
    sharders: dict[str, LayerSharder] = field(default_factory=dict)
    forbidden: dict[str, str] = field(default_factory=dict)  # each lossy step's refusal, by name
    undrafted: "Plan | None" = None  # the same with the draft's experts in common/, if they are not

    def refuse_forbidden(self, manifest: Manifest) -> None:
        for step in manifest.lossy:
            if step.step in self.forbidden and not step.inherited:
                raise Refusal(f"{step.layer}: {self.forbidden[step.step]}", code="needs_lossy")


def draft_plan(model: Model, options: Options) -> Plan:
    """For a backend and an architecture whose targets take every layer."""
    manifest = draft_manifest(model, options)
    if not options.shards and (manifest.kernel_ready or options.align == 1):
        align = max(common_alignment(manifest), whole_number(options.align, "--align"))
        manifest = draft_manifest(model, replace(options, align=align))  # it suits every layer
    return plan_of(model, options, manifest)


def plan_of(model: Model, options: Options, manifest: Manifest) -> Plan:
    """The configs and common/ that go with a draft manifest."""
    engine, engine_args = options.engine, options.engine_args
    held = agreement(engine, model, engine_args)
    manifest = replace(manifest, repairs=held.repairs)
    try:  # an engine allocates its experts by config.json, so that must give the padded size
        sizes = padded_sizes(model, manifest)
        changes = {p: (layer.intermediate, sizes[p]) for p, layer in model.layers.items()}
        config = with_intermediates(held.config, changes)
        config = with_whole_blocks(engine, manifest, model, config, engine_args)
        common = widen(model, model.common, sizes, config) if options.shards else []
    except Refusal as error:
        if not options.shards:  # `load_rank` needs no config, but a checkpoint does
            raise
        copies = [Copy(entry, entry.shape) for entry in model.common]
        unsized = replace(error.problem, code="unservable")
        return Plan(model, options, manifest, held.config, copies, unsized)
    problem = held.load_problem or serving_problem(
        engine, manifest, model, config, engine_args, options.arch
    )
    if not options.shards:  # which keeps the source's dialect
        return Plan(model, options, manifest, config, [], problem or padded_problem(engine, config))
    if quant_config.is_foreign(config):
        common = [
            replace(c, shape=quant_config.served_shape(config, c.entry.name, c.shape))
            for c in common
        ]
    with suppress(Refusal):  # there is no name that the engine knows, as `problem` says
        config = quant_config.renamed_for(engine, manifest, config, [e.name for e in model.common])
    return Plan(model, options, manifest, config, common, problem)


def draft_manifest(model: Model, options: Options) -> Manifest:
    backend, parallel = options.backend, options.parallel
    assert backend and options.arch
    layers = {prefix: _layer_spec(model, x, options) for prefix, x in model.layers.items()}
    for prefix, spec in layers.items():
        if (
            parallel.moe_tp * spec.rank_intermediate * spec.padded_hidden
            > limits.PADDED_MATRIX_VALUES
        ):
            raise Refusal(
                f"Padded, a matrix of {prefix} would pass the limit of "
                f"{limits.PADDED_MATRIX_VALUES:,} weights.",
                "Lower --tp or the alignment.",
                code="over_limit",
            )
    model_type = next(iter(model.config.model_types), None)
    return Manifest(
        format_version=FORMAT_VERSION,
        moeconv_version=__version__,
        backend=backend,
        arch=ANY_ARCH if backend == PORTABLE else options.arch,
        engine=options.engine.name,
        tp=parallel.tp,
        dp=parallel.dp,
        moe_tp=parallel.moe_tp,
        moe_ep=parallel.ep,
        source=Source(model.store.id, model.store.commit, "", model_type),
        layers=layers,
        activation_override=options.activation,
        passed_through=model.passed_through,
        stacking=model.stacking or Stacking(),
    )


def stock_contexts(model: Model, options: Options, engine_args: EngineArgs) -> list[LayerContext]:
    """Each kind of layer, as it reaches the engine's own layout step."""
    portable = draft_manifest(model, replace(options, backend=PORTABLE, arch=ANY_ARCH))
    return list(layer_contexts(portable, model, engine_args, options.arch))


def target_for(options: Options, layer: SourceLayer) -> Target | None:
    backend, arch = options.backend or "", options.arch or ""
    return find_target(backend, arch, options.engine.name, layer.format.name)


def activation_for(
    model: Model, layer: SourceLayer, options: Options, target: Target
) -> Activation:
    find = activation_of if target.kernel_ready else activation_if_known
    return find(model, layer, options.activation)


def _layer_spec(model: Model, layer: SourceLayer, options: Options) -> LayerSpec:
    target = target_for(options, layer)
    assert target
    own = target.alignment
    align = target.safe_alignment if options.align == 1 else options.align
    intermediate = _raised(own.intermediate(layer.gated), align, "--align")
    return LayerSpec(
        format=layer.format.name,
        experts=layer.experts,
        hidden=layer.hidden,
        padded_hidden=round_up(
            layer.hidden, _raised(own.hidden, options.align_hidden, "--align-hidden")
        ),
        intermediate=layer.intermediate,
        rank_intermediate=options.parallel.rank_intermediate(layer.intermediate, intermediate),
        biased=layer.has("bias"),
        activation=activation_for(model, layer, options, target),
        routing=routing_of(model, layer),
        layout_version=target.layout_version,
        scale_dtype=layer.scale_dtype if target.keeps_scale_dtype else None,
    )


def _raised(own: int, asked: int, flag: str) -> int:
    asked = whole_number(asked, flag)
    if asked < 1 or (asked % own and own % asked):
        raise Refusal(
            f"{flag} is {asked}, but this kernel needs a multiple of {own}.",
            f"Give one, or leave out {flag}.",
            code="bad_option",
        )
    return max(own, asked)


def padded_sizes(model: Model, manifest: Manifest) -> dict[str, int]:
    """Each layer's size in the config. Layers that share a setting there must agree."""
    padded = {p: spec.config_intermediate(manifest.moe_tp) for p, spec in manifest.layers.items()}
    pairs = {(layer.intermediate, padded[prefix]) for prefix, layer in model.layers.items()}
    if len(pairs) > len(dict(pairs)):
        sizes = Sizes(model.config)
        shared = [p for p, x in model.layers.items() if not sizes.is_by_layer(p, x.intermediate)]
        if len({padded[prefix] for prefix in shared}) > 1:
            raise Refusal(
                f"{model.config.name} has one intermediate size, but these layers are padded to "
                "different ones.",
                f"Add --align {common_alignment(manifest)}.",
                code="unservable",
            )
    return padded


def common_alignment(manifest: Manifest) -> int:
    used = [(manifest.target(prefix), spec) for prefix, spec in manifest.layers.items()]
    return math.lcm(
        *(target.alignment.intermediate(s.activation.gated) for target, s in used),
        *(target.safe_alignment for target, _ in used),
    )


def padding_of(manifest: Manifest) -> float:
    """How much the padding of the intermediate size adds to the experts."""
    specs = manifest.layers.values()
    stored = sum(spec.experts * manifest.moe_tp * spec.rank_intermediate for spec in specs)
    return stored / sum(spec.experts * spec.intermediate for spec in specs) - 1


def empty_ranks(manifest: Manifest) -> int:
    parallel, specs = manifest.parallel, set(manifest.layers.values())
    return sum(any(not parallel.columns(r, spec) for spec in specs) for r in range(parallel.ranks))
