"""Whether shards serve a command, by the loader's rules. No weight is read."""

from dataclasses import dataclass, replace

from moeconv.checkpoint.model import Model
from moeconv.checks.preflight.command import Judgement, judge_flags, judge_sizes
from moeconv.convert.findings import method_problem
from moeconv.convert.options import Options
from moeconv.engines.kv_identity import PathUse, identity_problem
from moeconv.engines.servability import layer_context, served_model, serving_problem
from moeconv.engines.serving import SHARDS_VARIABLE
from moeconv.engines.sizing import expert_bytes
from moeconv.errors import CheckFailed, Refusal, collecting
from moeconv.errors.problems import Problem
from moeconv.launch.rewrite import override_changes
from moeconv.launch.syntax import Flaw
from moeconv.runtime.spans import to_spans
from moeconv.serve.rules import as_portable, has_source_configs, mismatch
from moeconv.serve.source_check import source_problem
from moeconv.shards.manifest import ORIGIN
from moeconv.shards.reading import Shards


@dataclass(frozen=True)
class Served:
    output: Shards
    named: bool  # by the variable, so that the command keeps its own model
    model: Model | None  # as the engine meets it
    problems: list[Problem]  # whatever the command
    doubts: list[str]


def examine_shards(
    output: Shards, named: bool, source: tuple[str, str | None] | None, scan: bool, workers: int
) -> Served:
    """`source`: the model and revision that they stand in for, if that can be read here."""
    manifest, model = output.manifest, None
    needed = [name for name in manifest.files if not name.startswith(f"{ORIGIN}/")]
    configs = [name for name in needed if name.lower() == output.config_name]
    damage = output.check(needed, workers, hashed=scan) or output.check(configs, workers)
    found = [Problem("damaged_output", text, "Get or make them again.") for text in damage.values()]
    doubts = ["The layout, which the loader proves as it starts."]
    if not scan:
        doubts.append("The checksums of the weights. --scan reads every byte.")
    if absent := to_spans(manifest.absent_ranks):
        remedy = f"Add them with --ranks {absent} to `pull` or `shard`, or `push` them there."
        found.append(Problem("missing_ranks", f"{output.label} lacks ranks {absent}.", remedy))
    try:
        model = served_model(output)
    except CheckFailed as error:
        found = found or [error.problem]
    if named and source:
        with collecting(found):
            found += filter(None, [source_problem(output, *source, noting=False)])
    elif named:
        doubts.append("Whether they were made from the command's model, which is not here.")
    return Served(output, named, model, found, doubts)


def judge_shards(served: Served, options: Options) -> Judgement:
    said, model, output = Judgement(), served.model, served.output
    judge_flags(said, options)
    if not model:
        return said
    assert options.launch
    launch = options.launch.for_model(model.config)
    options, manifest = replace(options, launch=launch), output.manifest
    engine, engine_args = launch.engine, launch.engine_args
    with collecting(said.problems):
        launch.syntax.for_shards(launch.settings)
    said.add(launch.syntax.against_outputs(launch.settings))
    with collecting(said.problems):
        if problem := method_problem(launch, model, shards=True):
            said.add([Flaw(problem, {"quantization": None})])
    if launch.syntax.overrides not in launch.settings.unexpanded:
        with collecting(said.problems):
            override_changes(launch.syntax, launch.settings, model.config)
    with collecting(said.problems):
        _require_way(served, options)
    judge_sizes(said, model, options, expert_bytes(manifest))
    if (theirs := engine_args.parallel.moe_tp) != manifest.moe_tp:
        cause = f"The experts' TP size is {manifest.moe_tp} in {output.label}, but {theirs} here."
        _add(said, Problem("engine_mismatch", cause, "Make other shards with `moeconv shard`."))
        return said
    contexts = {
        p: replace(layer_context(manifest, model, p, engine_args, options.arch), kernel_ready=False)
        for p in manifest.layers
        if p not in manifest.drafts
    }
    kernels = {p: engine.kernel_name(context.padded()) for p, context in contexts.items()}
    said.kernel = " and ".join(dict.fromkeys(kernels.values()))
    arch = options.arch or manifest.arch
    reasons = (mismatch(engine, manifest, p, arch, kernels[p], output.label) for p in kernels)
    if why := next(filter(None, reasons), None):
        manifest = as_portable(manifest)
        said.notes.append(f"{why} The loader will undo their layout, so the start is slower.")
    if not engine.known:
        return said
    if problem := serving_problem(engine, manifest, model, model.config, engine_args, options.arch):
        _add(said, problem)
    if engine_args.backend in engine.kernels_without_shards:
        cause = f"{engine.title} {engine.release} cannot load shards for {engine_args.backend}."
        said.problems.append(Problem("unservable", cause, "Use a later release."))
    for switch in engine.switches(contexts.values()):
        cause = f"{engine.title} would be silently wrong: {switch.cause}."
        said.problems.append(Problem("bad_launch", cause, f"Add --{switch.name}."))
        said.changes[switch.name] = True
    return said


def _add(said: Judgement, problem: Problem) -> None:
    said.problems.append(problem)
    said.convertible.append(problem)


def _require_way(served: Served, options: Options) -> None:
    """Some shards must replace the model, and some commands must keep theirs."""
    output, launch = served.output, options.launch
    assert launch
    syntax, settings = launch.syntax, launch.settings
    if served.named:
        if not has_source_configs(output):
            raise Refusal(
                f"{output.label} needs its own padded or repaired config, not the model's.",
                f"Unset {SHARDS_VARIABLE}, and give the shards as the model.",
                code="engine_mismatch",
            )
        return
    if flag := syntax.needs_source(settings, launch.engine_args):
        raise Refusal(
            f"With {flag} the engine loads weights again, which it cannot do where shards replace "
            "the model.",
            f"Leave out {flag}.",
            code="unsupported_feature",
        )
    keyed = output.store.path and syntax.path_use(settings) is PathUse.KEYS
    name = str(settings.written("model", output.label))
    if keyed and (problem := identity_problem(name, output.manifest.source.fingerprint)):
        raise Refusal.of(problem)
