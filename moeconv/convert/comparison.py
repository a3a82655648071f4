"""The backends and the TP and EP sizes to choose from, and the one to recommend."""

import dataclasses
from dataclasses import dataclass, replace
from typing import Any

from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.guards.warnings import source_warnings
from moeconv.checkpoint.model import Model
from moeconv.convert.advice import named_choices, problems, target_flags, target_problem
from moeconv.convert.draft import draft_manifest, empty_ranks, padding_of
from moeconv.convert.options import ForRelease, Options
from moeconv.convert.planning import check_source
from moeconv.convert.target_choice import candidates
from moeconv.engines.layer_context import EngineArgs
from moeconv.engines.servability import layer_contexts
from moeconv.engines.sizing import expert_bytes, heads_problem, leaves_room, rank_weights
from moeconv.errors import Refusal
from moeconv.parallel import ParallelConfig
from moeconv.shards.repairs import possible_transforms
from moeconv.targets.gpus import ANY_ARCH, usual_gpu

_RANKS = (1, 2, 4, 8, 16)
_FOR_WEIGHTS = 2 / 3  # of a GPU's memory: the rest is for the KV cache and activations


@dataclass(frozen=True)
class Option:
    backend: str
    arch: str
    tp: int
    ep: int
    padding: float
    empty_ranks: int
    rank_bytes: int  # of the experts on the fullest rank
    engine_cuts_block: bool  # whether an even split of the source falls inside a scale block
    may_be_lossy: bool
    servable: bool
    problem: str | None = None  # why the engine cannot load it
    fits: bool = True  # whether the weights leave any of the card for a KV cache

    @property
    def flags(self) -> str:
        sizes = ParallelConfig(self.tp, 1, self.ep).flags
        return f"{sizes} {target_flags(self.backend, self.arch)}"


@dataclass(frozen=True)
class Comparison(ForRelease):
    options: list[Option]
    recommended: Option | None  # None unless one both loads and fits
    warnings: list[str] = dataclasses.field(default_factory=list)  # of the source, at any size

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def compare(model: Model, options: Options, any_backend: bool) -> Comparison:
    options, _ = check_source(model, replace(options, launch=None))
    choices = [
        replace(choice, arch=options.arch or choice.arch)
        for choice in named_choices(options)
        if (any_backend or choice.backend == options.backend)
        and (choice.arch == ANY_ARCH or options.arch in (None, choice.arch))
        and not target_problem(model, choice)
    ]
    if not choices:
        candidates(model, options)  # which says why there are none
    fewest = min(layer.experts for layer in model.layers.values())
    sizes = [ParallelConfig(n, 1, ep) for n in _RANKS for ep in sorted({1, n}) if ep <= fewest]
    rows, errors = [], []
    for choice in choices:
        try:
            rows += [_row(model, replace(choice, parallel=size)) for size in sizes]
        except Refusal as error:  # such as an --align that suits only other backends
            errors.append(error)
    if not rows:
        raise errors[0]
    rest = sum(entry.nbytes for entry in model.common)
    sure = model.family is not UNKNOWN or options.activation is not None  # else portable is safer

    def cost(option: Option) -> tuple[float, ...]:
        gpu = options.gpu or usual_gpu(options.arch or option.arch)
        excess = max(0, option.rank_bytes + rest / option.tp - _FOR_WEIGHTS * gpu.memory_gb * 1e9)
        # Portable shards are smaller by their scalars alone, which must not decide.
        flaws = (option.arch == ANY_ARCH) == sure, option.may_be_lossy
        tight = round(excess / 1e9) + (excess > 0)
        return bool(option.empty_ranks), tight, *flaws, option.tp, option.padding

    warnings = [*model.left_out, *source_warnings(model, options.activation)]
    best = min((row for row in rows if row.servable and row.fits), key=cost, default=None)
    return Comparison(rows, best, warnings, **options.release)


def _row(model: Model, choice: Options) -> Option:
    manifest, parallel = draft_manifest(model, choice), choice.parallel
    specs, gpu = manifest.layers, choice.gpu or usual_gpu(choice.arch or manifest.arch)
    heads = heads_problem(choice.engine, model, parallel.tp)
    problem = heads or next(iter(problems(model, choice)), None)
    return Option(
        manifest.backend,
        manifest.arch,
        parallel.tp,
        parallel.ep,
        padding_of(manifest),
        empty_ranks(manifest),
        sum(
            manifest.rank_tensors(p).nbytes(len(parallel.experts(0, spec)))
            for p, spec in specs.items()
        ),
        any(d.splits_block for d in layer_contexts(manifest, model, EngineArgs(parallel), None)),
        any(step.lossy for step in possible_transforms(manifest)),
        not problem,
        problem.cause if problem else None,
        leaves_room(rank_weights(model, expert_bytes(manifest), parallel), gpu),
    )
