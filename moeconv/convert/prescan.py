"""What a plan's scalars say: input scales, and the transforms that will change values."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from moeconv.checkpoint.describe import fingerprint
from moeconv.checkpoint.experts.scalars import (
    Scalars,
    layer_input_scales,
    outlier_input_scale,
    read_scalars,
)
from moeconv.checkpoint.guards.findings import first_of_each
from moeconv.checkpoint.guards.zero_scales import zeroed_global_scale
from moeconv.convert.planning import Plan
from moeconv.convert.slicing import LayerSharder
from moeconv.convert.target_choice import alternatives
from moeconv.engines.servability import layer_context
from moeconv.engines.serving import ENGINES
from moeconv.errors import Refusal, abbreviate, let_through
from moeconv.shards.manifest import Manifest
from moeconv.shards.repairs import possible_transforms
from moeconv.targets import Target, find_target
from moeconv.targets.gpus import ANY_ARCH
from moeconv.targets.portable import PORTABLE
from moeconv.transforms.transform import ValueTransform


@dataclass(frozen=True)
class Prescan:
    manifest: Manifest  # the draft, now with its input scales and its source's fingerprint
    sharders: dict[str, LayerSharder]
    forbidden: dict[str, str]  # the refusal for each lossy transform that was not allowed

    def refuse_forbidden(self, manifest: Manifest) -> None:
        for step in manifest.lossy:
            if step.step in self.forbidden and not step.inherited:
                raise Refusal(f"{step.layer}: {self.forbidden[step.step]}", code="needs_lossy")


def prescan(plan: Plan, allow_lossy: bool) -> Prescan:
    """Read every scalar, and refuse now whatever can be refused before a weight is read."""
    model, draft = plan.model, plan.manifest
    scalars = {prefix: read_scalars(model.store, layer) for prefix, layer in model.layers.items()}
    allowed = check_scalars(plan, scalars)
    input_scales, warnings = {}, list(draft.warnings)
    for prefix, layer in model.layers.items():
        if draft.target(prefix).epilogue.takes_input_scales and layer.has("input_scale"):
            found, more = layer_input_scales(layer, scalars[prefix])
            if found:
                input_scales[prefix] = found
                warnings += more
            elif layer.format.has_global_scale:
                others = alternatives(
                    model, plan.request, lambda t, _: not t.epilogue.takes_input_scales
                )
                raise Refusal(
                    f"Every input_scale of a GEMM of {prefix} is zero, denormal or not finite, "
                    "and this kernel needs one.",
                    f"Calibrate the model again. {others}",
                    code="bad_values",
                )
    source = dataclasses.replace(draft.source, fingerprint=fingerprint(model, scalars))
    manifest = dataclasses.replace(
        draft, source=source, input_scales=input_scales, warnings=warnings, allowed=allowed
    )
    sharders = {
        prefix: LayerSharder(
            model.store, layer, scalars[prefix], manifest.rank_tensors(prefix), manifest.parallel
        )
        for prefix, layer in model.layers.items()
    }
    forbidden = (
        {}
        if allow_lossy
        else {s.name: _refusal(plan, s) for s in possible_transforms(manifest) if s.lossy}
    )
    for prefix, sharder in sharders.items():
        for step, experts in sharder.foreseen_transforms():
            if step.name in forbidden:
                raise Refusal(
                    f"{prefix}, expert {abbreviate(experts)}: {forbidden[step.name]}",
                    code="needs_lossy",
                )
    return Prescan(manifest, sharders, forbidden)


def check_scalars(plan: Plan, scalars: Mapping[str, Scalars]) -> list[str]:
    """Refuse scalars that would spoil the output. Gives every code that is let through so far."""
    model, draft = plan.model, plan.manifest
    found = [zeroed_global_scale(model.store, x, scalars[p]) for p, x in model.layers.items()]
    found += [
        outlier_input_scale(layer, scalars[prefix])
        for prefix, layer in model.layers.items()
        if draft.target(prefix).epilogue.takes_input_scales
    ]
    return sorted({*draft.allowed, *let_through(first_of_each(found), plan.request.allow)})


def _refusal(plan: Plan, step: ValueTransform) -> str:
    layers, launched = plan.manifest.layers, plan.request.engine_args

    def avoids_it(target: Target, prefix: str) -> bool:
        return all(s.name != step.name for s in target.transforms_for(layers[prefix]))

    def is_exact(target: Target, prefix: str) -> bool:
        return avoids_it(target, prefix) and (not launched or _would_run(plan, target, prefix))

    exact = alternatives(plan.model, plan.request, is_exact, "Targets that would be exact")
    portable = {
        p: find_target(PORTABLE, ANY_ARCH, plan.request.engine, s.format) for p, s in layers.items()
    }
    if launched and all(target and avoids_it(target, p) for p, target in portable.items()):
        exact += f" With --backend {PORTABLE} the engine does it itself, as it does to the source."
    return (
        f"{step.reason}. That changes values: add --allow-lossy to have it measured and recorded. "
        f"{exact}"
    )


def _would_run(plan: Plan, target: Target, prefix: str) -> bool:
    """Whether the launch command would start if it named this target's kernel."""
    engine, request = ENGINES[plan.request.engine], plan.request
    binding = engine.bindings.get((target.backend, target.format.name))
    if not (request.engine_args and binding and binding.backend):
        return False
    deployed = layer_context(plan.manifest, plan.model, prefix, request.engine_args, request.arch)
    return engine.would_run(deployed, binding.backend)
