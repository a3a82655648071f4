"""Choosing a target for each layer, or saying which ones would work."""

from collections.abc import Callable
from dataclasses import dataclass

from moeconv.checkpoint.describe import activation_of, routing_of
from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.model import Model
from moeconv.errors import Refusal
from moeconv.experts import LayerSpec
from moeconv.parallel import ParallelConfig, round_up
from moeconv.runtime.spans import whole_number
from moeconv.targets import ARCHS, BACKENDS, ENGINES, Target, find_target


@dataclass(frozen=True)
class Request:
    """What the user asked for, apart from the degree."""

    backend: str = "trtllm"
    arch: str | None = None
    engine: str = "vllm"
    align: int = 1
    align_hidden: int = 1
    activation: str | None = None


def choose_arch(model: Model, request: Request) -> str:
    """The architecture asked for; or the first on which the backend takes every layer."""
    for flag, value, choices in (
        ("--backend", request.backend, BACKENDS),
        ("--arch", request.arch or ARCHS[0], ARCHS),
        ("--engine", request.engine, ENGINES),
    ):
        if value not in choices:
            raise Refusal(f"{flag} {value[:40]} is unknown. Choose from {', '.join(choices)}.")
    lacks = {
        arch: lack(model, request, request.backend, arch)
        for arch in ([request.arch] if request.arch else ARCHS)
    }
    for arch, found in lacks.items():
        if found is None:
            return arch
    reason = min((found or "" for found in lacks.values()), key=lambda r: r.startswith("There"))
    raise Refusal(f"{reason} {alternatives(model, request)}")


def lack(model: Model, request: Request, backend: str, arch: str) -> str | None:
    """Why a backend cannot take this checkpoint on an architecture; None if it can."""
    for prefix, layer in model.layers.items():
        name = layer.format.name
        target = find_target(backend, arch, request.engine, name)
        activation = activation_of(model, layer, request.activation)
        if target is None:
            return f"There is no {backend} kernel for {name} on {arch}."
        kernel = f"The {backend} kernel for {name}"
        if activation.name not in target.activations:
            return f"{kernel} has no {activation.name} activation, which {prefix} uses."
        if layer.has("bias") and not target.bias:
            return f"{kernel} takes no biases, and {prefix} has them."
        if target.needs_input_scales and not all(layer.find(g, "input_scale") for g in layer.gemms):
            return (
                f"{kernel} needs input scales, and {prefix} has no input_scale: it is weight-only "
                "(W4A16 or W8A16)."
            )
    return None


def workable(model: Model, request: Request) -> list[tuple[str, str]]:
    """Each backend and architecture that takes this checkpoint, in order of preference."""
    return [(b, a) for b in BACKENDS for a in ARCHS if lack(model, request, b, a) is None]


def alternatives(
    model: Model,
    request: Request,
    suits: Callable[[Target, str], bool] = lambda target, prefix: True,
    heading: str = "These take this checkpoint",
) -> str:
    """A sentence that names the workable targets of which each layer's `suits`."""
    flags = [
        f"--backend {backend} --arch {arch}"
        for backend, arch in workable(model, request)
        if all(
            suits(target, prefix)
            for prefix, layer in model.layers.items()
            if (target := find_target(backend, arch, request.engine, layer.format.name))
        )
    ]
    return f"{heading}: {'; '.join(flags) or 'none'}."


def layer_spec(
    model: Model, layer: SourceLayer, request: Request, arch: str, parallel: ParallelConfig
) -> LayerSpec:
    target = find_target(request.backend, arch, request.engine, layer.format.name)
    assert target
    own = target.alignment
    intermediate = _raised(own.intermediate(layer.gated), request.align, "--align")
    return LayerSpec(
        format=layer.format.name,
        experts=layer.experts,
        hidden=layer.hidden,
        padded_hidden=round_up(
            layer.hidden, _raised(own.hidden, request.align_hidden, "--align-hidden")
        ),
        intermediate=layer.intermediate,
        rank_intermediate=parallel.rank_intermediate(layer.intermediate, intermediate),
        biased=layer.has("bias"),
        activation=activation_of(model, layer, request.activation),
        routing=routing_of(model, layer),
        layout_version=target.layout_version,
    )


def _raised(own: int, asked: int, flag: str) -> int:
    asked = whole_number(asked, flag)
    if asked < 1 or (asked % own and own % asked):
        raise Refusal(f"{flag} is {asked}, but this kernel needs a multiple of {own}. Give one.")
    return max(own, asked)
