"""Choosing the target for a launch command: the kernel's own layout if moeconv has it."""

import dataclasses
import math
from dataclasses import dataclass

from moeconv.checkpoint.model import Model
from moeconv.convert.draft import as_served
from moeconv.convert.planning import draft_manifest
from moeconv.convert.target_choice import DEFAULT_BACKEND, Request, unsupported_reason
from moeconv.engines.layer_context import AUTO, LayerContext
from moeconv.engines.servability import layer_contexts
from moeconv.errors import Refusal
from moeconv.formats import FORMATS
from moeconv.formats.format import WHOLE_ROW
from moeconv.launch.command import Launch
from moeconv.parallel import ParallelConfig
from moeconv.targets import BACKENDS, find_target
from moeconv.targets.gpus import ANY_ARCH
from moeconv.targets.portable import PORTABLE

_NO_LAYOUT = "moeconv has no layout for that kernel"


@dataclass(frozen=True)
class Choice:
    request: Request
    parallel: ParallelConfig  # of the shards, which may have fewer ranks than the command
    kernel: str  # the engine's name for the one that it will run
    why: str
    deployed: list[LayerContext]


def choose(model: Model, request: Request, launch: Launch) -> Choice:
    model.require_experts()
    engine, engine_args = launch.engine, launch.engine_args
    request = dataclasses.replace(request.with_arch(), engine=engine.name, engine_args=engine_args)
    asked = None if request.backend is DEFAULT_BACKEND else request.backend
    portable = dataclasses.replace(request, backend=PORTABLE)
    parallel = _stored_sizes(model, launch)
    draft = draft_manifest(model, portable, parallel)
    deployed = list(layer_contexts(draft, model, engine_args, request.arch))
    kernel = " and ".join(dict.fromkeys(map(engine.kernel, deployed)))  # for people
    verb = "is asked for" if engine_args.backend != AUTO else "picks"
    runs = f"{engine.title} {verb} {kernel}" + (f" on {request.arch}" if request.arch else "")
    unfit = None  # why a layout that moeconv has would not do
    for backend in _layouts_for(launch, deployed) if asked != PORTABLE else ():
        ready = _kernel_ready(request, backend, launch, deployed)
        obstacle = _obstacle(model, ready, parallel, launch, deployed)
        if not obstacle and asked in (None, backend):
            why = f"{runs}, whose layout moeconv has."
            return Choice(ready, parallel, kernel, why, deployed)
        if obstacle:
            unfit = f"{backend} shards would not do ({obstacle.removesuffix('.')})"
    if asked not in (None, PORTABLE):
        cause = f"{runs}, and {unfit}" if unfit else runs
        raise Refusal(
            f"--backend {asked} does not suit --launch: {cause}.",
            "Leave out --backend.",
            code="bad_option",
        )
    if request.align == 1 and engine.stock_outcome(deployed).outcome == "right":
        portable = dataclasses.replace(portable, align=_as_stock(deployed))
    reason = "you asked for portable shards" if asked == PORTABLE else unfit or _NO_LAYOUT
    return Choice(portable, parallel, kernel, f"{runs}, and {reason}.", deployed)


def _stored_sizes(model: Model, launch: Launch) -> ParallelConfig:
    """With redundant experts, ranks may outnumber the experts. Each expert is stored once."""
    engine, engine_args = launch.engine, launch.engine_args
    parallel, experts = engine_args.parallel, min(layer.experts for layer in model.layers.values())
    if parallel.ep <= experts:
        return parallel
    if not engine.more_ranks_than_experts:
        raise Refusal(
            f"{engine.title} takes no more ranks than the {experts} experts.",
            "Use fewer.",
            code="bad_launch",
        )
    if (
        engine_args.redundant_experts is not None
        and parallel.ep > experts + engine_args.redundant_experts
    ):
        raise Refusal(
            f"--launch spreads {experts + engine_args.redundant_experts} experts over "
            f"{parallel.ep} ranks.",
            f"Use fewer ranks, or EPLB with {parallel.ep - experts} redundant experts.",
            code="bad_launch",
        )
    return ParallelConfig(parallel.moe_tp * experts, 1, experts)


def _layouts_for(launch: Launch, deployed: list[LayerContext]) -> list[str]:
    kernels = set(map(launch.engine.kernel, deployed))

    def suits(backend: str, d: LayerContext) -> bool:
        binding = launch.engine.bindings.get((backend, d.format))
        target = find_target(backend, d.arch or ANY_ARCH, launch.engine.name, d.format)
        return bool(binding and target and {binding.backend} == kernels)

    return [backend for backend in BACKENDS if all(suits(backend, d) for d in deployed)]


def _kernel_ready(
    request: Request, backend: str, launch: Launch, deployed: list[LayerContext]
) -> Request:
    """With the alignment that the engine itself would pad to."""
    bindings = ((launch.engine.bindings[backend, d.format], d.spec.activation) for d in deployed)
    sizes = (b.gated_alignment if a.gated else b.ungated_alignment for b, a in bindings)
    return dataclasses.replace(request, backend=backend, align=max(request.align, *sizes))


def _obstacle(
    model: Model,
    request: Request,
    parallel: ParallelConfig,
    launch: Launch,
    deployed: list[LayerContext],
) -> str | None:
    engine_args = launch.engine_args
    if engine_args.lora:
        return "LoRA needs the engine's own layout step"
    for d in deployed:
        binding, arch = launch.engine.bindings[request.backend, d.format], d.arch or ""
        settings = {f"{name}={value}" for name, value in engine_args.environment.items()}
        needed = (*binding.environment.get(arch, ()), *binding.arguments.get(arch, ()))
        if set(needed) - settings - set(engine_args.arguments):
            return f"they need {' '.join(needed)}, which changes what the engine computes"
    if other := launch.engine.syntax.changes_layout(launch.settings, engine_args.environment):
        return f"{other} changes the kernel's inputs"
    if reason := unsupported_reason(model, request, request.backend, request.arch or ""):
        return reason
    return as_served(model, draft_manifest(model, request, parallel), request).unservable


def _as_stock(deployed: list[LayerContext]) -> int:
    """An alignment that leaves a rank the size that the engine gives it from the source.

    It is 1, which stands for the safe one, if that size is not whole scale blocks.
    """
    sizes = [d.spec.intermediate // d.engine_args.parallel.moe_tp for d in deployed]
    parts = [part for d in deployed for part in FORMATS[d.format].parts.values()]
    block = max(part.block[1] for part in parts if part.block[1] != WHOLE_ROW)
    alignment = math.gcd(*sizes, 256)
    return 1 if alignment % block else alignment
