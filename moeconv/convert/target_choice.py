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
from moeconv.convert.draft import Plan, common_alignment, draft_manifest, draft_plan, stock_contexts
from moeconv.convert.options import Options
from moeconv.engines.layer_context import AUTO, EngineArgs, LayerContext
from moeconv.errors import Refusal, let_through
from moeconv.formats import FORMATS
from moeconv.formats.format import WHOLE_ROW
from moeconv.targets import BACKENDS
from moeconv.targets.portable import PORTABLE


def choose(model: Model, options: Options) -> Plan:
    """If the engine serves none: the first, with the last one's problem, which none would mend."""
    if options.engine_args:
        return _for_launch(model, options, options.engine_args)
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


def _for_launch(model: Model, options: Options, engine_args: EngineArgs) -> Plan:
    """The layout of the kernel that the command runs, if moeconv has it; or else portable."""
    engine, asked = options.engine, options.backend
    (portable,) = candidates(model, replace(options, backend=PORTABLE))
    contexts = stock_contexts(model, options, engine_args)
    kernels = " and ".join(dict.fromkeys(map(engine.kernel_name, contexts)))
    verb = "is asked for" if engine_args.backend != AUTO else "picks"
    runs = f"{engine.title} {verb} {kernels}" + (f" on {options.arch}" if options.arch else "")
    why_not = None  # of a layout that moeconv has
    for backend in (each for each in BACKENDS if PORTABLE not in (each, asked)):
        ready = engine_aligned(model, replace(options, backend=backend))
        found = problems(model, replace(ready, shards=True))  # `pad` pads as for shards
        found = [problem for problem in found if problem.code not in MISTAKES]  # the draft refuses
        if not found and asked in (None, backend):
            return replace(draft_plan(model, ready), why=f"{runs}, whose layout moeconv has.")
        if found and found[0].code != "engine_mismatch":
            why_not = f"{backend} shards would not do ({str(found[0]).removesuffix('.')})"
    if asked not in (None, PORTABLE):
        cause = f"{runs}, and {why_not}" if why_not else runs
        raise Refusal(
            f"--backend {asked} does not suit --launch: {cause}.",
            "Leave out --backend.",
            code="bad_option",
        )
    if options.align == 1 and engine.stock_outcome(contexts).outcome == "right":
        portable = replace(portable, align=_as_stock(contexts))
    reason = why_not or "moeconv has no layout for that kernel"
    why = f"{runs}, and {'--backend calls for portable shards' if asked else reason}."
    return replace(draft_plan(model, portable), why=why)


def _as_stock(contexts: list[LayerContext]) -> int:
    """An alignment that leaves a rank the size that the engine gives it from the source.

    It is 1, which stands for the safe one, if that size is not whole scale blocks.
    """
    sizes = [d.spec.intermediate // d.engine_args.parallel.moe_tp for d in contexts]
    parts = [part for d in contexts for part in FORMATS[d.format].parts.values()]
    block = max(part.block[1] for part in parts if part.block[1] != WHOLE_ROW)
    alignment = math.gcd(*sizes, 256)
    return 1 if alignment % block else alignment
