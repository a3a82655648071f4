"""Shards that an engine loads with the source's own config, into a stock load's parameters."""

import math
import re
from dataclasses import replace

from moeconv.checkpoint.files.sizes import Sizes
from moeconv.checkpoint.model import Model
from moeconv.convert.draft import Plan, draft_manifest, plan_of
from moeconv.convert.options import Options
from moeconv.engines.layer_context import EngineArgs
from moeconv.engines.servability import layer_context
from moeconv.engines.split import Split
from moeconv.experts import LayerSpec
from moeconv.shards.manifest import Manifest
from moeconv.targets import Target
from moeconv.targets.gpus import ANY_ARCH
from moeconv.targets.portable import FINER_TARGETS, PORTABLE

_SHARED_SCALES = re.compile(r"\.shared?_experts?\..*scale")

Splits = dict[str, Split]  # by prefix


def stock_splits(model: Model, options: Options, engine_args: EngineArgs) -> Splits | None:
    """None unless the engine is right with the source, and moeconv knows how it slices that."""
    engine = options.engine
    draft = draft_manifest(model, replace(options, backend=PORTABLE, arch=ANY_ARCH))
    contexts = {p: layer_context(draft, model, p, engine_args, options.arch) for p in draft.layers}
    if engine.stock_outcome(contexts.values()).outcome != "right":
        return None
    splits = {}
    for prefix, context in contexts.items():
        if not (split := engine.split(context, engine.kernels(context))):
            return None
        if context.splits_block and _cuts_shared_expert(model, draft, prefix):
            return None
        splits[prefix] = split
    return splits


def _cuts_shared_expert(model: Model, draft: Manifest, prefix: str) -> bool:
    """An engine mends the split of its routed experts only. A padded config mends both."""
    size = draft.layers[prefix].intermediate * model.config.shared_experts
    return (
        size % (draft.moe_tp * draft.target(prefix).alignment.gated) > 0
        and Sizes(model.config).shared_follows(prefix)
        and any(_SHARED_SCALES.search(entry.name) for entry in model.common)
    )


def split_plan(model: Model, options: Options, splits: Splits) -> Plan | None:
    """For the options' backend; None if its bytes would not be the engine's, or would not load."""
    draft, layers = draft_manifest(model, options), {}
    for prefix, spec in draft.layers.items():
        target, split = draft.target(prefix), splits[prefix]
        fit = _laid_out if target.kernel_ready else _portable
        if not (fitted := fit(target, spec, split, draft.moe_tp)):
            return None
        pads = draft.moe_tp * fitted.rank_intermediate != spec.intermediate
        padded = pads or spec.padded_hidden != spec.hidden
        layers[prefix] = replace(
            fitted, engine_pads=pads, scale_padding=split.scale_padding if padded else None
        )
    if not options.shards and any(spec.engine_pads for spec in layers.values()):
        return None  # a padded checkpoint states its size
    plan = plan_of(model, options, replace(draft, layers=layers))
    return None if plan.problem else plan


def _laid_out(target: Target, spec: LayerSpec, split: Split, ranks: int) -> LayerSpec | None:
    """A shard's padding follows the last rank's columns, and an engine's may follow each rank's."""
    same_columns = ranks == 1 or split.columns == spec.rank_intermediate
    return spec if same_columns and split.allocated == spec.rank_intermediate else None


def _portable(target: Target, spec: LayerSpec, split: Split, ranks: int) -> LayerSpec | None:
    """Only the source's columns. The loader adds whatever padding the engine has beyond those."""
    block = target.alignment.intermediate(spec.activation.gated)
    spec = replace(spec, rank_intermediate=split.columns)
    if spec.intermediate % block:
        return None
    if not split.refines:
        return None if split.columns % block else spec
    finer = FINER_TARGETS.get(math.gcd(block, split.columns))
    if not finer or spec.hidden % block:
        return None
    return replace(spec, layout_version=finer.layout_version)
