"""`plan`: what `shard` would do and cost, or the TP and EP sizes and backends to choose from."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.guards.warnings import source_problems, source_warnings
from moeconv.checkpoint.model import Model, read_model
from moeconv.checks.source_files import check_source_files
from moeconv.convert.draft import as_served
from moeconv.convert.planning import (
    draft_manifest,
    empty_ranks,
    inherited_allowances,
    is_refused,
    output_folder,
    padding_of,
    preview_plan,
)
from moeconv.convert.resume.work import small_files
from moeconv.convert.target_choice import (
    DEFAULT_BACKEND,
    DEFAULT_ENGINE,
    DEFAULT_SOURCE,
    Request,
    resolve,
    target_flags,
    workable,
)
from moeconv.convert.write import shared_files
from moeconv.convert.write_layer import rank_files
from moeconv.engines.layer_context import EngineArgs
from moeconv.engines.servability import layer_contexts
from moeconv.engines.serving import serve_command
from moeconv.errors import Refusal, allowed_codes, let_through, system_errors
from moeconv.io.header import file_size
from moeconv.io.jsonfile import paused_collector
from moeconv.launch.rewrite import Asked, Launched
from moeconv.parallel import ParallelConfig
from moeconv.runtime.progress import warn
from moeconv.shards.manifest import Manifest
from moeconv.stores.open import open_checkpoint
from moeconv.stores.paths import Location
from moeconv.targets.gpus import ANY_ARCH, find_gpu, usual_gpu

_RANKS = (1, 2, 4, 8, 16)
_FOR_WEIGHTS = 2 / 3  # of a GPU's memory: the rest is for the KV cache and activations


@dataclass(frozen=True)
class PossibleStep:
    """A lossy transform of the target's. Only the values, not the headers, say if it is needed."""

    step: str
    reason: str
    layers: list[str]


@dataclass(frozen=True)
class Preview:
    manifest: Manifest  # a draft
    path: Path  # where `shard` would write
    rank_bytes: list[int]
    common_bytes: int  # of all that every rank has
    source_bytes: int
    lossy_steps: list[PossibleStep]
    warnings: list[str]
    launch: Launched | None = None

    @property
    def disk_bytes(self) -> int:
        return sum(self.rank_bytes) + self.common_bytes

    @property
    def serve_command(self) -> str | None:
        return (
            self.launch.serve_command
            if self.launch
            else serve_command(self.manifest, str(self.path))
        )

    def to_json(self) -> dict[str, Any]:
        known = ("backend", "arch", "engine", "tp", "dp", "moe_tp", "moe_ep", "layers", "ranks")
        draft = self.manifest.to_json()
        return {
            **{key: draft[key] for key in (*known, "passed_through", "unservable", "lossy")},
            **{key: draft[key] for key in ("allowed", "repairs")},
            "source": {"id": self.manifest.source.id, "commit": self.manifest.source.commit},
            "output": str(self.path),
            "padding": padding_of(self.manifest),
            "rank_bytes": self.rank_bytes,
            "common_bytes": self.common_bytes,
            "source_bytes": self.source_bytes,
            "disk_bytes": self.disk_bytes,
            "lossy_steps": [dataclasses.asdict(step) for step in self.lossy_steps],
            "warnings": self.warnings,
            "serve_command": self.serve_command,
            "launch": self.launch and dataclasses.asdict(self.launch),
        }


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

    @property
    def flags(self) -> str:
        sizes = ParallelConfig(self.tp, 1, self.ep).flags
        return f"{sizes} {target_flags(self.backend, self.arch)}"


@dataclass(frozen=True)
class Options:
    options: list[Option]
    recommended: Option
    warnings: list[str] = dataclasses.field(default_factory=list)  # of the source, at any size

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@system_errors()
@paused_collector()
def plan(
    source: Location = DEFAULT_SOURCE,
    out: Location | None = None,
    *,
    tp: int | None = None,
    dp: int | None = None,
    ep: int | None = None,
    backend: str | None = None,
    arch: str | None = None,
    engine: str = DEFAULT_ENGINE,
    revision: str | None = None,
    align: int = 1,
    align_hidden: int = 1,
    activation: str | None = None,
    gpu: str | None = None,
    launch: str | None = None,
    allow: Iterable[str] = (),
) -> Preview | Options:
    """From headers alone, what `shard` would do and cost.

    With `tp`, `dp`, `ep` or `launch` the result is a `Preview`; with none, a table of `Options`.

    Args:
        source: A checkpoint's folder or Hub id, or a folder of shards.
        out: The folder that `shard` would write, for the serve command.
        backend: As for `shard`; but `Options` has every backend unless one is given.
        gpu: A card, such as "H200". It sets `arch`, and the memory that `Options` sizes for.
        tp, dp, ep, arch, engine, revision, align, align_hidden, activation, launch, allow:
            As for `shard`.
    """
    request = Request(
        DEFAULT_BACKEND if backend is None else backend,
        arch,
        engine,
        align,
        align_hidden,
        activation,
        gpu,
        allowed_codes(allow),
    )
    asked = Asked.of(source, revision, (tp, dp, ep), request, launch)
    model = read_model(open_checkpoint(asked.source, asked.revision))
    check_source_files(model, request.allow)
    asked = asked.settled(model)
    request, parallel = asked.request, asked.parallel
    if (tp, dp, ep, launch) == (None, None, None, None):
        return _options(model, dataclasses.replace(request, engine_args=None), backend is None)
    planned = preview_plan(model, request, parallel)
    manifest = planned.manifest
    rank_bytes = [0] * parallel.ranks
    for _, files in rank_files(manifest, list(range(parallel.ranks))):
        for rank, own in files.items():
            rank_bytes[rank] += sum(map(file_size, own.values()))
    folder = output_folder(model.store, out, f"{manifest.backend}-tp{parallel.tp}")
    launched = asked.launched(model, folder, manifest)
    warnings = [*model.left_out, *manifest.warnings]
    if is_refused(planned):
        warnings.append(f"`shard` writes these only if it is given --backend {manifest.backend}.")
    warn(warnings)
    return Preview(
        manifest,
        folder,
        rank_bytes,
        sum(file.nbytes for file in (shared_files(planned) | small_files(planned)).values()),
        sum(entry.nbytes for entry in model.weights.tensors.values()),
        _possible_steps(manifest),
        warnings,
        launched,
    )


def _possible_steps(manifest: Manifest) -> list[PossibleStep]:
    steps: dict[str, PossibleStep] = {}
    for prefix, spec in manifest.layers.items():
        for step in manifest.target(prefix).transforms_for(spec):
            if step.lossy:
                steps.setdefault(step.name, PossibleStep(step.name, step.reason, [])).layers.append(
                    prefix
                )
    return list(steps.values())


def _options(model: Model, request: Request, any_backend: bool) -> Options:
    allow = request.allow | inherited_allowances(model.store)
    request = dataclasses.replace(request.with_arch(), allow=allow)
    let_through(source_problems(model), allow)
    pairs = [
        (backend, arch)
        for backend, arch in workable(model, request)
        if (any_backend or backend == request.backend)
        and (arch == ANY_ARCH or request.arch in (None, arch))
    ]
    if not pairs:
        resolve(model, request)  # which says why there are none
    warn(warnings := [*model.left_out, *source_warnings(model, request.activation)])
    fewest = min(layer.experts for layer in model.layers.values())
    sizes = [ParallelConfig(n, 1, ep) for n in _RANKS for ep in sorted({1, n}) if ep <= fewest]
    options, refusals = [], []
    for backend, arch in pairs:
        asked = dataclasses.replace(request, backend=backend, arch=arch, gpu=None, chosen_by="user")
        try:
            options += [
                _option(model, draft_manifest(model, asked, size), request) for size in sizes
            ]
        except Refusal as error:  # such as an --align that suits only other backends
            refusals.append(error)
    if not options:
        raise refusals[0]
    rest = sum(entry.nbytes for entry in model.common)
    sure = model.family is not UNKNOWN or request.activation is not None  # else portable is safer

    def cost(option: Option) -> tuple[float, ...]:
        gpu = find_gpu(request.gpu) if request.gpu else usual_gpu(request.arch or option.arch)
        excess = max(0, option.rank_bytes + rest / option.tp - _FOR_WEIGHTS * gpu.memory_gb * 1e9)
        # Portable shards are smaller by their scalars alone, which must not decide.
        flaws = not option.servable, (option.arch == ANY_ARCH) == sure, option.may_be_lossy
        return round(excess / 1e9) + (excess > 0), *flaws, option.tp, option.padding

    return Options(options, min(options, key=cost), warnings)


def _option(model: Model, manifest: Manifest, request: Request) -> Option:
    parallel, specs = manifest.parallel, manifest.layers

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
        bool(_possible_steps(manifest)),
        as_served(model, manifest, request).unservable is None,
    )
