"""Choosing the target: the first that has no problem, or under a launch command its kernel's."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from moeconv.checkpoint.model import Model
from moeconv.convert.advice import (
    MISTAKES,
    advice,
    archs_of,
    bindings_for,
    engine_aligned,
    kernel_exists,
    problems,
    target_problem,
)
from moeconv.convert.draft import (
    Plan,
    common_alignment,
    draft_manifest,
    draft_plan,
    padding_of,
    stock_contexts,
)
from moeconv.convert.options import Options
from moeconv.convert.stock_split import split_plan, stock_splits
from moeconv.engines.layer_context import AUTO, EngineArgs
from moeconv.engines.shared_expert import alignment_for_whole_blocks
from moeconv.errors import Refusal, let_through
from moeconv.shards.manifest import Manifest
from moeconv.targets import BACKENDS
from moeconv.targets.gpus import ARCHS
from moeconv.targets.portable import PORTABLE


def choose(model: Model, options: Options, as_stock: bool = True) -> Plan:
    """`as_stock`: where the engine is right with the source, a rank is to hold what it would."""
    plan = _choose(model, options, as_stock)
    if not plan.problem or options.align > 1:
        return plan
    engine, asked = options.engine, options.engine_args
    if align := alignment_for_whole_blocks(engine, plan.manifest, model, plan.config, asked):
        align = math.lcm(align, common_alignment(plan.manifest))
        with suppress(Refusal):  # as when the padding would pass a limit
            wider = _choose(model, replace(options, align=align), as_stock)
            return plan if wider.problem else wider
    return plan


def _choose(model: Model, options: Options, as_stock: bool) -> Plan:
    as_stock &= options.align == options.align_hidden == 1
    if options.engine_args:
        return _for_launch(model, options, options.engine_args, as_stock)
    plan = _first_servable(model, options)
    free = options.shards and options.chosen_by == "moeconv" and options.arch in ARCHS
    if as_stock and free and _is_padded(plan.manifest):
        return _for_plain_command(model, options) or plan
    return plan


def _is_padded(manifest: Manifest) -> bool:
    specs = manifest.layers.values()
    return padding_of(manifest) > 0 or any(spec.padded_hidden > spec.hidden for spec in specs)


def _for_plain_command(model: Model, options: Options) -> Plan | None:
    """As the engine loads the source when it is given nothing but the sizes."""
    engine_args = EngineArgs(options.parallel)
    if not (splits := stock_splits(model, options, engine_args)):
        return None
    picked = {options.engine.kernels(d) for d in stock_contexts(model, options, engine_args)}
    for choice in candidates(model, options):
        kernels = {(binding.backend,) for binding in (bindings_for(model, choice) or {}).values()}
        suits = choice.backend == PORTABLE or kernels == picked
        if suits and (plan := split_plan(model, engine_aligned(model, choice), splits)):
            return plan
    return None


def _first_servable(model: Model, options: Options) -> Plan:
    """If the engine serves none: the first, with the last one's problem, which none would mend."""
    first, *others = candidates(model, options)
    plan = draft_plan(model, first)
    if not plan.problem or options.chosen_by == "user":
        return plan
    for choice in _fallbacks(model, [first, *others]):
        if not (found := problems(model, choice)):
            return draft_plan(model, choice)
        if found[0].code == "unservable":
            plan = replace(plan, problem=found[0])
    return plan


def candidates(model: Model, options: Options) -> list[Options]:
    """Each backend that takes every layer, best first, with its architecture. Refuses if none does.

    With no backend given, they are those on that GPU, the ones that the engine runs first. With no
    GPU either, they are the default backend and portable.
    """
    backends = [options.backend] if options.backend else [BACKENDS[0], PORTABLE]
    if options.arch and not options.backend:
        backends = sorted(
            BACKENDS, key=lambda b: not bindings_for(model, replace(options, backend=b))
        )
    found, failed = [], []
    for backend in backends:
        for arch in [options.arch] if options.arch else archs_of(backend):
            choice = replace(options, backend=backend, arch=arch)
            if not (problem := target_problem(model, choice)):
                found.append(choice)
                break
            failed.append((choice, problem))
    if not found:  # a kernel that exists has the more telling problem
        layers = model.layers.values()
        _, problem = max(failed, key=lambda each: all(kernel_exists(each[0], x) for x in layers))
        remedy = problem.remedy or f"These take this checkpoint: {advice(model, options)}"
        let_through([replace(problem, remedy=remedy)], allow=())
    return found


def _fallbacks(model: Model, choices: list[Options]) -> Iterator[Options]:
    """Each that the engine runs: as asked, then at an alignment that suits every layer."""
    for choice in (each for each in choices if bindings_for(model, each)):
        yield choice
        if choice.align == 1:
            with suppress(Refusal):  # as when the padding would pass a limit
                own = common_alignment(draft_manifest(model, choice))
                yield replace(choice, align=math.lcm(own, engine_aligned(model, choice).align))


def _for_launch(model: Model, options: Options, engine_args: EngineArgs, as_stock: bool) -> Plan:
    """The layout of the kernel that the command runs, if moeconv has it; or else portable."""
    engine, asked = options.engine, options.backend
    (portable,) = candidates(model, replace(options, backend=PORTABLE))
    contexts = stock_contexts(model, options, engine_args)
    kernels = " and ".join(dict.fromkeys(map(engine.kernel_name, contexts)))
    verb = "is asked for" if engine_args.backend != AUTO else "picks"
    runs = f"{engine.title} {verb} {kernels}" + (f" on {options.arch}" if options.arch else "")
    splits = stock_splits(model, options, engine_args) if as_stock else None
    unpadded = split_plan(model, portable, splits) if splits else None
    why_not = None  # of a layout that moeconv has
    for backend in (each for each in BACKENDS if PORTABLE not in (each, asked)):
        ready = engine_aligned(model, replace(options, backend=backend))
        found = problems(model, replace(ready, shards=True))  # `pad` pads as for shards
        found = [problem for problem in found if problem.code not in MISTAKES]  # the draft refuses
        if not found and asked in (None, backend):
            plan = split_plan(model, ready, splits) if splits else None
            if plan or asked or not (unpadded and options.shards):
                plan = plan or draft_plan(model, ready)
                return replace(plan, why=f"{runs}, whose layout moeconv has.")
            why_not = f"{backend} shards would not be padded as it pads the source"
        if found and found[0].code != "engine_mismatch":
            why_not = f"{backend} shards would not do ({str(found[0]).removesuffix('.')})"
    if asked not in (None, PORTABLE):
        cause = f"{runs}, and {why_not}" if why_not else runs
        raise Refusal(
            f"--backend {asked} does not suit --launch: {cause}.",
            "Leave out --backend.",
            code="bad_option",
        )
    reason = why_not or "moeconv has no layout for that kernel"
    why = f"{runs}, and {'--backend calls for portable shards' if asked else reason}."
    return replace(unpadded or draft_plan(model, portable), why=why)
