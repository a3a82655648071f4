"""`check`: whether an engine will start with a command, and compute the right model."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from moeconv.checkpoint.experts.scalars import read_scalars
from moeconv.checkpoint.model import Model, read_model
from moeconv.checks.preflight.checkpoint import Examined, examine
from moeconv.checks.preflight.command import Judgement, judge_checkpoint
from moeconv.checks.preflight.loading import gpu_problem
from moeconv.checks.preflight.remedies import Flags, conversion
from moeconv.checks.preflight.result import Checked, CheckedWorker, Found, ProblemsFound, Remedy
from moeconv.checks.preflight.shards import examine_shards, judge_shards
from moeconv.convert.node_bytes import node_bytes
from moeconv.convert.options import DEFAULT_SOURCE, Options
from moeconv.convert.planning import preview_plan
from moeconv.convert.shard_store import open_checkpoint
from moeconv.engines.serving import SHARDS_VARIABLE
from moeconv.errors import CheckFailed, MoeconvError, Refusal, system_errors
from moeconv.errors.problems import GET_AGAIN, HEURISTICS, Problem
from moeconv.launch.command import Pasted
from moeconv.launch.kubernetes import Pod
from moeconv.launch.reading import LaunchInput
from moeconv.launch.shell import shown
from moeconv.launch.syntax import bad_launch
from moeconv.runtime.workers import worker_count
from moeconv.serve.discovery import named_shards, split_revision
from moeconv.shards.reading import Shards, open_source
from moeconv.stores.open import open_store
from moeconv.stores.paths import Location

_MOST_LISTED = 20  # problems of one code
_NEVER_JUDGED = (
    "The command's other flags, the KV cache's size, a draft's values, how TP splits the other "
    "linears, the config's sizes of those (such as intermediate_size, n_shared_experts, and the "
    "heads if it has no head_dim), and any fault that only a GPU would show."
)


@dataclass(frozen=True)
class _Subject:
    """What a command serves."""

    problems: list[Problem]  # whatever the command
    doubts: list[str]
    judge: Callable[[Options], Judgement]
    convert: Callable[[Options, Sequence[str]], list[Remedy]]  # given moeconv's other arguments
    model: Model | None
    shards: Shards | None = None


@system_errors()
def check(
    source: Location = DEFAULT_SOURCE,
    *,
    launch: LaunchInput | None = None,
    gpu: str | None = None,
    arch: str | None = None,
    engine_version: str | None = None,
    revision: str | None = None,
    scan: bool = False,
    workers: int | None = None,
    allow: Iterable[str] = (),
) -> Checked:
    """Whether the engine will start with this command, and compute the right model.

    It needs no GPU, and converts nothing. With any problem it raises `CheckFailed`, whose `report`
    is the `Checked` that lists them all.

    Args:
        source: A checkpoint or shards. By default, the command's model.
        launch: A vLLM or SGLang command, or a manifest of them. It is parsed, and never run.
        scan: Read every byte, and not only headers, configs and scalars.
        gpu, arch, engine_version, revision, workers, allow: As for `shard`.
    """
    if launch is None:
        raise Refusal("`check` judges a command.", "Give --launch and --gpu.", code="bad_option")
    options = Options.of(
        source,
        revision,
        arch=arch,
        gpu=gpu,
        launch=launch,
        allow=allow,
        engine_version=engine_version,
        converts=False,
    )
    given = {"gpu": gpu, "arch": arch, "engine-version": engine_version, "revision": revision}
    arguments = [word for flag, value in given.items() if value for word in (f"--{flag}", value)]
    arguments += (word for code in sorted(options.allow) for word in ("--allow", code))
    subject_of = cache(partial(_subject, options, scan, worker_count(workers)))
    found, doubts, notes, judged = list[Found](), list[str](), list[str](), list[CheckedWorker]()
    for each in options.workers:
        assert isinstance(each.launch, Pasted)
        subject = subject_of(_named_shards(each.launch))
        said, name = subject.judge(each), each.launch.name
        conversions = []
        if said.convertible:  # one output for all workers if that can be, and else for this one
            typed = _typed(launch, each.launch, alone=False)
            conversions = subject.convert(options, [*arguments, "--launch", typed])
        if said.convertible and not conversions and options.peers:
            typed = _typed(launch, each.launch, alone=True)
            conversions = subject.convert(each, [*arguments, "--launch", typed])
        own = _with_remedies(subject, said, each, conversions)
        if short := gpu_problem(each.launch):
            own.append(replace(_plain(short), worker=name or None))
        found += [*(_plain(problem) for problem in subject.problems), *own]
        doubts += [*subject.doubts, *said.doubts, *each.launch.assumptions]
        notes += (f"{name}: {note}" if name else note for note in said.notes)
        sound = all(p.code in options.allow for p in (*subject.problems, *said.problems))
        judged.append(_worker(subject, said, each, sound))
    tensors = subject.model.weights.tensors.values() if subject.model and not subject.shards else ()
    checked = Checked(
        str(options.source),
        sum(entry.nbytes for entry in tensors) or None,
        _listed(each for each in found if each.code not in options.allow),
        list(dict.fromkeys([*doubts, _NEVER_JUDGED])),
        list(dict.fromkeys(notes)),
        sorted({each.code for each in found} & options.allow),
        judged,
    )
    if checked.problems:
        raise ProblemsFound(checked)
    return checked


def _typed(given: LaunchInput, worker: Pasted, alone: bool) -> str:
    """A --launch for the same workers, or for this one. A manifest is too long for a word."""
    place = given if isinstance(given, str) else ""
    if isinstance(given, os.PathLike):
        place = f"@{os.fspath(given)}"
    is_file = place.startswith("@")
    if alone:
        return f"{worker.place if is_file else '-'}#{worker.name}"
    if is_file or place.startswith("-#"):
        return place
    return "-" if isinstance(worker.host, Pod) else worker.changed({})[0]


def _named_shards(launch: Pasted) -> str | None:
    """In the command, or in this environment if the engine would inherit it."""
    location = launch.named_shards(named_shards())
    return os.path.expanduser(location) if location else None


def _subject(options: Options, scan: bool, workers: int, named: str | None) -> _Subject:
    try:
        return _opened(options, scan, workers, named)
    except MoeconvError as error:
        if not isinstance(error, CheckFailed) and error.code != "unfinished_output":
            raise
        unread = Examined(None, {}, [error.problem], ["All else, as the shards could not be read."])
        return _of_checkpoint(unread)


def _of_checkpoint(examined: Examined) -> _Subject:
    judge, convert = partial(judge_checkpoint, examined), partial(_conversions, examined)
    return _Subject(examined.problems, examined.doubts, judge, convert, examined.model)


def _opened(options: Options, scan: bool, workers: int, named: str | None) -> _Subject:
    """SRC stands for the command's model; or if it is shards, for any that the variable names."""
    launch, opened = options.launch, open_source(options.source, options.revision)
    assert isinstance(launch, Pasted)
    source: tuple[str, str | None] | None = str(options.source), options.revision
    if isinstance(opened, Shards):
        output, source = opened, None
        if named and named != launch.settings.written("model"):
            with suppress(Refusal):
                source = launch.source(), launch.settings.get("revision")
        else:
            named = None
    elif named and "$" in named:
        raise bad_launch(
            f"--launch gives {SHARDS_VARIABLE} as {shown(named)}, which moeconv does not expand.",
            "Write its value, or give the shards as SRC.",
        )
    elif named:
        output = Shards.read(open_store(*split_revision(named)))
    else:
        return _of_checkpoint(examine(opened, options.engine, scan, workers))
    served = examine_shards(output, bool(named), source, scan, workers)
    reshard = partial(_resharding, source or (str(options.source), options.revision))
    judge = partial(judge_shards, served)
    return _Subject(served.problems, served.doubts, judge, reshard, served.model, output)


def _conversions(examined: Examined, options: Options, arguments: Sequence[str]) -> list[Remedy]:
    """Neither takes a damaged checkpoint."""
    model = examined.model
    if not model or any(p.code not in options.allow for p in examined.problems):
        return []
    # Those of a layer whose fault --allow lets through were not kept.
    scalars = {
        prefix: examined.scalars.get(prefix) or read_scalars(model.store, layer)
        for prefix, layer in model.layers.items()
    }
    asked = model, scalars, options, arguments
    return list(filter(None, (conversion("pad", *asked), conversion("shard", *asked))))


def _resharding(
    source: tuple[str, str | None], options: Options, arguments: Sequence[str]
) -> list[Remedy]:
    try:
        model = read_model(open_checkpoint(*source))
        scalars = {p: read_scalars(model.store, layer) for p, layer in model.layers.items()}
    except MoeconvError:  # as when some ranks are absent
        return []
    options = replace(options, source=source[0])
    return list(filter(None, [conversion("shard", model, scalars, options, arguments)]))


def _with_remedies(
    subject: _Subject, said: Judgement, options: Options, conversions: list[Remedy]
) -> list[Found]:
    assert isinstance(options.launch, Pasted)
    layers = subject.model.layers.values() if subject.model else ()
    formats = list({layer.format.name: None for layer in layers})
    sizes = [subject.shards.manifest.parallel] if subject.shards else []
    flags = Flags(options, said, subject.judge, formats, sizes)
    found = []
    for problem in dict.fromkeys(said.problems):
        remedies = list(filter(None, [flags.remedy(problem)]))
        remedies += conversions if problem in said.convertible else []
        own = _plain(problem)
        cheapest = remedies[0].text if remedies else own.remedy
        name = options.launch.name or None
        found.append(replace(own, remedy=cheapest, remedies=remedies, worker=name))
    return found


def _plain(problem: Problem) -> Found:
    remedy = problem.remedy or GET_AGAIN
    if problem.code in HEURISTICS:
        remedy += f" If you know that all is well, add --allow {problem.code}."
    return Found(problem.code, problem.cause, remedy)


def _listed(found: Iterable[Found]) -> list[Found]:
    """A fault may be in every layer or file, so the last of a code counts any that are left out."""
    by_code: dict[str, list[Found]] = {}
    for each in {(each.code, each.cause, each.worker): each for each in found}.values():
        by_code.setdefault(each.code, []).append(each)
    listed = []
    for alike in by_code.values():
        listed += alike[:_MOST_LISTED]
        if (more := len(alike) - _MOST_LISTED) > 0:
            cause = f"{listed[-1].cause} The like was found in {more} more."
            listed[-1] = replace(listed[-1], cause=cause)
    return listed


def _worker(subject: _Subject, said: Judgement, options: Options, sound: bool) -> CheckedWorker:
    assert isinstance(options.launch, Pasted)
    read, model = None, subject.model
    if sound and said.sure and model and not subject.shards and options.engine.known:
        with suppress(Refusal):  # `shard` would not take it, which is no fault of it
            options.require_servable()
            plan = preview_plan(model, options.for_model(model))
            read = None if plan.problem else node_bytes(plan)
    mistyped = any(problem.code == "bad_launch" for problem in said.problems)
    return CheckedWorker(
        options.launch.name,
        options.engine.name,
        subject.shards.label if subject.shards else None,
        None if mistyped else said.kernel,
        said.weight_bytes,
        read,
        **options.release,
    )
