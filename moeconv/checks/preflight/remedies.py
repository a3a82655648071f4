"""Remedies that have been tried: each command is judged again, and each conversion is planned."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.checkpoint.model import Model
from moeconv.checks.preflight.command import Judgement, judge_sizes, with_changes
from moeconv.checks.preflight.result import Remedy
from moeconv.convert.draft import Plan, padding_of
from moeconv.convert.findings import scale_faults
from moeconv.convert.input_scales import fills
from moeconv.convert.options import Options
from moeconv.convert.pad_needs import changes_nothing, refuse_unequal_scales
from moeconv.convert.planning import make_plan, output_folder
from moeconv.convert.prescan import prescan
from moeconv.convert.workers import launched, sharing
from moeconv.engines.engine import as_words
from moeconv.engines.servability import layer_contexts
from moeconv.engines.serving import as_argument, quoted
from moeconv.engines.sizing import expert_bytes
from moeconv.errors import Refusal
from moeconv.errors.problems import Problem
from moeconv.launch.command import Pasted
from moeconv.launch.syntax import Changes
from moeconv.parallel import ParallelConfig
from moeconv.shards.repairs import possible_transforms
from moeconv.targets import find_target

_COUNTS = (1, 2, 4, 8, 16, 32, 64)  # of GPUs
_NODE = 8


@dataclass(frozen=True)
class Flags:
    """Other forms of one command."""

    options: Options
    said: Judgement  # of it as it is
    judge: Callable[[Options], Judgement]
    formats: Sequence[str]  # of the experts
    sizes: Sequence[ParallelConfig] = ()  # to try first

    def remedy(self, problem: Problem) -> Remedy | None:
        """The first that leaves the fewest other problems, and brings no new one."""
        others = {each.code for each in self.said.problems} - {problem.code}
        mending = [each for each in self._tried if each[0] <= others]
        return min(mending, key=lambda each: len(each[0]))[1] if mending else None

    @cached_property
    def _tried(self) -> list[tuple[set[str], Remedy]]:
        launch, tried = self.options.launch, list[tuple[set[str], Remedy]]()
        assert isinstance(launch, Pasted)
        bases = (self.said.changes, {}) if self.said.changes else ({},)
        for changes in (base | more for more in self._candidates() for base in bases):
            if not changes or not (other := with_changes(self.options, changes)):
                continue
            said = self.judge(other)
            roomy = said.roomy or said.weight_bytes == self.said.weight_bytes
            if not roomy or not set(said.doubts) <= set(self.said.doubts):
                continue
            with suppress(Refusal):  # such as a flag that is set in a --config file
                command, _ = launch.changed(changes)
                remedy = Remedy("flag", self._text(changes, other), None, command)
                tried.append(({problem.code for problem in said.problems}, remedy))
                if not said.problems:
                    break
        return tried

    def _candidates(self) -> Iterator[Changes]:
        """On the same GPUs first; and there, with the kernel kept."""
        engine, now = self.options.engine, self.options.parallel
        flag, ranks = engine.backend_flag.removeprefix("--"), now.ranks
        yield {}
        yield from map(self._resized, (*self.sizes, replace(now, ep=ranks), replace(now, ep=1)))
        assert self.options.launch
        given = self.options.launch.settings.values
        yield from ({name: None} for name in engine.flags.names if name in given)
        kernels = [
            binding.backend
            for (backend, format), binding in engine.bindings.items()
            if format in self.formats
            and find_target(backend, self.options.arch or "", engine.name, format)
        ]
        kernels += map(engine.flags.plain_kernels.get, self.formats)
        yield from ({flag: kernel} for kernel in dict.fromkeys(kernels) if kernel)
        for tp in (n for n in reversed(_COUNTS) if n < now.tp and not ranks % n):
            yield self._resized(ParallelConfig(tp, ranks // tp, ranks))
        for count in sorted(_COUNTS, key=lambda n: abs(math.log(n / ranks))):
            for tp in dict.fromkeys((count if now.dp == 1 else now.tp, min(count, _NODE))):
                for ep in dict.fromkeys((count if now.ep > 1 else 1, count)):
                    if not count % tp:
                        yield self._resized(ParallelConfig(tp, count // tp, ep))

    def _resized(self, parallel: ParallelConfig) -> Changes:
        old, new = map(self.options.engine.parallel_flags, (self.options.parallel, parallel))
        return {flag: value for flag, value in new.items() if value != old[flag]}

    def _text(self, changes: Changes, other: Options) -> str:
        given, left = as_words(changes), [f"--{f}" for f, value in changes.items() if value is None]
        ways = [f"{how} {' '.join(w)}" for how, w in (("with", given), ("without", left)) if w]
        old, new = self.options.parallel.ranks, other.parallel.ranks
        gpus = f": that takes {new} GPUs in place of {old}" if new != old else ""
        return f"Launch it {', and '.join(ways)}{gpus}."


def conversion(
    verb: Literal["pad", "shard"],
    model: Model,
    scalars: Mapping[str, Scalars],
    options: Options,
    arguments: Sequence[str],
) -> Remedy | None:
    """None if that command would refuse, or its output not fit. `arguments` are `check`'s own."""
    try:
        options = sharing(model, replace(options, shards=verb == "shard"))
        plan = make_plan(model, options)
        name = f"{plan.manifest.backend}-tp{plan.manifest.tp}"
        folder = output_folder(model.store, None, name if options.shards else f"padded-{name}")
        if not options.shards:
            refuse_unequal_scales(plan, scalars)
            if not _padding_helps(plan, scalars):
                return None
        lossy = options.shards and _is_lossy(plan, scalars)
        verdict = launched(plan, folder, scalars)
    except Refusal:
        return None
    judge_sizes(sized := Judgement(), model, options, expert_bytes(plan.manifest))
    if any(problem.code == "does_not_fit" for problem in sized.problems):
        return None
    words = ["moeconv", verb, as_argument(str(options.source)), "-o", as_argument(str(folder))]
    command = " ".join(map(quoted, (*words, *(["--allow-lossy"] if lossy else []), *arguments)))
    what = "shards, which need the plugin" if options.shards else "a copy, which needs no plugin"
    text = f"Run `{command}`, and serve its output: {what}."
    if padding := padding_of(plan.manifest):
        text += f" Padding adds {padding:.0%} to the experts."
    if lossy:
        text += " It may change values, and then records by how much."
    assert verdict
    return Remedy(verb, text, command, verdict.serve_command)


def _padding_helps(plan: Plan, scalars: Mapping[str, Scalars]) -> bool:
    model, options = plan.model, plan.options
    assert options.engine_args
    contexts = layer_contexts(plan.manifest, model, options.engine_args, options.arch)
    padded = (replace(context.padded(), kernel_ready=False) for context in contexts)
    starts = options.engine.stock_outcome(padded).outcome != "refuses"
    return starts and not changes_nothing(plan, scalars, fills(model, scalars))


def _is_lossy(plan: Plan, scalars: Mapping[str, Scalars]) -> bool:
    """Whether it takes --allow-lossy, or the block scales may show that it does."""
    if not scale_faults(plan.model, scalars):
        steps = possible_transforms(plan.manifest)
        blocks = not all(layer.format.has_global_scale for layer in plan.model.layers.values())
        return blocks and any(step.lossy for step in steps)
    sharders = prescan(plan, allow_lossy=True).sharders.values()
    return any(step.lossy for each in sharders for step, _ in each.foreseen_transforms())
