"""What a conversion will do, decided from headers alone."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.families.family import Stacking
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.guards.warnings import (
    doubtful_activation,
    source_problems,
    source_warnings,
    unknown_activation,
    unlike,
)
from moeconv.checkpoint.model import Model
from moeconv.convert.copies import Copy
from moeconv.convert.draft import Served, as_served, common_alignment, unquantized_layers
from moeconv.convert.shard_store import ShardStore
from moeconv.convert.target_choice import Request, candidates, layer_spec, resolve, stored_arch
from moeconv.engines.serving import ENGINES
from moeconv.errors import Refusal, let_through
from moeconv.io import limits
from moeconv.parallel import ParallelConfig
from moeconv.shards.lossy_record import inherited_steps
from moeconv.shards.manifest import FORMAT_VERSION, Manifest, Source
from moeconv.shards.repairs import repair_warnings
from moeconv.stores.paths import Location, real_path, user_path
from moeconv.stores.store import Folder, Store

_COSTLY_PADDING = 0.25


@dataclass(frozen=True)
class Plan:
    model: Model
    request: Request
    manifest: Manifest  # a draft: it lacks the files, and all that needs the tensors' values
    config: Config  # as the output will have it
    common: list[Copy]


def draft_manifest(model: Model, request: Request, parallel: ParallelConfig) -> Manifest:
    model.require_experts()
    request = resolve(model, request)
    layers = {p: layer_spec(model, layer, request, parallel) for p, layer in model.layers.items()}
    if parallel.ranks * len(layers) > limits.RANK_LAYERS:
        raise Refusal(
            f"Ranks x layers passes the limit of {limits.RANK_LAYERS:,}.",
            "Use fewer ranks.",
            code="over_limit",
        )
    for prefix, spec in layers.items():
        if parallel.ep > spec.experts:
            raise Refusal(
                f"--ep {parallel.ep} exceeds the {spec.experts} experts of {prefix}.",
                f"Give an --ep of {spec.experts} or less.",
                code="bad_option",
            )
        if (
            parallel.moe_tp * spec.rank_intermediate * spec.padded_hidden
            > limits.PADDED_MATRIX_VALUES
        ):
            raise Refusal(
                f"Padded, a matrix of {prefix} would pass the limit of "
                f"{limits.PADDED_MATRIX_VALUES:,} weights.",
                "Lower --tp or the alignment.",
                code="over_limit",
            )
    model_type = next(iter(model.config.model_types), None)
    return Manifest(
        format_version=FORMAT_VERSION,
        backend=request.backend,
        arch=stored_arch(request),
        engine=request.engine,
        tp=parallel.tp,
        dp=parallel.dp,
        moe_tp=parallel.moe_tp,
        moe_ep=parallel.ep,
        source=Source(model.store.id, model.store.commit, "", model_type),
        layers=layers,
        activation_override=request.activation,
        passed_through=model.passed_through,
        stacking=model.stacking or Stacking(),
    )


# What one request would give: its draft, and what an engine meets there.
Attempt = Callable[[Model, Request, ParallelConfig], tuple[Manifest, Served]]


def _as_shards(model: Model, request: Request, parallel: ParallelConfig) -> tuple[Manifest, Served]:
    manifest = draft_manifest(model, request, parallel)
    return manifest, as_served(model, manifest, request)


def make_plan(
    model: Model, request: Request, parallel: ParallelConfig, attempt: Attempt = _as_shards
) -> Plan:
    """Refuses an output that the engine cannot serve, unless its backend was named."""
    plan = preview_plan(model, request, parallel, attempt)
    if is_refused(plan):
        raise Refusal(
            f"The engine could not serve the output. {plan.manifest.unservable}",
            f"To write it all the same, give --backend {plan.manifest.backend}: moeconv.load_rank "
            "needs no engine.",
            code="unservable",
        )
    return plan


def is_refused(plan: Plan) -> bool:
    """A launch command has a refusal of its own, whatever the backend."""
    request = plan.request
    return (
        bool(plan.manifest.unservable) and request.chosen_by != "user" and not request.engine_args
    )


def preview_plan(
    model: Model, request: Request, parallel: ParallelConfig, attempt: Attempt = _as_shards
) -> Plan:
    inherited = inherited_allowances(model.store)
    request = dataclasses.replace(request, allow=request.allow | inherited)
    allowed = let_through(source_problems(model), request.allow)
    request, manifest, served = _first_that_serves(model, request, parallel, attempt)
    problems = list(served.problems)
    if manifest.kernel_ready and request.activation is None:
        problems += filter(None, (doubtful_activation(model, layer) for layer in unlike(model)))
    manifest = dataclasses.replace(
        manifest,
        widened={
            copy.entry.name: copy.segments
            for copy in sorted(served.common, key=lambda c: c.entry.name)
            if copy.resized
        },
        lossy=inherited_steps(model.store),
        unservable=served.unservable,
        allowed=sorted({*inherited, *allowed, *let_through(problems, request.allow)}),
        repairs=served.repairs,
    )
    manifest = dataclasses.replace(manifest, warnings=_warnings(model, request, manifest))
    return Plan(model, request, manifest, served.config, served.common)


def inherited_allowances(store: Store) -> frozenset[str]:
    """What was let through for shards stays true of all that is made of them."""
    return frozenset(store.output.manifest.allowed if isinstance(store, ShardStore) else ())


def _first_that_serves(
    model: Model, request: Request, parallel: ParallelConfig, attempt: Attempt
) -> tuple[Request, Manifest, Served]:
    """If none does: the first, with the reason of the last, which no other backend would mend."""
    first = resolve(model, request)
    manifest, served = attempt(model, first, parallel)
    if not served.unservable or first.chosen_by == "user" or first.engine_args:
        return first, manifest, served
    reason = served.unservable
    for other in _fallbacks(model, request, parallel):
        with suppress(Refusal):  # as when the padding would pass a limit
            its_manifest, its_served = attempt(model, other, parallel)
            if not its_served.unservable:
                return other, its_manifest, its_served
            reason = its_served.unservable
    return first, manifest, dataclasses.replace(served, unservable=reason)


def _fallbacks(model: Model, request: Request, parallel: ParallelConfig) -> Iterator[Request]:
    """Each backend that the engine runs: as asked, then at an alignment that suits every layer."""
    for candidate in candidates(model, request):
        known = ENGINES[candidate.engine].bindings
        pairs = [(known.get((candidate.backend, x.format.name)), x) for x in model.layers.values()]
        sizes = [b.gated_alignment if x.gated else b.ungated_alignment for b, x in pairs if b]
        if len(sizes) < len(pairs):
            continue
        yield candidate
        if candidate.align == 1:
            with suppress(Refusal):
                own = common_alignment(draft_manifest(model, candidate, parallel))
                yield dataclasses.replace(candidate, align=math.lcm(own, *sizes))


def padding_of(manifest: Manifest) -> float:
    """How much the padding of the intermediate size adds to the experts."""
    specs = manifest.layers.values()
    stored = sum(spec.experts * manifest.moe_tp * spec.rank_intermediate for spec in specs)
    return stored / sum(spec.experts * spec.intermediate for spec in specs) - 1


def empty_ranks(manifest: Manifest) -> int:
    parallel, specs = manifest.parallel, set(manifest.layers.values())
    return sum(any(not parallel.columns(r, spec) for spec in specs) for r in range(parallel.ranks))


def _warnings(model: Model, request: Request, manifest: Manifest) -> list[str]:
    warnings = source_warnings(model, request.activation) + unquantized_layers(model, request)
    if isinstance(model.store, ShardStore):  # those repairs cannot be found again
        warnings += repair_warnings(old := model.store.output.manifest, old.changes)
    if model.family is UNKNOWN and request.activation is None and manifest.kernel_ready:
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
    if empty or padding > _COSTLY_PADDING:
        cost = f"Padding adds {padding:.0%} to the experts"
        cost += f", and {empty} of {manifest.parallel.ranks} ranks are empty." if empty else "."
        cost += f" {_cheaper(model, request, manifest)}"
        if not (manifest.kernel_ready or request.engine_args or request.align > 1):
            cost += " This padding suits every kernel; with --launch it may be less."
        warnings.append(cost)
    return list(dict.fromkeys([*warnings, *filter(None, [manifest.unservable])]))


def _cheaper(model: Model, request: Request, manifest: Manifest) -> str:
    parallel, fewest = manifest.parallel, min(spec.experts for spec in manifest.layers.values())
    costs = {
        ep: padding_of(draft_manifest(model, request, ParallelConfig(parallel.tp, parallel.dp, ep)))
        for ep in range(1, min(parallel.ranks, fewest) + 1)
        if parallel.ranks % ep == 0
        and (ep in (1, parallel.ranks) or ENGINES[manifest.engine].mixes_tp_and_ep)
    }
    best = min(costs, key=lambda ep: costs[ep])
    if costs[best] >= padding_of(manifest):
        return "No --ep costs less on this many ranks."
    flags = f"--ep {best}"
    if request.engine_args:  # in the words of the launch command
        other = ParallelConfig(parallel.tp, parallel.dp, best)
        engine = ENGINES[manifest.engine]
        sizes = engine.parallel_arguments(ParallelConfig(parallel.tp, parallel.dp, 1))
        flags = " ".join(engine.parallel_arguments(other)[len(sizes) :])
    # Another command may get a smaller alignment.
    bound = "at most " if request.engine_args and costs[best] else ""
    return f"With {flags} it would add {bound}{costs[best]:.0%}."


def output_folder(store: Store, out: Location | None, suffix: str) -> Path:
    """By default `<name>-<suffix>`, here or, if this is the source's folder, beside it."""
    source = store.path if isinstance(store, Folder | ShardStore) else None
    name = Path(store.id or source or "").name
    if isinstance(store, ShardStore):
        name = name.removesuffix(f"-{store.output.manifest.backend}-tp{store.output.manifest.tp}")
    beside = source.parent if source and Path.cwd().is_relative_to(source) else Path()
    folder = beside / f"{name}-{suffix}" if out is None else user_path(out)
    if source and real_path(folder).is_relative_to(source):
        raise Refusal(
            f"{folder} is inside the source, which is only ever read.",
            "Give another -o.",
            code="bad_option",
        )
    return folder
