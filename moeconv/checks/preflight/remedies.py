"""Remedies that have been tried: each command is judged again, and each conversion is planned."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from moeconv.checkpoint.describe import fingerprint
from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.checkpoint.model import Model
from moeconv.checks.preflight.command import Judgement, judge_sizes, with_changes
from moeconv.checks.preflight.loading import gpu_problem, loading_flaws
from moeconv.checks.preflight.result import Remedy
from moeconv.convert.draft import Plan, padding_of
from moeconv.convert.findings import scale_faults
from moeconv.convert.input_scales import fills
from moeconv.convert.options import Options
from moeconv.convert.pad_needs import changes_nothing, refuse_unequal_scales
from moeconv.convert.planning import make_plan, output_folder
from moeconv.convert.prescan import prescan
from moeconv.convert.verdict import Launched
from moeconv.convert.workers import launched, sharing
from moeconv.engines.engine import as_words
from moeconv.engines.kv_identity import marked_name
from moeconv.engines.servability import layer_contexts
from moeconv.engines.serving import as_argument, quoted
from moeconv.engines.sizing import expert_bytes
from moeconv.errors import Refusal
from moeconv.errors.problems import Code, Problem
from moeconv.launch.command import Pasted
from moeconv.launch.syntax import Changes
from moeconv.parallel import ParallelConfig
from moeconv.shards.repairs import possible_transforms
from moeconv.stores.paths import is_bucket_url
from moeconv.targets import find_target

_COUNTS = (1, 2, 4, 8, 16, 32, 64)  # of GPUs
_NODE = 8


class _Tried(NamedTuple):
    codes: set[Code]  # of the problems that remain
    lacks_gpus: bool  # it takes more than the launch is given
    remedy: Remedy


@dataclass(frozen=True)
class Flags:
    """Other forms of one command."""

    options: Options
    said: Judgement  # of it as it is
    judge: Callable[[Options], Judgement]
    formats: Sequence[str]  # of the experts
    sizes: Sequence[ParallelConfig] = ()  # of the shards that it serves

    def remedy(self, problem: Problem) -> Remedy | None:
        """The first that leaves the fewest other problems, and brings no new one."""
        others = {each.code for each in self.said.problems} - {problem.code}
        mending = [each for each in self._tried if each.codes <= others]
        best = min(mending, key=lambda each: (len(each.codes), each.lacks_gpus), default=None)
        return best.remedy if best else None

    @cached_property
    def _tried(self) -> list[_Tried]:
        launch, tried = self.options.launch, list[_Tried]()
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
                assert other.launch
                (command, notes), short = launch.changed(changes), gpu_problem(other.launch)
                text = " ".join(
                    [self._text(changes, other), *([short.remedy] if short else []), *notes]
                )
                codes = {problem.code for problem in said.problems}
                tried.append(_Tried(codes, bool(short), Remedy("flag", text, None, command)))
                if not codes and (not short or gpu_problem(launch)):
                    break
        return tried

    def _candidates(self) -> Iterator[Changes]:
        """On the same GPUs first; and there, with the kernel kept."""
        engine, now = self.options.engine, self.options.parallel
        flag, ranks = engine.backend_flag.removeprefix("--"), now.ranks
        yield {}
        yield from map(self._resized, (replace(now, ep=ranks), replace(now, ep=1), *self.sizes))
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
    """None if that command would refuse, or its output not start.

    `arguments` are `check`'s own, and end with the launch.
    """
    try:
        options.require_servable()
        options = sharing(model, replace(options, shards=verb == "shard"))
        plan = make_plan(model, options)
        if not options.shards:
            refuse_unequal_scales(plan, scalars)
            if not _padding_helps(plan, scalars):
                return None
        lossy = options.shards and _is_lossy(plan, scalars)
        folder, verdict = _output(plan, scalars)
        if not all(_starts(plan, each, str(folder)) for each in options.workers):
            return None
    except Refusal:
        return None
    words = ["moeconv", verb, as_argument(str(options.source)), "-o", as_argument(str(folder))]
    command = " ".join(map(quoted, (*words, *(["--allow-lossy"] if lossy else []), *arguments)))
    what = "shards, which need the plugin" if options.shards else "a copy, which needs no plugin"
    text = f"Run `{command}`, and serve its output: {what}."
    if arguments[-1] == "-" or arguments[-1].startswith("-#"):
        text += " Pipe the launch to it."
    if padding := padding_of(plan.manifest):
        text += f" Padding adds {padding:.0%} to the experts."
    if lossy:
        text += " It may change values, and then records by how much."
    assert verdict and isinstance(options.launch, Pasted)
    _, hidden = options.launch.changed({})
    return Remedy(verb, " ".join([text, *hidden]), command, verdict.serve_command)


def _output(plan: Plan, scalars: Mapping[str, Scalars]) -> tuple[Path | str, Launched | None]:
    """Where it should go: beside a source in a bucket, and under a name that KV connectors take."""
    manifest, options = plan.manifest, plan.options
    name = f"{manifest.backend}-tp{manifest.tp}"
    local = output_folder(plan.model.store, None, name if options.shards else f"padded-{name}")
    parent = str(options.source).rstrip("/").rpartition("/")[0]
    beside = is_bucket_url(options.source) and not parent.endswith(":/")  # a whole bucket has none
    folder = f"{parent}/{local.name}" if beside else local
    try:
        return folder, launched(plan, folder, scalars)
    except Refusal:
        if not any(
            o.launch and o.launch.syntax.path_use(o.launch.settings) for o in options.workers
        ):
            raise
    marked = marked_name(
        str(folder), manifest.source.fingerprint or fingerprint(plan.model, dict(scalars))
    )
    folder = marked if beside else Path(marked)
    return folder, launched(plan, folder, scalars)


def _starts(plan: Plan, worker: Options, location: str) -> bool:
    """As far as no conversion can change that."""
    launch, model = worker.launch, plan.model
    assert launch
    judge_sizes(said := Judgement(), model, worker, expert_bytes(plan.manifest))
    if worker.shards:  # the plugin reads a bucket
        location = ""
    if not worker.shards or launch.settings.written("load-format") != "moeconv":
        # The output's command has lost a --quantization that it cannot take.
        said.add(loading_flaws(launch.with_flags({"quantization": None}), model, location))
    return not (said.problems or gpu_problem(launch))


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
