"""What `inspect` says of a checkpoint, from its configs and headers."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from moeconv.checkpoint.describe import activation_of, routing_of
from moeconv.checkpoint.experts.diagnosis import may_have_experts
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.guards.activation_settings import surely_changes
from moeconv.checkpoint.guards.warnings import (
    doubtful_activation,
    source_problems,
    source_warnings,
    unlike,
)
from moeconv.checkpoint.model import Model, read_model
from moeconv.errors import Refusal
from moeconv.experts import Activation, Routing
from moeconv.runtime.progress import warn
from moeconv.stores.store import Store


@dataclass(frozen=True)
class LayerSummary:
    format: str
    experts: int
    hidden: int
    intermediate: int
    biased: bool
    input_scales: bool
    activation: Activation | None  # None if the config names none that is known
    routing: Routing


@dataclass(frozen=True)
class CheckpointSummary:
    id: str | None
    commit: str | None
    model_type: str | None
    known_family: bool
    files: int
    tensors: int
    bytes: int
    expert_bytes: int  # of the layers that would be converted
    layers: dict[str, LayerSummary]
    passed_through: dict[str, str]
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        return {"kind": "checkpoint", **dataclasses.asdict(self)}


def summarize(store: Store) -> CheckpointSummary:
    model = read_model(store)
    warn(warnings := [*model.left_out, *_doubts(model)])
    return CheckpointSummary(
        store.id,
        store.commit,
        next(iter(model.config.model_types), None),
        model.family is not UNKNOWN,
        len(model.weights.headers),
        len(model.weights.tensors),
        sum(entry.nbytes for entry in model.weights.tensors.values()),
        sum(entry.nbytes for entry in model.entries()),
        {prefix: _layer_summary(model, layer) for prefix, layer in model.layers.items()},
        model.passed_through,
        warnings,
    )


def _doubts(model: Model) -> list[str]:
    """What `shard` would warn of, or refuse the source for."""
    plain = "unquantized" in model.passed_through.values()
    if not model.layers and (plain or not may_have_experts(model.config, model.common)):
        return []
    found: list[object] = []
    try:
        found += [*source_problems(model), *source_warnings(model)]
        found += [doubtful_activation(model, layer) for layer in unlike(model)]
    except Refusal as error:
        found.append(error)
    return list(dict.fromkeys(str(finding) for finding in found if finding))


def _layer_summary(model: Model, layer: SourceLayer) -> LayerSummary:
    settings = model.activations[layer.prefix]
    computable = not any(map(surely_changes, settings.unfollowed(settings.activation)))
    try:
        activation = activation_of(model, layer, None) if computable else None
    except Refusal:
        activation = None
    sizes = layer.experts, layer.hidden, layer.intermediate
    has = layer.has("bias"), layer.has("input_scale")
    return LayerSummary(layer.format.name, *sizes, *has, activation, routing_of(model, layer))
