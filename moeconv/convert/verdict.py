"""What the unmodified engine does with the source, given all that moeconv has found in it."""

from collections.abc import Iterator, Mapping

import numpy as np

from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.checkpoint.model import Model
from moeconv.engines.configs import quant_config
from moeconv.engines.engine import Engine
from moeconv.engines.layer_context import LayerContext, ScaleFault, Verdict
from moeconv.errors import abbreviate
from moeconv.shards.manifest import Manifest

_TINY = np.finfo(np.float32).tiny


def stock_verdict(
    engine: Engine,
    deployed: list[LayerContext],
    model: Model,
    draft: Manifest,
    scalars: Mapping[str, Scalars] | None,
) -> Verdict:
    """The worst finding. `scalars`: if they have been read."""
    split = engine.stock_outcome(deployed, scale_faults(model, scalars or {}))
    worst = max([split, *_findings(model, draft, scalars or {})], key=lambda each: each.severity)
    if worst.outcome != "right":
        return worst
    if scalars is not None:
        return Verdict("right", f"{split.reason}, and no fault was found in the configs or scales")
    unread = "the values"
    if engine.stock_outcome(deployed, frozenset({"untied"})) != split:
        unread += ", such as whether gate and up share their global scales"
    found = f"no fault was found in the configs or headers. Only `shard` reads {unread}"
    return Verdict("right", f"{split.reason}, and {found}")


def scale_faults(model: Model, scalars: Mapping[str, Scalars]) -> frozenset[ScaleFault]:
    return frozenset(
        fault
        for prefix, layer in model.layers.items()
        for fault in _layer_faults(layer, scalars.get(prefix))
    )


def _layer_faults(layer: SourceLayer, scalars: Scalars | None) -> Iterator[ScaleFault]:
    if scalars and any((scale != scale[:, :1]).any() for scale in scalars.global_scale.values()):
        yield "untied"
    if not layer.has("input_scale"):
        return
    for gemm in layer.gemms:
        given = np.zeros((layer.experts, len(gemm.roles)), bool)
        for group in layer.find(gemm, "input_scale"):
            experts = slice(None) if group.pattern.stacked else [*group.entries]
            given[experts, group.roles_in(gemm)] = True
        if not given.all():
            yield "input_missing"
        if scalars and (values := scalars.input_scale[gemm][given]).size:
            if not _TINY <= values.max() <= 1 / _TINY:
                yield "input_largest"
            elif values.min() < _TINY:
                yield "input_zero"


def _findings(model: Model, draft: Manifest, scalars: Mapping[str, Scalars]) -> Iterator[Verdict]:
    for repair in draft.repairs:
        yield Verdict.of(repair.stock, repair.cause.removesuffix("."))
    if quant_config.is_foreign(model.config):
        name = quant_config.declared_algorithm(model.config)
        yield Verdict("refuses", f"it cannot read experts in ModelOpt's {name}")
    if draft.allowed:
        yield Verdict("unknown", f"--allow let through {abbreviate(draft.allowed)}")
    if any(mask.any() for layer in scalars.values() for mask in layer.all_zero.values()):
        yield Verdict(
            "unknown",
            "some matrices have a global scale of 0. It keeps their bytes, and where those are "
            "NaN, so is the answer to any token that reaches them",
        )
