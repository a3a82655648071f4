"""What a source says of itself beyond its shapes: its maths, and its identity."""

import dataclasses
import functools
import json
from operator import attrgetter

import xxhash

from moeconv.checkpoint.activation_config import ActivationConfig
from moeconv.checkpoint.experts.find import block_of
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.names import layer_number
from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.checkpoint.families import UNKNOWN, Family
from moeconv.checkpoint.families.family import ACTIVATION_KEYS, named_activation, unread_settings
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.guards.activation_settings import (
    cannot_compute,
    names_a_function,
    surely_changes,
)
from moeconv.checkpoint.guards.crosscheck import disagreement
from moeconv.checkpoint.guards.settings import Setting
from moeconv.checkpoint.model import Model
from moeconv.errors import Refusal
from moeconv.experts import ROUTING_CONSTANTS, USUAL_ACTIVATIONS, Activation, Routing
from moeconv.stores.store import read

_CHOICES = ", ".join(USUAL_ACTIVATIONS)
# Where the bias of one router lies depends on the tool that saved the model.
_BIASES = (
    "gate.e_score_correction_bias",
    "e_score_correction_bias",
    "gate.bias",
    "gate.expert_bias",
    "router_bias",
)
_SAMPLED_COMMON, _SAMPLED_CODES = 64, 16  # on the Hub, each is a request


def activation_of(model: Model, layer: SourceLayer, override: str | None) -> Activation:
    settings = model.activations[layer.prefix]
    config, stated = settings.config, settings.activation
    named = None if override is None else named_activation(override.strip().lower(), config)
    # Naming the activation that the model has anyway must not reset its constants.
    agree = stated and named and stated.name == named.name
    activation = stated if override is None or agree else named
    if override is not None and activation is None:
        raise Refusal(
            f"--activation {override[:60]} is unknown.",
            f"Choose from {_CHOICES}.",
            code="bad_option",
        )
    if activation is None:
        raise _no_activation(settings)
    if activation.gated != layer.gated:
        remedy = (
            "Either a tensor is missing, or moeconv cannot compute this model's activation."
            if override is None
            else "Check --activation: only relu2 has no gate."
        )
        raise Refusal(
            f"{layer.prefix} has {'a' if layer.gated else 'no'} gate projection, which "
            f"contradicts the activation {activation.name}.",
            remedy,
            code="unknown_activation",
        )
    return activation


def activation_if_known(model: Model, layer: SourceLayer, override: str | None) -> Activation:
    """For shards whose bytes do not depend on it. It is known only if nothing leaves a doubt."""
    settings = model.activations[layer.prefix]
    own = None if model.family is UNKNOWN else settings.activation
    if override is None and (own is None or settings.unfollowed(own)):
        return Activation.unknown(layer.gated)
    return activation_of(model, layer, override)


def unread(config: Config) -> list[Setting]:
    """The settings that keep a config's activation from being read."""
    keys = unread_settings(config)
    if (word := config.word(*ACTIVATION_KEYS)) and not named_activation(word, config):
        keys.append(config.key(*ACTIVATION_KEYS) or "")
    return [Setting(key, config.value(key)) for key in keys]


def _no_activation(settings: ActivationConfig) -> Refusal:
    """`--activation` is advised only where one of its choices can be the model's function."""
    config = settings.config
    beyond = [s for s in settings.unfollowed(None) if surely_changes(s) or names_a_function(s)]
    if causes := beyond or unread(config):
        return cannot_compute(config, causes)
    cause = f"{config.name} names no activation in hidden_act, and its model_type is unknown"
    if config.number("swiglu_limit"):  # --activation has only gpt-oss's way to clamp
        return Refusal(
            f"{cause}.",
            'Add hidden_act: "silu" if it applies swiglu_limit as DeepSeek-V4 does, or '
            '"swigluoai" if as gpt-oss does.',
            code="unknown_activation",
        )
    return Refusal(
        f"{cause}.",
        f"If its code computes one of {_CHOICES}, give that as --activation.",
        code="unknown_activation",
    )


def stated_routing(family: Family, config: Config, prefix: str) -> Routing:
    return family.routing(family.view(config, layer_number(prefix)), block_of(prefix))


def routing_of(model: Model, layer: SourceLayer) -> Routing:
    routing = stated_routing(model.family, model.config, layer.prefix)
    if not can_route(routing, layer.experts):
        bare = dataclasses.replace(model.family, defaults={})
        routing = stated_routing(bare, model.config, layer.prefix)
        if can_route(routing, layer.experts):  # only the defaults for omitted keys do not fit
            return Routing("unknown", routing.top_k)
        claim = f"the router takes the top {routing.top_k}"
        if routing.groups:
            claim += f" from {routing.top_groups} of {routing.groups} equal groups"
        fact = f"has {layer.experts} experts"
        raise disagreement(model.config, model.config.name, claim, layer, fact)
    names = (routing.bias, *(f"{block_of(layer.prefix)}.{name}" for name in _BIASES))
    found = next((name for name in names if name in model.weights.tensors), routing.bias)
    return dataclasses.replace(routing, bias=found) if routing.bias else routing


def can_route(routing: Routing, experts: int) -> bool:
    if routing.top_k is not None and not 0 < routing.top_k <= experts:
        return False
    if None in (getattr(routing, name) for name in ROUTING_CONSTANTS):
        return routing.method == "unknown"
    assert routing.groups is not None and routing.top_groups is not None
    return 0 < routing.top_groups <= routing.groups and experts % routing.groups == 0


def fingerprint(model: Model, scalars: dict[str, Scalars]) -> str:
    """Tells models apart cheaply, however their tensors are spread over files.

    It covers the configs, every tensor's name, dtype and shape, the experts' scalars, and the
    first bytes of some codes and other tensors. It is no checksum of the weights.
    """
    model = model.without_drafts()  # so it is the same whether or not they are sliced
    tensors = sorted(model.weights.tensors.values(), key=attrgetter("name"))
    digest = xxhash.xxh3_128(json.dumps(model.config.files, sort_keys=True).encode())
    spell = functools.cache(str)  # thousands of tensors have each shape
    for name, dtype, shape, _, _, size in tensors:
        digest.update(f"{name} {dtype} {spell(shape if size > 4 else ())}\n".encode())  # [] is [1]
    for layer in (scalars[prefix] for prefix in model.layers):
        for values in (*layer.global_scale.values(), *layer.input_scale.values()):
            digest.update(values.tobytes())
    for entries, count in (
        (model.common, _SAMPLED_COMMON),
        (model.entries("codes"), _SAMPLED_CODES),
    ):
        for entry in sorted(entries)[:: len(entries) // count + 1]:
            digest.update(read(model.store, entry.file, entry.offset, min(entry.nbytes, 4096)))
    return digest.hexdigest()
