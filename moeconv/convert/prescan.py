"""What a plan's scalars say: input scales, and the transforms that will change values."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from moeconv.checkpoint.describe import fingerprint
from moeconv.checkpoint.experts.scalars import (
    Scalars,
    layer_input_scales,
    outlier_input_scale,
    read_scalars,
)
from moeconv.checkpoint.guards.zero_scales import zeroed_global_scale
from moeconv.checkpoint.model import Model
from moeconv.convert.advice import advice, problems
from moeconv.convert.draft import Plan
from moeconv.convert.resume.source_digest import sample_experts
from moeconv.convert.slicing import LayerSharder
from moeconv.convert.streamed import at_once
from moeconv.errors import Refusal, abbreviate, let_through
from moeconv.errors.problems import Problem, first_of_each
from moeconv.shards.manifest import Manifest
from moeconv.shards.repairs import possible_transforms
from moeconv.stores.store import Store
from moeconv.targets import Target
from moeconv.targets.portable import PORTABLE
from moeconv.transforms.transform import ValueTransform


def prescan(plan: Plan, allow_lossy: bool, workers: int = 1, allowed: Iterable[str] = ()) -> Plan:
    """Read every scalar, and refuse now whatever can be refused before a weight is read.

    `allowed`: the codes that were let through before the plan was made.
    """
    model, draft = plan.model, plan.manifest
    scalars, identity = at_once(model.store, partial(_scalars_and_fingerprint, model))
    allowed = sorted({*allowed, *check_scalars(plan, scalars)})
    input_scales, warnings = {}, list(draft.warnings)
    for prefix, layer in model.layers.items():
        if draft.target(prefix).epilogue.takes_input_scales and layer.has("input_scale"):
            found, more = layer_input_scales(layer, scalars[prefix])
            if found:
                input_scales[prefix] = found
                warnings += more
            elif layer.format.has_global_scale:
                others = advice(model, plan.options, _takes_input_scales)
                raise Refusal(
                    f"Every input_scale of a GEMM of {prefix} is zero, denormal or not finite, "
                    "and this kernel needs one.",
                    f"Calibrate the model again. These take this checkpoint: {others}",
                    code="bad_values",
                )
    source = replace(draft.source, fingerprint=identity)
    if has_samples(draft) and not model.store.streamed:  # else each layer's job takes them
        source = replace(source, samples=sample_experts(model, workers))
    manifest = replace(
        draft, source=source, input_scales=input_scales, warnings=warnings, allowed=allowed
    )
    sharders = {
        prefix: LayerSharder(
            model.store, layer, scalars[prefix], manifest.rank_tensors(prefix), manifest.parallel
        )
        for prefix, layer in model.layers.items()
    }
    if not manifest.kernel_ready:  # some of the engines' kernels keep one for each expert
        each = {prefix: sharders[prefix].packed_input_scales() for prefix in input_scales}
        manifest = replace(manifest, expert_input_scales=each)
    forbidden = (
        {}
        if allow_lossy
        else {s.name: _needs_lossy(plan, s) for s in possible_transforms(manifest) if s.lossy}
    )
    for prefix, sharder in sharders.items():
        for step, experts in sharder.foreseen_transforms():
            if step.name in forbidden:
                raise Refusal(
                    f"{prefix}, expert {abbreviate(experts)}: {forbidden[step.name]}",
                    code="needs_lossy",
                )
    return replace(plan, manifest=manifest, sharders=sharders, forbidden=forbidden)


def has_samples(manifest: Manifest) -> bool:
    return manifest.parallel.ep > 1 and not manifest.source.commit


def _scalars_and_fingerprint(model: Model, store: Store) -> tuple[dict[str, Scalars], str]:
    scalars = {prefix: read_scalars(store, layer) for prefix, layer in model.layers.items()}
    return scalars, fingerprint(replace(model, store=store), scalars)


def check_scalars(plan: Plan, scalars: Mapping[str, Scalars]) -> list[str]:
    """Refuse scalars that would spoil the output. Gives every code that is let through so far."""
    model, draft = plan.model, plan.manifest
    found = [zeroed_global_scale(model.store, x, scalars[p]) for p, x in model.layers.items()]
    found += [
        outlier_input_scale(layer, scalars[prefix])
        for prefix, layer in model.layers.items()
        if draft.target(prefix).epilogue.takes_input_scales
    ]
    return sorted({*draft.allowed, *let_through(first_of_each(found), plan.options.allow)})


def _takes_input_scales(target: Target, prefix: str) -> Problem | None:
    cause = f"{target.name} takes the input scales of {prefix}."
    return Problem("bad_values", cause) if target.epilogue.takes_input_scales else None


def _needs_lossy(plan: Plan, step: ValueTransform) -> str:
    model, options = plan.model, plan.options
    problem = Problem(
        "needs_lossy",
        f"{step.reason}.",
        "That changes values: add --allow-lossy to have it measured and recorded.",
    )

    def takes_it(target: Target, prefix: str) -> Problem | None:
        steps = target.transforms_for(plan.manifest.layers[prefix])
        return problem if any(each.name == step.name for each in steps) else None

    def is_lossy(target: Target, prefix: str) -> Problem | None:
        """Portable shards leave the step to the command's kernel."""
        return problem if options.launch and not target.kernel_ready else takes_it(target, prefix)

    text = f"{problem} Targets that would be exact: {advice(model, options, is_lossy)}"
    if options.launch and not problems(model, replace(options, backend=PORTABLE), takes_it):
        text += f" With --backend {PORTABLE} the engine does it itself, as it does to the source."
    return text
