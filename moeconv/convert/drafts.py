"""A draft's (MTP) experts, which are sliced if they are just like a layer of the model's.

They join a finished plan and take that layer's sizes, so they never decide a target or a refusal.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import cast

from moeconv.checkpoint.describe import routing_of
from moeconv.checkpoint.experts.find import by_rest, find_experts
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.recognise import recognise
from moeconv.checkpoint.experts.scalars import (
    layer_input_scales,
    outlier_input_scale,
    read_scalars,
)
from moeconv.checkpoint.experts.towers import is_beside
from moeconv.checkpoint.files.sizes import Sizes
from moeconv.checkpoint.guards.magnitudes import implausible_size
from moeconv.checkpoint.guards.zero_scales import zeroed_block_scales, zeroed_global_scale
from moeconv.convert.draft import Plan, activation_for
from moeconv.engines.configs import quant_config
from moeconv.errors import Refusal
from moeconv.experts import LayerSpec
from moeconv.io import limits
from moeconv.io.ranges import View
from moeconv.shards.manifest import DRAFTS_VERSION
from moeconv.stores.store import Store
from moeconv.targets.portable import FINER_TARGETS

_SAMPLED = 4  # experts, as a lack of training shows in all of them


def with_drafts(plan: Plan) -> Plan:
    """From headers alone. All of a model's drafts are sliced, or none."""
    model, manifest = plan.model, plan.manifest
    prefixes = [prefix for prefix, why in model.passed_through.items() if why == "draft"]
    # A renamed config names the modules of common/ one by one.
    if not (prefixes and plan.options.shards) or quant_config.is_foreign(model.config):
        return plan
    groups, _ = find_experts(model.common)
    layers, specs = {}, {}
    with suppress(Refusal):
        for prefix in prefixes:
            layers[prefix] = recognise(prefix, by_rest(prefix, groups[prefix]), model.stacking)
        both = replace(model, layers=model.layers | layers)
        for prefix, layer in layers.items():
            if spec := next(_specs_for(replace(plan, model=both), layer), None):
                specs[prefix] = spec
    if len(specs) < len(prefixes) or not _within_limits(plan, specs):
        return plan
    moved = {entry.name for prefix in prefixes for entry in groups[prefix]}
    passed_through = {p: why for p, why in model.passed_through.items() if p not in specs}
    return replace(
        plan,
        model=replace(
            both,
            common=[entry for entry in model.common if entry.name not in moved],
            passed_through=passed_through,
            drafts=tuple(prefixes),
        ),
        manifest=replace(
            manifest,
            format_version=DRAFTS_VERSION,
            layers=manifest.layers | specs,
            drafts=prefixes,
            passed_through=passed_through,
            widened={name: runs for name, runs in manifest.widened.items() if name not in moved},
        ),
        common=[copy for copy in plan.common if copy.entry.name not in moved],
        undrafted=plan,
    )


def without_drafts(plan: Plan) -> Plan:
    """With their experts in common/."""
    return plan.undrafted or plan


def without_doubtful_drafts(plan: Plan) -> Plan:
    """A draft may never have been calibrated, or trained, and most servers never load it."""
    with suppress(Refusal):
        if not any(_is_doubtful(plan, prefix) for prefix in plan.manifest.drafts):
            return plan
    return without_drafts(plan)


def _specs_for(plan: Plan, draft: SourceLayer) -> Iterator[LayerSpec]:
    """From each of the model's layers that the engine builds as it does the draft's."""
    model, sizes = plan.model, Sizes(plan.model.config)
    for prefix, spec in plan.manifest.layers.items():
        target = plan.manifest.target(prefix)
        if (
            _form(model.layers[prefix]) == _form(draft)
            and is_beside(draft.prefix, prefix)
            and not any(sizes.is_by_layer(p, draft.intermediate) for p in (prefix, draft.prefix))
            and target not in FINER_TARGETS.values()  # which suit only the model's own kernel
            and activation_for(model, draft, plan.options, target) == spec.activation
        ):
            yield replace(spec, routing=routing_of(model, draft))


def _form(layer: SourceLayer) -> tuple[object, ...]:
    tensors = {(group.kind, group.pattern.roles, group.dtype) for group in layer.tensor_groups}
    return layer.format, layer.experts, layer.hidden, layer.intermediate, tensors


def _within_limits(plan: Plan, specs: dict[str, LayerSpec]) -> bool:
    every = [*plan.manifest.layers.values(), *specs.values()]
    return (
        len(every) * plan.manifest.parallel.ranks <= limits.RANK_LAYERS
        and sum(spec.experts for spec in every) <= limits.ALL_EXPERTS
    )


def _is_doubtful(plan: Plan, prefix: str) -> bool:
    """Whether its values would be refused in a layer of the model's, or would have to change."""
    store, layer = cast(Store, View(plan.model.store)), plan.model.layers[prefix]
    scalars, experts = read_scalars(store, layer), list(range(layer.experts))[:_SAMPLED]
    steps = plan.manifest.target(prefix).transforms_for(plan.manifest.layers[prefix])
    unequal = any((scale != scale[:, :1]).any() for scale in scalars.global_scale.values())
    return bool(
        (unequal and any(step.lossy for step in steps))
        or (layer.has("input_scale") and not layer_input_scales(layer, scalars)[0])
        or outlier_input_scale(layer, scalars)
        or zeroed_global_scale(store, layer, scalars)
        or zeroed_block_scales(store, layer, scalars, experts)
        or implausible_size(store, layer, scalars, experts)
    )
