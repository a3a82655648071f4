"""A choice of target's problems. What moeconv picks, and what it advises, are those with none."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from moeconv.checkpoint.describe import routing_of
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.guards.warnings import doubtful_activation
from moeconv.checkpoint.model import Model
from moeconv.convert.draft import activation_for, draft_plan, stock_contexts, target_for
from moeconv.convert.options import Options
from moeconv.engines.engine import BackendBinding
from moeconv.engines.serving import ENGINES
from moeconv.errors import Refusal
from moeconv.errors.problems import Problem
from moeconv.experts import Activation
from moeconv.launch.command import Launch
from moeconv.targets import BACKENDS, DEFAULT_ARCHS, Target, find_target
from moeconv.targets.gpus import ANY_ARCH
from moeconv.targets.portable import PORTABLE

# Mistakes in the options, to which another target is no answer.
MISTAKES = frozenset({"bad_option", "over_limit"})
# What a layer's values, which headers do not show, have against a target. It is given the prefix.
OfValues = Callable[[Target, str], Problem | None]


def problems(model: Model, options: Options, of_values: OfValues | None = None) -> list[Problem]:
    """Of the backend and architecture in these options. Each stage needs those before it to pass.

    Their codes tell them apart. With only `unservable`, the output can still be written.
    """
    launch = options.launch if options.backend != PORTABLE else None
    if launch and (found := list(_launch_problems(model, options, launch))):
        return found
    if problem := target_problem(model, options, of_values):
        return [problem]
    try:
        problem = draft_plan(model, options).problem
    except Refusal as error:  # such as an --align that suits only other backends
        problem = error.problem
    return [problem] if problem else []


def _launch_problems(model: Model, options: Options, launch: Launch) -> Iterator[Problem]:
    """What keeps a command from taking kernel-ready shards."""
    engine, engine_args = launch.engine, launch.engine_args
    needed: list[str] = []
    for context in stock_contexts(model, options, engine_args):
        binding = engine.bindings.get((options.backend or "", context.format))
        if not (binding and engine.kernels(context) == (binding.backend,)):
            yield Problem("engine_mismatch", f"It runs {engine.kernel_name(context)}.")
            return
        arch = context.arch or ""
        needed += *binding.environment.get(arch, ()), *binding.arguments.get(arch, ())
    given = {f"{name}={value}" for name, value in engine_args.environment.items()}
    if not all(target_for(options, layer) for layer in model.layers.values()):
        yield Problem("engine_mismatch", f"moeconv has no layout for it on {options.arch}.")
        return
    if engine_args.lora:
        yield Problem("unsupported_feature", "LoRA needs the engine's own layout step.")
    if set(needed) - given - set(engine_args.arguments):
        words = " ".join(dict.fromkeys(needed))
        yield Problem("bad_launch", f"they need {words}, which changes what the engine computes.")
    if other := launch.syntax.changes_layout(launch.settings, engine_args.environment):
        yield Problem("unsupported_feature", f"{other} changes the kernel's inputs.")


def target_problem(
    model: Model, options: Options, of_values: OfValues | None = None
) -> Problem | None:
    """The stage that depends on no size: what keeps the kernel from this checkpoint."""
    backend, arch = options.backend, options.arch
    for prefix, layer in model.layers.items():
        name, target = layer.format.name, target_for(options, layer)
        if target is None:
            cause = f"There is no {backend} kernel for {name} on {arch}."
            if kernel_exists(options, layer):
                engine = options.engine.name
                cause = f"moeconv does not know how {engine} lays out {name} for {backend}."
            return Problem("no_target", cause)
        guessed = target.kernel_ready and options.activation is None
        try:
            activation = activation_for(model, layer, options, target)
            doubt = _doubt(model, layer, options) if guessed else None
        except Refusal as error:
            if not guessed:
                raise
            return error.problem
        if lack := _lack(model, layer, target, activation):
            return Problem("no_target", f"The {backend} kernel for {name} {lack}.")
        if problem := doubt or (of_values(target, prefix) if of_values else None):
            return problem
    return None


def kernel_exists(options: Options, layer: SourceLayer) -> bool:
    """In any engine's layout."""
    backend, arch = options.backend or "", options.arch or ""
    return any(find_target(backend, arch, engine, layer.format.name) for engine in ENGINES)


def _doubt(model: Model, layer: SourceLayer, options: Options) -> Problem | None:
    """moeconv chooses a kernel only if it is sure of the activation, whatever is allowed."""
    doubt = doubtful_activation(model, layer)
    if options.chosen_by != "moeconv":
        return None if doubt and doubt.code in options.allow else doubt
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
    if needed := target.limits.problem(layer.experts, routing_of(model, layer).top_k):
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


def archs_of(backend: str) -> tuple[str, ...]:
    """Those that are tried if none is given."""
    return (ANY_ARCH,) if backend == PORTABLE else DEFAULT_ARCHS


def named_choices(options: Options) -> Iterator[Options]:
    """Each backend and architecture, as if it were named. The best come first."""
    for backend in BACKENDS:
        archs = archs_of(backend)
        if backend != PORTABLE and options.arch and options.arch not in (ANY_ARCH, *archs):
            archs += (options.arch,)
        for arch in archs:
            yield replace(options, backend=backend, arch=arch, chosen_by="user")


def bindings_for(model: Model, options: Options) -> dict[str, BackendBinding] | None:
    """By prefix; None unless the engine's loader has that backend for every layer."""
    known = options.engine.bindings
    keys = {p: (options.backend or "", layer.format.name) for p, layer in model.layers.items()}
    return {p: known[key] for p, key in keys.items()} if known.keys() >= {*keys.values()} else None


def engine_aligned(model: Model, options: Options) -> Options:
    """With at least the alignment that the engine itself would pad to."""
    bindings = bindings_for(model, options) or {}
    sizes = [binding.alignment(model.layers[p].gated) for p, binding in bindings.items()]
    return replace(options, align=max([options.align, *sizes]))


def target_flags(backend: str | None, arch: str | None) -> str:
    return f"--backend {backend}" + (f" --arch {arch}" if arch != ANY_ARCH else "")


def advice(model: Model, options: Options, of_values: OfValues | None = None) -> str:
    """How to ask for each target that has no problem, on the GPU and under the launch command."""
    engine, launch, found = options.engine, options.launch, []
    for choice in named_choices(options):
        flags = target_flags(choice.backend, choice.arch)
        if (options.gpu or launch) and choice.arch not in (ANY_ARCH, options.arch or choice.arch):
            continue
        if choice.backend == PORTABLE:
            choice = replace(choice, arch=options.arch or ANY_ARCH)
        elif launch:
            kernels = (b.backend for b in (bindings_for(model, choice) or {}).values())
            if not (kernel := next(kernels, None)) or kernel == launch.engine_args.backend:
                continue
            naming = replace(launch, engine_args=replace(launch.engine_args, backend=kernel))
            choice = engine_aligned(model, replace(choice, launch=naming))
            flags = f"{engine.backend_flag} {kernel} in the launch command"
        codes = {problem.code for problem in problems(model, choice, of_values)} - MISTAKES
        if not codes:
            found.append(flags)
        elif codes == {"unservable"} and not launch:
            found.append(f"{flags} ({engine.title} cannot load these)")
    return f"{'; '.join(found) or 'none'}."
