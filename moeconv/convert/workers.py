"""A launch with several workers, as for prefill and decode: which of them one output serves."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TypeVar

from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.checkpoint.model import Model
from moeconv.convert.commands import Commands
from moeconv.convert.draft import Plan
from moeconv.convert.options import Options
from moeconv.convert.planning import make_plan, preview_plan
from moeconv.convert.verdict import Launched, judged
from moeconv.engines.layer_context import Verdict
from moeconv.engines.serving import same_configs
from moeconv.errors import Refusal
from moeconv.launch.command import Launch, Pasted
from moeconv.launch.reading import choosing, in_worker
from moeconv.targets.portable import PORTABLE

T = TypeVar("T")


@dataclass(frozen=True)
class Worker:
    name: str
    engine: str
    moe_tp: int
    moe_ep: int
    backend: str  # of the shards that it gets
    kernel: str
    stock: str
    stock_reason: str
    served: bool  # by this output. If not, it needs one of its own


@dataclass(frozen=True)
class Deployed(Launched):
    """Its commands are all that was given, and its verdict is the worst of those that it serves."""

    workers: list[Worker] = field(default_factory=list)


def sharing(model: Model, options: Options, required: bool = True) -> Options:
    """`options.for_model`, for an output that serves every worker.

    Where none does, this refuses; or, if that is not `required`, sets some workers `apart`.
    """
    if not options.peers:
        return options.for_model(model)
    workers = [_for(each, each.for_model, model) for each in options.workers]
    planner = make_plan if required else preview_plan
    groups = _groups([_for(each, planner, model, each) for each in workers], workers)
    if len(groups) > 1 and options.backend is None:  # portable shards suit any kernel
        portable = [replace(each, backend=PORTABLE) for each in workers]
        merged = _groups([_for(each, planner, model, each) for each in portable], portable)
        groups = merged if len(merged) < len(groups) else groups
    if len(groups) > 1 and required:
        raise Refusal(_why_apart(groups), _one_each(groups), code="bad_launch")
    first, *peers = sorted(groups[0], key=lambda each: -each.parallel.ranks)  # the finest files
    apart = (replace(group[0], peers=tuple(group[1:])) for group in groups[1:])
    return replace(first, peers=tuple(peers), apart=tuple(apart))


def launched(
    plan: Plan, folder: Path | str, scalars: Mapping[str, Scalars] | None = None
) -> Launched | None:
    """Refuses an output that a worker could not serve. `scalars`: if they have been read."""
    options = plan.options
    if not options.launch:
        return None
    if not (options.peers or options.apart):
        return judged(plan, folder, scalars)[0]
    served = [options, *options.peers]

    def judging(workers: Iterable[Options]) -> list[tuple[Launched, Commands]]:
        return [_for(o, judged, replace(plan, options=o), folder, scalars) for o in workers]

    results = judging(served)
    if len({verdict.serve_command == verdict.standalone_command for verdict, _ in results}) > 1:
        # Peers must know the model by one name.
        results = judging(replace(o, launch=replace(_pasted(o), keeps_model=False)) for o in served)
    verdicts = [verdict for verdict, _ in results]
    pairs = [printed.rewrites for _, printed in results if printed.rewrites]
    host = _pasted(options).host
    (serve, hidden), (standalone, _) = (host.printed(each) for each in zip(*pairs, strict=True))
    workers = [_row(o, plan, v, True) for o, v in zip(served, verdicts, strict=True)]
    groups = [served, *([each, *each.peers] for each in options.apart)]
    for each in (each for group in groups[1:] for each in group):
        own = preview_plan(plan.model, replace(each, launch=_flags_alone(_pasted(each))))
        workers.append(_row(each, own, _for(each, judged, own, folder, scalars)[0], False))
    notes = [*(note for verdict in verdicts for note in verdict.notes), *hidden]
    if options.apart:
        notes.append(f"{_why_apart(groups)} This is for {_names(served)}. {_one_each(groups)}")
    worst = max(verdicts, key=lambda each: Verdict.of(each.stock, "").severity)
    whole = replace(worst, serve_command=serve, standalone_command=standalone)
    whole = replace(whole, why=_why(plan, served), notes=list(dict.fromkeys(notes)))
    return Deployed(**vars(whole), workers=workers)


def _groups(plans: Sequence[Plan], workers: Sequence[Options]) -> list[list[Options]]:
    """Shards serve any EP size, so only their slices and their layout must be the same."""
    groups: list[tuple[Plan, list[Options]]] = []
    for plan, worker in zip(plans, workers, strict=True):
        if plan.problem:
            cause = f"That command could not serve the output. {plan.problem}"
            raise in_worker(_pasted(worker).name, Refusal(cause, code="unservable"))
        group = next((members for first, members in groups if _is_same(first, plan)), None)
        if group is None:
            groups.append((plan, group := []))
        group.append(worker)
    return [members for _, members in groups]


def _is_same(one: Plan, other: Plan) -> bool:
    keys = ("backend", "arch", "engine", "moe_tp", "layers", "widened")
    alike = all(getattr(one.manifest, key) == getattr(other.manifest, key) for key in keys)
    # A padded checkpoint is not sliced.
    return same_configs(one.config, other.config) and (alike or not one.options.shards)


def _why(plan: Plan, served: Sequence[Options]) -> str:
    if len(served) == 1:
        return plan.why
    kind = "shards" if plan.manifest.kernel_ready else "portable shards, which suit any kernel"
    return f"{_names(served)} share {f'these {kind}' if plan.options.shards else 'this output'}."


def _why_apart(groups: Sequence[Sequence[Options]]) -> str:
    needs = [f"{group[0].engine.title} at expert TP {group[0].parallel.moe_tp}" for group in groups]
    if len(set(needs)) < len(needs):
        reason = "their kernels need other layouts or other padding"
    else:
        pairs = zip(groups, needs, strict=True)
        reason = ", and ".join(f"{_names(group)} would run {need}" for group, need in pairs)
    return f"One output cannot serve every worker of --launch: {reason}."


def _one_each(groups: Sequence[Sequence[Options]]) -> str:
    choices = ", then ".join(choosing([_pasted(each) for each in group]) for group in groups)
    return f"Make one for each, with its own -o: {choices}."


def _names(workers: Sequence[Options]) -> str:
    return " and ".join(_pasted(each).name for each in workers)


def _row(options: Options, plan: Plan, verdict: Launched, served: bool) -> Worker:
    launch = _pasted(options)
    sizes = launch.engine_args.parallel
    return Worker(
        launch.name,
        launch.engine.name,
        sizes.moe_tp,
        sizes.ep,
        plan.manifest.backend,
        verdict.kernel,
        verdict.stock,
        verdict.stock_reason,
        served,
    )


def _flags_alone(launch: Pasted) -> Launch:
    """For a verdict that asks nothing of an output's name."""
    return Launch(**{each.name: getattr(launch, each.name) for each in fields(Launch)})


def _pasted(options: Options) -> Pasted:
    assert isinstance(options.launch, Pasted)
    return options.launch


def _for(worker: Options, function: Callable[..., T], *arguments: object) -> T:
    """A refusal names the worker."""
    try:
        return function(*arguments)
    except Refusal as error:
        raise in_worker(_pasted(worker).name, error) from None
