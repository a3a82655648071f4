"""What a source says of itself beyond its shapes: its maths, and its identity."""

import json

import xxhash

from moeconv.checkpoint.config import CONFIG
from moeconv.checkpoint.families.family import named_activation
from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.scalars import Scalars
from moeconv.checkpoint.store import read
from moeconv.errors import Refusal
from moeconv.experts import EVERY_ACTIVATION, Activation, Routing

_CHOICES = f"--activation with one of {', '.join(EVERY_ACTIVATION)}"
_SAMPLED_TENSORS = 64


def activation_of(model: Model, layer: SourceLayer, override: str | None) -> Activation:
    if override is None:
        activation = model.family.activation(model.config)
    else:
        activation = named_activation(override.strip().lower(), model.config)
    if activation is None:
        word = model.config.word("mlp_hidden_act", "hidden_activation", "hidden_act")
        stated = (
            f"--activation {override[:60]}"
            if override is not None
            else f"{CONFIG}'s activation, {str(word)[:60]},"
        )
        raise Refusal(f"{stated} is not one that moeconv knows. Give {_CHOICES}.")
    if activation.gated != layer.gated:
        raise Refusal(
            f"{layer.prefix} has {'a' if layer.gated else 'no'} gate projection, which contradicts "
            f"the activation {activation.name}. If no tensor is missing, give {_CHOICES}."
        )
    return activation


def routing_of(model: Model, layer: SourceLayer) -> Routing:
    return model.family.routing(model.config, layer.prefix.removesuffix(".experts"))


def fingerprint(model: Model, scalars: dict[str, Scalars]) -> str:
    """Tells models apart cheaply, however their tensors are spread over files.

    It covers the configs, every tensor's name, dtype and shape, the experts' scalars, and the
    first bytes of some other tensors. It is no checksum of the weights.
    """
    tensors = model.weights.tensors
    digest = xxhash.xxh3_128(json.dumps(model.config.files, sort_keys=True).encode())
    for name in sorted(tensors):
        shape = tensors[name].shape if tensors[name].nbytes > 4 else ()  # scalars are [] or [1]
        digest.update(f"{name} {tensors[name].dtype} {shape}\n".encode())
    for layer in scalars.values():
        for values in (*layer.global_scale.values(), *layer.input_scale.values()):
            digest.update(values.tobytes())
    common = sorted(model.common)
    for entry in common[:: len(common) // _SAMPLED_TENSORS + 1]:
        digest.update(read(model.store, entry.file, entry.offset, min(entry.nbytes, 4096)))
    return digest.hexdigest()
