"""`plan`: what `shard` would do and cost, or the TP and EP sizes and backends to choose from."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from moeconv.checkpoint.model import read_model
from moeconv.checks.preflight.command import Judgement, judge_sizes
from moeconv.checks.source_files import check_source_files
from moeconv.convert.comparison import Comparison, compare
from moeconv.convert.draft import padding_of
from moeconv.convert.node_bytes import node_bytes, node_ranks
from moeconv.convert.options import DEFAULT_ENGINE, DEFAULT_SOURCE, ForRelease, Options
from moeconv.convert.planning import is_refused, output_place, preview_plan
from moeconv.convert.resume.work import small_files
from moeconv.convert.shard_store import open_checkpoint
from moeconv.convert.verdict import Launched
from moeconv.convert.workers import launched, sharing
from moeconv.convert.write import shared_files
from moeconv.convert.write_layer import rank_files
from moeconv.engines.servability import printed_switches
from moeconv.engines.serving import serve_command
from moeconv.engines.sizing import expert_bytes
from moeconv.errors import system_errors
from moeconv.io.header import file_size
from moeconv.launch.reading import LaunchInput
from moeconv.runtime.progress import warn
from moeconv.shards.manifest import Manifest
from moeconv.stores.paths import Location


@dataclass(frozen=True)
class PossibleStep:
    """A lossy transform of the target's. Only the values, not the headers, say if it is needed."""

    step: str
    reason: str
    layers: list[str]


@dataclass(frozen=True)
class Preview(ForRelease):
    manifest: Manifest  # a draft
    path: Path | str  # where `shard` would write
    rank_bytes: list[int]
    common_bytes: int  # of all that every rank has
    source_bytes: int
    node_ranks: int
    node_bytes: int  # that a node of so many ranks reads, unless it drafts
    lossy_steps: list[PossibleStep]
    warnings: list[str]
    launch: Launched | None = None
    _switches: Sequence[str] = ()  # that the command needs for this model

    @property
    def disk_bytes(self) -> int:
        return sum(self.rank_bytes) + self.common_bytes

    @property
    def serve_command(self) -> str | None:
        return self.launch.serve_command if self.launch else self.standalone_command

    @property
    def standalone_command(self) -> str | None:
        """In which the output replaces the model."""
        if self.launch:
            return self.launch.standalone_command
        return serve_command(
            self.manifest, str(self.path), None, self.engine_version, self._switches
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
            "node_ranks": self.node_ranks,
            "node_bytes": self.node_bytes,
            "disk_bytes": self.disk_bytes,
            "lossy_steps": [asdict(step) for step in self.lossy_steps],
            "warnings": self.warnings,
            "serve_command": self.serve_command,
            "standalone_command": self.standalone_command,
            **{each.name: getattr(self, each.name) for each in fields(ForRelease)},
            "launch": self.launch and asdict(self.launch),
        }


@system_errors()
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
    engine_version: str | None = None,
    revision: str | None = None,
    align: int = 1,
    align_hidden: int = 1,
    activation: str | None = None,
    gpu: str | None = None,
    launch: LaunchInput | None = None,
    allow: Iterable[str] = (),
) -> Preview | Comparison:
    """From headers alone, what `shard` would do and cost.

    With `tp`, `dp`, `ep` or `launch` the result is a `Preview`; with none, a `Comparison`.

    Args:
        source: A checkpoint or shards: a folder, a bucket's URL or a Hub id.
        out: The folder or bucket URL that `shard` would write, for the serve command.
        backend: As for `shard`; but a `Comparison` has every backend unless one is given.
        gpu: A card, such as "H200". It sets `arch`, and the memory that a `Comparison` sizes for.
        tp, dp, ep, arch, engine, engine_version, launch: As for `shard`.
        revision, align, align_hidden, activation, allow: As for `shard`.
    """
    options = Options.of(
        source, revision, (tp, dp, ep), backend, arch, engine, gpu, launch, allow, engine_version
    )
    options = replace(options, align=align, align_hidden=align_hidden, activation=activation)
    model = read_model(open_checkpoint(options.source, options.revision))
    check_source_files(model, options.allow)
    if (tp, dp, ep, launch) == (None, None, None, None):
        comparison = compare(model, options.for_model(model), any_backend=not options.backend)
        warn(comparison.warnings)
        return comparison
    planned = preview_plan(model, sharing(model, options, required=False))
    manifest, parallel = planned.manifest, planned.options.parallel
    rank_bytes = [0] * parallel.ranks
    for _, files in rank_files(manifest, list(range(parallel.ranks))):
        for rank, own in files.items():
            rank_bytes[rank] += sum(map(file_size, own.values()))
    suffix = f"{manifest.backend}-tp{parallel.tp}"
    folder = output_place(model.store, out, suffix)
    verdict = launched(planned, folder)
    warnings = [*model.left_out, *manifest.warnings]
    if is_refused(planned):
        warnings.append(f"`shard` writes these only if it is given --backend {manifest.backend}.")
    if verdict:
        judge_sizes(sized := Judgement(), model, planned.options, expert_bytes(manifest))
        warnings += (*map(str, sized.problems), *sized.notes)
    warn(warnings)
    return Preview(
        manifest,
        folder,
        rank_bytes,
        sum(file.nbytes for file in (shared_files(planned) | small_files(planned)).values()),
        sum(entry.nbytes for entry in model.weights.tensors.values()),
        node_ranks(manifest),
        node_bytes(planned),
        _possible_steps(manifest),
        warnings,
        verdict,
        printed_switches(planned.options.engine, manifest, model, options.arch),
        **planned.options.release,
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
