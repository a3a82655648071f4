"""Choosing a target for each layer, or saying which ones would work."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from moeconv.checkpoint.describe import activation_if_known, activation_of, routing_of
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.guards.warnings import doubtful_activation
from moeconv.checkpoint.model import Model
from moeconv.convert.shard_store import ShardStore
from moeconv.engines.layer_context import EngineArgs
from moeconv.engines.serving import ENGINES
from moeconv.errors import Refusal, let_through
from moeconv.errors.problems import Problem
from moeconv.experts import Activation, LayerSpec, round_up
from moeconv.parallel import ParallelConfig
from moeconv.runtime.spans import whole_number
from moeconv.stores.store import Store
from moeconv.targets import BACKENDS, DEFAULT_ARCHS, Target, find_target
from moeconv.targets.gpus import ANY_ARCH, ARCHS, find_gpu
from moeconv.targets.portable import PORTABLE


class _Unchosen(str):
    """A default that can be told from the same text given on purpose."""


DEFAULT_SOURCE: str = _Unchosen(".")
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
    allow: frozenset[str] = frozenset()
    engine_args: EngineArgs | None = None  # of the launch command, if there is one
    chosen_by: Literal["user", "moeconv", "source"] = "user"  # the backend, once one is set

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
                # Unservable shards had theirs named.
                if self.backend is DEFAULT_BACKEND and not old.unservable:
                    request = dataclasses.replace(request, chosen_by="source")
        activation = self.activation or old.activation_override
        return dataclasses.replace(request, engine=engine, activation=activation)

    def with_arch(self) -> "Request":
        """Checked, and with the architecture that `gpu` implies."""
        for flag, value, choices in (
            ("--backend", self.backend, BACKENDS),
            ("--arch", self.arch or ANY_ARCH, (*ARCHS, ANY_ARCH)),
            ("--engine", self.engine, ENGINES),
        ):
            if value not in choices:
                raise Refusal(
                    f"{flag} {value[:40]} is unknown.",
                    f"Choose from {', '.join(choices)}.",
                    code="bad_option",
                )
        chosen_by = "moeconv" if self.backend is DEFAULT_BACKEND else self.chosen_by
        if self.gpu is None:
            return dataclasses.replace(self, chosen_by=chosen_by)
        gpu = find_gpu(self.gpu)
        if self.arch not in (None, ANY_ARCH, gpu.arch, ARCHS[gpu.arch].runs_like):
            raise Refusal(
                f"--gpu {gpu.name} is {gpu.arch}, not {self.arch}.",
                "Leave out --arch.",
                code="bad_option",
            )
        return dataclasses.replace(self, arch=gpu.arch, chosen_by=chosen_by)


def resolve(model: Model, request: Request) -> Request:
    """With a backend and an architecture that take every layer."""
    return next(candidates(model, request))


def candidates(model: Model, request: Request) -> Iterator[Request]:
    """Each backend that takes every layer, best first, with its architecture. Refuses if none does.

    With no backend given, they are those on that GPU, the ones that the engine runs first. With no
    GPU either, they are the default backend and portable.
    """
    request = request.with_arch()
    backends = [request.backend]
    if request.backend is DEFAULT_BACKEND:
        backends = _by_preference(model, request) if request.arch else [*backends, PORTABLE]
    obstacles, found = {}, False
    for backend in backends:
        for arch in [request.arch] if request.arch else _archs_of(backend):
            if problem := _obstacle(model, request, backend, arch):
                obstacles[backend, arch] = problem
                continue
            found = True
            name, engine = "".join(backend), "".join(request.engine)  # not `_Unchosen`
            yield dataclasses.replace(request, backend=name, arch=arch, engine=engine)
            break
    if not found:  # a kernel that exists has the more telling obstacle
        formats = {layer.format.name for layer in model.layers.values()}
        telling = (p for (b, a), p in obstacles.items() if all(_exists(b, a, f) for f in formats))
        problem = next(telling, next(iter(obstacles.values())))
        remedy = problem.remedy or alternatives(model, request)
        let_through([dataclasses.replace(problem, remedy=remedy)], allow=())


def _exists(backend: str, arch: str, format: str) -> bool:
    return any(find_target(backend, arch, engine, format) for engine in ENGINES)


def stored_arch(request: Request) -> str:
    """For a request that is resolved: the architecture that its shards are for."""
    return ANY_ARCH if request.backend == PORTABLE else request.arch or ""


def _archs_of(backend: str) -> tuple[str, ...]:
    return (ANY_ARCH,) if backend == PORTABLE else DEFAULT_ARCHS


def _by_preference(model: Model, request: Request) -> list[str]:
    bindings = ENGINES[request.engine].bindings
    formats = {layer.format.name for layer in model.layers.values()}
    return sorted(BACKENDS, key=lambda b: any((b, format) not in bindings for format in formats))


def unsupported_reason(model: Model, request: Request, backend: str, arch: str) -> str | None:
    """Why a backend cannot take this checkpoint on an architecture; None if it can."""
    problem = _obstacle(model, request, backend, arch)
    return str(problem) if problem else None


def _obstacle(model: Model, request: Request, backend: str, arch: str) -> Problem | None:
    for layer in model.layers.values():
        name = layer.format.name
        target = find_target(backend, arch, request.engine, name)
        if target is None:
            cause = f"There is no {backend} kernel for {name} on {arch}."
            if _exists(backend, arch, name):
                cause = f"moeconv does not know how {request.engine} lays out {name} for {backend}."
            return Problem("no_target", cause)
        guessed = target.kernel_ready and request.activation is None
        try:
            activation = _activation(model, layer, request, target)
            doubt = _doubt(model, layer, request) if guessed else None
        except Refusal as error:
            if not guessed:
                raise
            return error.problem
        if lack := _lack(model, layer, target, activation):
            return Problem("no_target", f"The {backend} kernel for {name} {lack}.")
        if doubt:
            return doubt
    return None


def _doubt(model: Model, layer: SourceLayer, request: Request) -> Problem | None:
    """moeconv chooses a kernel only if it is sure of the activation, whatever is allowed."""
    doubt = doubtful_activation(model, layer)
    if request.chosen_by != "moeconv":
        return None if doubt and doubt.code in request.allow else doubt
    if model.family is UNKNOWN and not doubt:
        cause = "The model_type is unknown, so its code may have another activation."
        return Problem("unknown_activation", cause, "Give --activation if you know it.")
    return doubt


def _lack(model: Model, layer: SourceLayer, target: Target, activation: Activation) -> str | None:
    """What keeps a target's kernel from this layer."""
    prefix, scales = layer.prefix, target.parts.get("scales")
    if activation.name not in target.activations:
        keys = [key for key in model.family.own_keys[:1] if model.config.key(key)]
        cause = f", as {model.config.name} sets {keys[0]}" if keys else ""
        return f"has no {activation.name} activation, which {prefix} uses{cause}"
    if needed := target.limits.unmet(layer.experts, routing_of(model, layer).top_k):
        return f"cannot run {prefix}: it needs {needed}"
    if layer.has("bias") and not target.bias:
        return f"takes no biases, and {prefix} has them"
    if scales and scales.dtype == "BF16" != layer.scale_dtype:
        return f"takes BF16 scales, and those of {prefix} are {layer.scale_dtype}"
    if target.needs_input_scales and not all(layer.find(g, "input_scale") for g in layer.gemms):
        return (
            f"needs input scales, and {prefix} has no input_scale: it is weight-only "
            "(W4A16 or W8A16)"
        )
    return None


def _activation(model: Model, layer: SourceLayer, request: Request, target: Target) -> Activation:
    if not target.kernel_ready:
        return activation_if_known(model, layer, request.activation)
    return activation_of(model, layer, request.activation)


def workable(model: Model, request: Request) -> list[tuple[str, str]]:
    """Each backend and architecture that takes this checkpoint if named, the best first."""
    others = [request.arch] if request.arch not in (None, ANY_ARCH, *DEFAULT_ARCHS) else []
    named = dataclasses.replace(request, chosen_by="user")
    pairs = [
        (backend, arch)
        for backend in BACKENDS
        for arch in (*_archs_of(backend), *(others if backend != PORTABLE else ()))
        if arch
    ]
    return [pair for pair in pairs if _obstacle(model, named, *pair) is None]


def target_flags(backend: str, arch: str) -> str:
    return f"--backend {backend}" + (f" --arch {arch}" if arch != ANY_ARCH else "")


def alternatives(
    model: Model,
    request: Request,
    suits: Callable[[Target, str], bool] = lambda target, prefix: True,
    heading: str = "These take this checkpoint",
) -> str:
    """A sentence that names the workable targets of which each layer's `suits`."""
    flags = [
        advice
        for backend, arch in workable(model, request)
        if (advice := _asking_for(model, request, backend, arch))
        and all(
            suits(target, prefix)
            for prefix, layer in model.layers.items()
            if (target := find_target(backend, arch, request.engine, layer.format.name))
        )
    ]
    return f"{heading}: {'; '.join(flags) or 'none'}."


def _asking_for(model: Model, request: Request, backend: str, arch: str) -> str | None:
    """How to ask for a target; None if the GPU or the launch command rules it out."""
    engine, engine_args = ENGINES[request.engine], request.engine_args
    if (request.gpu or engine_args) and arch not in (ANY_ARCH, request.arch or arch):
        return None
    bindings = [engine.bindings.get((backend, x.format.name)) for x in model.layers.values()]
    if not engine_args or backend == PORTABLE:
        caveat = "" if all(bindings) else f" ({engine.title} cannot load these)"
        return target_flags(backend, arch) + caveat
    kernel, *others = {binding.backend if binding else None for binding in bindings}
    if others or kernel in (None, engine_args.backend) or engine_args.lora:
        return None
    return f"{engine.backend_flag} {kernel} in the launch command"


def layer_spec(
    model: Model, layer: SourceLayer, request: Request, parallel: ParallelConfig
) -> LayerSpec:
    """For a request that is resolved."""
    target = find_target(request.backend, request.arch or "", request.engine, layer.format.name)
    assert target
    own = target.alignment
    align = target.safe_alignment if request.align == 1 else request.align
    intermediate = _raised(own.intermediate(layer.gated), align, "--align")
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
        activation=_activation(model, layer, request, target),
        routing=routing_of(model, layer),
        layout_version=target.layout_version,
        scale_dtype=layer.scale_dtype if target.keeps_scale_dtype else None,
    )


def _raised(own: int, asked: int, flag: str) -> int:
    asked = whole_number(asked, flag)
    if asked < 1 or (asked % own and own % asked):
        raise Refusal(
            f"{flag} is {asked}, but this kernel needs a multiple of {own}.",
            f"Give one, or leave out {flag}.",
            code="bad_option",
        )
    return max(own, asked)
