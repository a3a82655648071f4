"""One command's problems with a checkpoint, and those that it has with anything that it serves."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from moeconv.checkpoint.experts.scalars import outlier_input_scale
from moeconv.checkpoint.guards.declared_shapes import unexcluded_experts
from moeconv.checkpoint.model import Model
from moeconv.checks.preflight.checkpoint import Examined
from moeconv.checks.preflight.loading import draft_problem, loading_doubts, loading_flaws
from moeconv.convert.draft import draft_manifest
from moeconv.convert.findings import Finding, stock_findings, unknown_names
from moeconv.convert.options import Options
from moeconv.engines.configs.agreement import agreement
from moeconv.engines.engine import Engine
from moeconv.engines.layer_context import LayerContext
from moeconv.engines.servability import layer_contexts, undescribed, uneven_problem
from moeconv.engines.sizing import heads_problem, leaves_room, memory_problem, rank_weights
from moeconv.errors import Refusal, collecting
from moeconv.errors.problems import GET_AGAIN, Problem
from moeconv.launch.command import Launch
from moeconv.launch.syntax import Changes, Flaw
from moeconv.runtime.progress import size_text
from moeconv.shards.manifest import Manifest
from moeconv.targets.gpus import ANY_ARCH
from moeconv.targets.portable import PORTABLE

_OFF = (None, False, 0, "0", "0.0", "-1")
_DOES = {"refuses": "will not start", "wrong": "would be silently wrong", "unknown": "may be wrong"}


@dataclass
class Judgement:
    problems: list[Problem] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # what was not judged
    notes: list[str] = field(default_factory=list)
    convertible: list[Problem] = field(default_factory=list)  # those that an output may not have
    changes: Changes = field(default_factory=dict)  # to the command, that plainly mend some
    kernel: str | None = None
    weight_bytes: int | None = None
    sure: bool = True  # False if the engine may be wrong about the experts
    roomy: bool = True  # whether the weights leave any memory for a KV cache

    def add(self, flaws: Iterable[Flaw]) -> None:
        for problem, changes in flaws:
            self.problems.append(problem)
            self.changes |= changes


def judge_checkpoint(examined: Examined, options: Options) -> Judgement:
    said, model, launch = Judgement(), examined.model, options.launch
    assert launch
    judge_flags(said, options)
    if not model:
        return said
    with collecting(said.problems):
        said.add(loading_flaws(launch, model, str(launch.settings.written("model", ""))))
        said.doubts += loading_doubts(launch, model)
    if examined.whole:
        said.problems += filter(None, [draft_problem(launch, model)])
    with collecting(said.problems):
        options = options.for_model(model)
        portable = draft_manifest(model, replace(options, backend=PORTABLE, arch=ANY_ARCH))
        judge_sizes(said, model, options, sum(entry.nbytes for entry in model.entries()))
        _judge_experts(said, examined, options, portable)
    return said


def judge_flags(said: Judgement, options: Options) -> None:
    """If the release is only taken to be the newest, what another would take is a note."""
    launch, sure = options.launch, options.release_from != "newest"
    assert launch
    engine, wrong = launch.engine, list(unknown_names(launch, sure))
    said.add((*wrong, *launch.syntax.conflicts(launch.settings)))
    said.notes += (each.problem.cause for each in unknown_names(launch, True) if each not in wrong)
    with collecting(said.problems):
        changes, notes = launch.with_flags(said.changes).updated()
        if sure and changes:
            said.problems += (Problem("bad_launch", note) for note in notes)
            said.changes |= changes
        else:
            said.notes += notes
    if not engine.known:
        said.doubts.append(
            f"The experts, as moeconv does not know {engine.title} {engine.release}."
        )
    if launch.settings.written(launch.syntax.overrides):
        said.doubts.append(f"What --{launch.syntax.overrides} changes in the config.")
    if launch.settings.written(flag := launch.syntax.config_path):
        said.doubts.append(f"The config that --{flag} names. The model's own was judged.")


def judge_sizes(said: Judgement, model: Model, options: Options, experts: int) -> None:
    """`experts`: the bytes of all routed experts."""
    launch, gpu = options.launch, options.gpu
    assert launch
    facts, parallel = launch.engine.flags, launch.engine_args.parallel
    if flag := _given(launch, facts.context_parallel, (*_OFF, 1, "1")):
        said.doubts.append(f"The attention heads, under --{flag}.")
    elif problem := heads_problem(launch.engine, model, parallel.tp):
        said.problems.append(problem)
    unread = facts.stages if facts.stages in launch.settings.unexpanded else None
    if (flag := unread or _given(launch, facts.offloading, _OFF)) or not gpu:
        why = f"under --{flag}" if flag else "with no --gpu"
        said.doubts.append(f"Whether the weights fit the card, {why}.")
        return
    stages = max(launch.settings.count(facts.stages), 1)
    weights = said.weight_bytes = rank_weights(model, experts, parallel, stages)
    said.roomy = leaves_room(weights, gpu)
    if problem := memory_problem(weights, gpu):
        said.problems.append(problem)
    elif not said.roomy:
        said.notes.append(
            f"The weights take at least {size_text(weights)} of the {gpu.name}'s {gpu.memory_gb} "
            "GB, which may leave no room for a KV cache."
        )


def _given(launch: Launch, flags: tuple[str, ...], off: tuple[object, ...]) -> str | None:
    """A switch's True is equal to 1, and is on all the same."""
    values = ((flag, launch.settings.written(flag)) for flag in flags)
    return next((flag for flag, value in values if value is True or value not in off), None)


def _judge_experts(said: Judgement, examined: Examined, options: Options, draft: Manifest) -> None:
    model, launch, engine = examined.model, options.launch, options.engine
    assert model and launch
    held = agreement(engine, model, launch.engine_args)
    draft = replace(draft, repairs=held.repairs if examined.whole else [])
    contexts = list(layer_contexts(draft, model, launch.engine_args, options.arch))
    said.kernel = " and ".join(dict.fromkeys(map(engine.kernel_name, contexts)))
    said.notes += (note for d in contexts for note in engine.notes(d, engine.kernels(d)))
    said.changes |= {switch.name: True for switch in engine.switches(contexts)}
    # Only such an override can mend the config, and moeconv does not apply it.
    own_config = "quantization" not in str(launch.settings.written(launch.syntax.overrides, ""))
    if examined.whole and own_config:
        said.problems += held.every_problem
        said.problems += filter(None, [held.load_problem, undescribed(model.config)])
        if cause := unexcluded_experts(model):
            said.problems.append(Problem("bad_config", cause, "Export the model again."))
    for finding in stock_findings(engine, model, draft, contexts, examined.scalars):
        if own_config or finding.code != "bad_config":
            _add(said, engine, finding)
    if any(_takes_largest(engine, context) for context in contexts):
        found = (outlier_input_scale(model.layers[p], own) for p, own in examined.scalars.items())
        said.problems += filter(None, found)
    for context in contexts:
        if problem := uneven_problem(engine, context.spec, launch.engine_args):
            _add_uneven(said, engine, context, problem)


def _add(said: Judgement, engine: Engine, finding: Finding) -> None:
    """A scale that the engine makes up is no calibrated one, whatever it then computes."""
    code, (outcome, reason) = finding
    cause = f"{engine.title} {engine.release} {_DOES[outcome]}: {reason}."
    if not engine.known:
        said.doubts.append(f"In the nearest release that moeconv knows, {reason}.")
    elif outcome == "unknown" and code != "missing_tensor":
        said.doubts.append(cause)
        said.sure = False
    else:
        remedy = GET_AGAIN
        if code in ("bad_split", "unservable"):
            remedy = "Serve it on other GPUs, or with another engine."
        said.problems.append(Problem(code, cause, remedy))
        if code != "bad_launch":
            said.convertible.append(said.problems[-1])


def _takes_largest(engine: Engine, context: LayerContext) -> bool:
    """Whether its kernel uses the input scales at all."""
    faulty = replace(context, scale_faults=frozenset({"input_largest"}))
    return any(engine.scale_fault(faulty, kernel) for kernel in engine.kernels(context))


def _add_uneven(said: Judgement, engine: Engine, context: LayerContext, problem: Problem) -> None:
    if context.engine_args.balanced or not engine.uneven_experts:
        said.problems.append(replace(problem, code="bad_split"))
    else:
        name = engine.kernel_name(context)
        said.doubts.append(f"Whether {name} lets ranks hold different numbers of experts.")


def with_changes(options: Options, changes: Changes) -> Options | None:
    """None if the engine would not take that command."""
    assert options.launch
    try:
        launch = options.launch.with_flags(changes)
    except Refusal:
        return None
    return replace(options, launch=launch, parallel=launch.engine_args.parallel)
