"""What is said of a launch command: what it does with the source, and its form for the output."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.convert.commands import Commands, commands
from moeconv.convert.draft import Plan
from moeconv.convert.findings import method_problem, scale_faults, stock_findings, unknown_names
from moeconv.engines.configs import quant_config
from moeconv.engines.engine import Engine
from moeconv.engines.layer_context import LayerContext, ScaleFault, Verdict
from moeconv.engines.servability import layer_contexts
from moeconv.errors import Refusal
from moeconv.launch.command import Pasted
from moeconv.launch.syntax import Changes


@dataclass(frozen=True)
class Launched:
    kernel: str  # the engine's name for the one that it will run
    why: str  # this target was chosen
    stock: str  # with the source, the unmodified engine is "right", "refuses", "wrong" or "unknown"
    stock_reason: str
    notes: list[str]  # what the engine changes, and what is lost
    serve_command: str
    standalone_command: str  # the same, unless that leaves the command its own model
    engine_version: str


def judged(
    plan: Plan, folder: Path | str, scalars: Mapping[str, Scalars] | None = None
) -> tuple[Launched, Commands]:
    """Refuses an output that the command could not serve. `scalars`: if they have been read."""
    model, options, draft, launch = plan.model, plan.options, plan.manifest, plan.options.launch
    assert launch
    if misspelt := [each.problem for each in unknown_names(launch) if each.changes]:
        raise Refusal.of(misspelt[0])  # any other name may be a plugin's
    if plan.problem:
        raise Refusal(f"That command could not serve the output. {plan.problem}", code="unservable")
    engine, asked = options.engine, launch.engine_args.backend
    if options.shards and asked in engine.kernels_without_shards:
        raise Refusal(
            f"{engine.title} {engine.release} cannot load shards for {asked}.",
            f"Use a later release, or leave out {engine.backend_flag}.",
            code="unservable",
        )
    served = list(layer_contexts(draft, model, launch.engine_args, options.arch))
    stock = [replace(context, kernel_ready=False) for context in served]
    changes, kept = _kept_kernel(engine, stock) if engine.known else ({}, [])
    if draft.repairs or (options.shards and quant_config.is_foreign(model.config)):
        changes["quantization"] = None  # the output's config may have another name for it
    elif problem := method_problem(launch, model, options.shards):
        raise Refusal.of(problem)
    for switch in engine.switches(stock):
        changes[switch.name] = True
        kept.append(f"Without --{switch.name}, {switch.cause}.")
    nearest = _stock_verdict(plan, stock, scalars)
    verdict = _in_window(engine, nearest)
    # Unless that is known to be wrong, servers that share KV keep the model's name.
    in_doubt = nearest.outcome in ("right", "unknown") and launch.syntax.path_use(launch.settings)
    as_is = (verdict.outcome == "right" or bool(in_doubt)) and not kept
    printed = commands(plan, launch, folder, changes, as_is)
    if not options.shards:
        _require_fixed_by_padding(engine, stock, scale_faults(model, scalars or {}, filled=True))
    notes = [
        n for d in (served if options.shards else stock) for n in engine.notes(d, engine.kernels(d))
    ]
    said = Launched(
        " and ".join(dict.fromkeys(map(engine.kernel_name, stock))),
        plan.why,
        *verdict,
        list(dict.fromkeys([*notes, *kept, *printed.notes])),
        printed.serve,
        printed.standalone,
        engine.release,
    )
    return said, printed


def for_source(plan: Plan, said: Launched) -> Launched:
    """Where no output is written: with the command that serves the source itself."""
    options, launch = plan.options, plan.options.launch
    assert launch
    contexts = layer_contexts(plan.manifest, plan.model, launch.engine_args, options.arch)
    switches = options.engine.switches(replace(d, kernel_ready=False) for d in contexts)
    changes, notes = launch.updated()
    changes |= {switch.name: True for switch in switches}
    if isinstance(launch, Pasted) and launch.settings.written("model") == str(options.source):
        command, hidden = launch.changed(changes)
    else:
        changes["revision"] = options.revision
        command, hidden = launch.printed(str(options.source), changes)
    notes = [*notes, *hidden]
    return replace(said, serve_command=command, standalone_command=command, notes=notes)


def _in_window(engine: Engine, verdict: Verdict) -> Verdict:
    if engine.known:
        return verdict
    reason = f"moeconv does not know {engine.title} {engine.release}"
    if verdict.outcome != "right":
        reason += f". In the nearest release that it knows, {verdict.reason}"
    return Verdict("unknown", reason)


def _kept_kernel(engine: Engine, contexts: list[LayerContext]) -> tuple[Changes, list[str]]:
    """Where padding would have the engine pick another: the change that prevents it, and a note."""
    if all(engine.kernels(d.padded()) == engine.kernels(d) for d in contexts):
        return {}, []
    flag, (kernel, *others) = engine.backend_flag, {k for d in contexts for k in engine.kernels(d)}
    if others:
        return {}, [f"Padded, some layers get another kernel, and one {flag} cannot suit them all."]
    return {flag.removeprefix("--"): kernel}, [
        f"{flag} {kernel} keeps the kernel that the source gets. Padded experts fit others too: "
        "name one in --launch to have it."
    ]


def _require_fixed_by_padding(
    engine: Engine, contexts: list[LayerContext], faults: frozenset[ScaleFault]
) -> None:
    padded = engine.stock_outcome([context.padded() for context in contexts], faults)
    if padded.outcome == "wrong":
        raise Refusal(
            f"{engine.title} {engine.release} would be silently wrong with a padded checkpoint "
            f"too: {padded.reason}.",
            "Use `moeconv shard`.",
            code="unservable",
        )


def _stock_verdict(
    plan: Plan, contexts: list[LayerContext], scalars: Mapping[str, Scalars] | None
) -> Verdict:
    """The worst finding."""
    model, draft, engine = plan.model, plan.manifest, plan.options.engine
    split = engine.stock_outcome(contexts)
    found = stock_findings(engine, model, draft, contexts, scalars or {})
    worst = max((split, *(each.verdict for each in found)), key=lambda each: each.severity)
    if worst.outcome != "right":
        return worst
    if scalars is not None:
        return Verdict("right", f"{split.reason}, and no fault was found in the configs or scales")
    unread = "the values"
    if engine.stock_outcome(contexts, frozenset({"untied"})) != split:
        unread += ", such as whether gate and up share their global scales"
    read = f"no fault was found in the configs or headers. Only `shard` reads {unread}"
    return Verdict("right", f"{split.reason}, and {read}")
