"""Choosing a target for each layer, or saying which ones would work."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from moeconv.checkpoint.describe import activation_of, routing_of
from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.model import Model
from moeconv.convert.shard_store import ShardStore
from moeconv.engines.serving import ENGINES
from moeconv.errors import Refusal
from moeconv.experts import LayerSpec, round_up
from moeconv.io.store import Store
from moeconv.parallel import ParallelConfig
from moeconv.runtime.spans import whole_number
from moeconv.targets import BACKENDS, DEFAULT_ARCHS, Target, find_target
from moeconv.targets.gpus import ARCHS, find_gpu


class _Unchosen(str):
    """A default that can be told from the same text given on purpose."""


DEFAULT_BACKEND: str = _Unchosen(BACKENDS[0])
DEFAULT_ENGINE: str = _Unchosen(next(iter(ENGINES)))


@dataclass(frozen=True)
class Request:
    """What the user asked for, apart from the TP and EP sizes."""

    backend: str = DEFAULT_BACKEND
    arch: str | None = None
    engine: str = DEFAULT_ENGINE
    align: int = 1
    align_hidden: int = 1
    activation: str | None = None
    gpu: str | None = None

    def continuing(self, source: Store) -> "Request":
        """If the source is shards, with their choices wherever this request makes none."""
        if not isinstance(source, ShardStore):
            return self
        old, request = source.output.manifest, self
        engine = old.engine if self.engine is DEFAULT_ENGINE else self.engine
        if self.arch is None and self.gpu is None:
            backend = old.backend if self.backend is DEFAULT_BACKEND else self.backend
            if all(find_target(backend, old.arch, engine, s.format) for s in old.layers.values()):
                request = dataclasses.replace(self, backend=backend, arch=old.arch)
        activation = self.activation or old.activation_override
        return dataclasses.replace(request, engine=engine, activation=activation)

    def with_arch(self) -> "Request":
        """Checked, and with the architecture that `gpu` implies."""
        for flag, value, choices in (
            ("--backend", self.backend, BACKENDS),
            ("--arch", self.arch or DEFAULT_ARCHS[0], ARCHS),
            ("--engine", self.engine, ENGINES),
        ):
            if value not in choices:
                raise Refusal(f"{flag} {value[:40]} is unknown. Choose from {', '.join(choices)}.")
        if self.gpu is None:
            return self
        gpu = find_gpu(self.gpu)
        if self.arch not in (None, gpu.arch, ARCHS[gpu.arch].runs_like):
            raise Refusal(f"--gpu {gpu.name} is {gpu.arch}, not {self.arch}. Leave out --arch.")
        return dataclasses.replace(self, arch=gpu.arch)


def resolve(model: Model, request: Request) -> Request:
    """With a backend and an architecture that take every layer.

    Given only a GPU, it is the first backend there that the engine runs, if there is one.
    """
    request = request.with_arch()
    open_choice = request.arch is not None and request.backend is DEFAULT_BACKEND
    backends = _by_preference(model, request) if open_choice else [request.backend]
    reasons = {
        (backend, arch): unsupported_reason(model, request, backend, arch)
        for backend in backends
        for arch in ([request.arch] if request.arch else DEFAULT_ARCHS)
    }
    for (backend, arch), reason in reasons.items():
        if reason is None:
            backend, engine = "".join(backend), "".join(request.engine)  # no longer `_Unchosen`
            return dataclasses.replace(request, backend=backend, arch=arch, engine=engine)
    reason = min(filter(None, reasons.values()), key=lambda r: r.startswith("There"))
    if open_choice and reason.startswith("There"):
        formats = sorted({layer.format.name for layer in model.layers.values()})
        reason = f"No backend has a kernel for {' with '.join(formats)} on {request.arch}."
    raise Refusal(f"{reason} {alternatives(model, request)}")


def _by_preference(model: Model, request: Request) -> list[str]:
    bindings = ENGINES[request.engine].bindings
    formats = {layer.format.name for layer in model.layers.values()}
    return sorted(BACKENDS, key=lambda b: any((b, format) not in bindings for format in formats))


def unsupported_reason(model: Model, request: Request, backend: str, arch: str) -> str | None:
    """Why a backend cannot take this checkpoint on an architecture; None if it can."""
    for prefix, layer in model.layers.items():
        name = layer.format.name
        target = find_target(backend, arch, request.engine, name)
        activation = activation_of(model, layer, request.activation)
        if target is None:
            if any(find_target(backend, arch, engine, name) for engine in ENGINES):
                return f"moeconv does not know how {request.engine} lays out {name} for {backend}."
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
    archs = dict.fromkeys([*DEFAULT_ARCHS, *filter(None, [request.arch])])
    pairs = [(backend, arch) for backend in BACKENDS for arch in archs]
    return [pair for pair in pairs if unsupported_reason(model, request, *pair) is None]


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
    model: Model, layer: SourceLayer, request: Request, parallel: ParallelConfig
) -> LayerSpec:
    """For a request that is resolved."""
    target = find_target(request.backend, request.arch or "", request.engine, layer.format.name)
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
