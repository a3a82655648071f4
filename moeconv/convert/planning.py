"""What a conversion will do, decided from headers alone."""

from dataclasses import replace
from pathlib import Path

from moeconv.checkpoint.experts.scalars import read_scalars
from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.guards.warnings import (
    doubtful_activation,
    source_problems,
    source_warnings,
    unknown_activation,
    unlike,
)
from moeconv.checkpoint.model import Model
from moeconv.convert.draft import Plan, draft_manifest, empty_ranks, padding_of
from moeconv.convert.drafts import with_drafts, without_doubtful_drafts
from moeconv.convert.options import Options
from moeconv.convert.shard_store import source_shards
from moeconv.convert.target_choice import choose
from moeconv.engines.configs.agreement import agreement
from moeconv.engines.configs.repairs import EXCLUDE_EXPERTS
from moeconv.errors import Refusal, let_through
from moeconv.io import limits
from moeconv.parallel import ParallelConfig
from moeconv.shards.manifest import Manifest
from moeconv.shards.records import inherited_steps
from moeconv.shards.repairs import possible_transforms, repair_warnings
from moeconv.stores.paths import Location, real_path, user_path, user_place
from moeconv.stores.store import Store

_COSTLY_PADDING = 0.25


def make_plan(model: Model, options: Options) -> Plan:
    """Refuses an output that the engine cannot serve, unless its backend was named."""
    plan = _exact(preview_plan(model, options), options)
    if is_refused(plan):
        raise Refusal(
            f"The engine could not serve the output. {plan.problem}",
            f"To write it all the same, give --backend {plan.manifest.backend}: moeconv.load_rank "
            "needs no engine.",
            code="unservable",
        )
    return without_doubtful_drafts(plan)


def _exact(plan: Plan, options: Options) -> Plan:
    """Unequal gate and up scales, which headers do not show, call for a kernel that keeps both."""
    model = plan.model
    if plan.manifest.kernel_ready or not _may_lose(plan.manifest):
        return plan
    padded = preview_plan(model, options, as_stock=False)
    if padded.problem or _may_lose(padded.manifest):
        return plan
    scalars = (read_scalars(model.store, layer) for layer in model.layers.values())
    scales = (scale for each in scalars for scale in each.global_scale.values())
    return padded if any((scale != scale[:, :1]).any() for scale in scales) else plan


def _may_lose(manifest: Manifest) -> bool:
    return any(step.lossy for step in possible_transforms(manifest))


def is_refused(plan: Plan) -> bool:
    """A launch command has a refusal of its own, whatever the backend."""
    return bool(plan.problem) and plan.options.chosen_by != "user" and not plan.options.launch


def preview_plan(model: Model, options: Options, as_stock: bool = True) -> Plan:
    options, allowed = check_source(model, options)
    _require_sizes(model, options.parallel)
    plan = choose(model, options, as_stock)
    problems = list(agreement(options.engine, model, options.engine_args).problems)
    if plan.manifest.kernel_ready and options.activation is None:
        problems += filter(None, (doubtful_activation(model, layer) for layer in unlike(model)))
    manifest = replace(
        plan.manifest,
        widened={
            copy.entry.name: copy.segments
            for copy in sorted(plan.common, key=lambda c: c.entry.name)
            if copy.resized
        },
        lossy=inherited_steps(model.store),
        unservable=str(plan.problem) if plan.problem else None,
        allowed=sorted({*allowed, *let_through(problems, options.allow)}),
    )
    manifest = replace(manifest, warnings=_warnings(model, plan.options, manifest))
    return with_drafts(replace(plan, manifest=manifest))


def check_source(model: Model, options: Options) -> tuple[Options, list[str]]:
    """Refuses what no target would mend, and gives the codes that are let through.

    What was let through for shards stays true of all that is made of them.
    """
    shards = source_shards(model.store)
    inherited = shards.manifest.allowed if shards else []
    options = replace(options, allow=options.allow.union(inherited))
    return options, [*inherited, *let_through(source_problems(model), options.allow)]


def _require_sizes(model: Model, parallel: ParallelConfig) -> None:
    if parallel.ranks * len(model.layers) > limits.RANK_LAYERS:
        raise Refusal(
            f"Ranks x layers passes the limit of {limits.RANK_LAYERS:,}.",
            "Use fewer ranks.",
            code="over_limit",
        )
    fewest = min(model.layers.values(), key=lambda layer: layer.experts)
    if parallel.ep > fewest.experts:
        raise Refusal(
            f"--ep {parallel.ep} exceeds the {fewest.experts} experts of {fewest.prefix}.",
            f"Give an --ep of {fewest.experts} or less.",
            code="bad_option",
        )


def _warnings(model: Model, options: Options, manifest: Manifest) -> list[str]:
    warnings = source_warnings(model, options.activation)
    warnings += [
        f"{repair.cause}. The output's config excludes them, so they take their full size."
        for repair in manifest.repairs
        if repair.step == EXCLUDE_EXPERTS.name
    ]
    if shards := source_shards(model.store):  # those repairs cannot be found again
        warnings += repair_warnings(shards.manifest, shards.manifest.changes)
    if model.family is UNKNOWN and options.activation is None and manifest.kernel_ready:
        prefix = next(iter(manifest.layers))
        taken = manifest.layers[prefix].activation
        limit = f" with limit {taken.limit:g}" if taken.limit else ""
        # No choice follows a setting that this one does not.
        advice = (
            ""
            if model.activations[prefix].unfollowed(taken)
            else "; if that is wrong, give --activation"
        )
        warnings.append(
            f"The model_type {str(manifest.source.model_type)[:60]!r} is unknown. Its activation "
            f"was taken from {model.config.name} as {taken.name}{limit}{advice}."
        )
    if unknown := [p for p, spec in manifest.layers.items() if not spec.activation.known]:
        warnings.append(unknown_activation(model, unknown[0]))
    padding, empty = padding_of(manifest), empty_ranks(manifest)
    as_stock = any(spec.engine_pads for spec in manifest.layers.values())
    if (empty or padding > _COSTLY_PADDING) and not as_stock:
        cost = f"Padding adds {padding:.0%} to the experts"
        cost += f", and {empty} of {manifest.parallel.ranks} ranks are empty." if empty else "."
        cost += f" {_cheaper(model, options, manifest)}"
        if not (manifest.kernel_ready or options.launch or options.align > 1):
            cost += " This padding suits every kernel; with --launch it may be less."
        warnings.append(cost)
    return list(dict.fromkeys([*warnings, *filter(None, [manifest.unservable])]))


def _cheaper(model: Model, options: Options, manifest: Manifest) -> str:
    parallel, fewest = manifest.parallel, min(spec.experts for spec in manifest.layers.values())
    costs = {
        ep: padding_of(draft_manifest(model, replace(options, parallel=replace(parallel, ep=ep))))
        for ep in range(1, min(parallel.ranks, fewest) + 1)
        if parallel.ranks % ep == 0
        and (ep in (1, parallel.ranks) or options.engine.mixes_tp_and_ep)
    }
    best = min(costs, key=lambda ep: costs[ep])
    if costs[best] >= padding_of(manifest):
        return "No --ep costs less on this many ranks."
    flags = f"--ep {best}"
    if options.launch:  # in the words of the launch command
        other, sizes = (
            options.engine.parallel_arguments(replace(parallel, ep=n)) for n in (best, 1)
        )
        flags = " ".join(other[len(sizes) :])
    # Another command may get a smaller alignment.
    bound = "at most " if options.launch and costs[best] else ""
    return f"With {flags} it would add {bound}{costs[best]:.0%}."


def output_place(store: Store, out: Location | None, suffix: str) -> Path | str:
    """A bucket's URL, or else `output_folder`."""
    place = None if out is None else user_place(out)
    return place if isinstance(place, str) else output_folder(store, place, suffix)


def output_folder(store: Store, out: Location | None, suffix: str) -> Path:
    """By default `<name>-<suffix>`, here or, if this is the source's folder, beside it."""
    source = store.path
    name = Path(store.id or source or store.label).name
    if shards := source_shards(store):
        name = name.removesuffix(f"-{shards.manifest.backend}-tp{shards.manifest.tp}")
    beside = source.parent if source and Path.cwd().is_relative_to(source) else Path()
    folder = beside / f"{name}-{suffix}" if out is None else user_path(out)
    if source and real_path(folder).is_relative_to(source):
        raise Refusal(
            f"{folder} is inside the source, which is only ever read.",
            "Give another -o.",
            code="bad_option",
        )
    return folder
