"""`shard`: a checkpoint to one folder of kernel-ready tensors for each rank."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moeconv.checkpoint.model import read_model
from moeconv.checks.report import Report
from moeconv.checks.source_files import check_source_files
from moeconv.convert.drafts import without_drafts
from moeconv.convert.options import (
    DEFAULT_BACKEND,
    DEFAULT_ENGINE,
    DEFAULT_SOURCE,
    ForRelease,
    Options,
)
from moeconv.convert.outputs import FolderOutput, Output
from moeconv.convert.planning import make_plan, output_place
from moeconv.convert.prescan import prescan
from moeconv.convert.resume.file_versions import source_versions
from moeconv.convert.resume.finished import other_ep
from moeconv.convert.resume.work import Work
from moeconv.convert.run import Run, start_workers
from moeconv.convert.shard_store import open_checkpoint
from moeconv.convert.verdict import Launched
from moeconv.convert.workers import launched, sharing
from moeconv.engines.servability import printed_switches
from moeconv.engines.serving import SHARDS_VARIABLE, quoted, serve_command
from moeconv.errors import system_errors
from moeconv.launch.reading import LaunchInput
from moeconv.runtime.progress import log, warn
from moeconv.runtime.spans import select
from moeconv.runtime.workers import worker_count
from moeconv.shards.manifest import Manifest
from moeconv.shards.reading import Shards
from moeconv.stores.open import store_class
from moeconv.stores.paths import Location, is_bucket_url

if TYPE_CHECKING:
    from moeconv.api.push import Pushed


@dataclass(frozen=True)
class Sharded(ForRelease):
    path: Path | str  # a folder, or the URL of a bucket's prefix
    manifest: Manifest
    bytes_written: int  # by this run: 0 if nothing had to be converted
    warnings: list[str]
    report: Report | None = None  # of the sampled check, if this run made one
    refreshed: list[str] = field(default_factory=list)  # a finished output's small files
    pushed: "Pushed | None" = None
    launch: Launched | None = None
    _switches: Sequence[str] = ()  # that the command needs for this model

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
        return {
            **self.manifest.to_json(),
            "output": str(self.path),
            "bytes_written": self.bytes_written,
            "refreshed": self.refreshed,
            "warnings": self.warnings,
            "report": self.report and self.report.to_json(),
            "serve_command": self.serve_command,
            "standalone_command": self.standalone_command,
            **{each.name: getattr(self, each.name) for each in fields(ForRelease)},
            "launch": self.launch and asdict(self.launch),
            "pushed": self.pushed and self.pushed.to_json(),
        }


@system_errors()
def shard(
    source: Location = DEFAULT_SOURCE,
    out: Location | None = None,
    *,
    tp: int | None = None,
    dp: int | None = None,
    ep: int | None = None,
    backend: str = DEFAULT_BACKEND,
    arch: str | None = None,
    engine: str = DEFAULT_ENGINE,
    engine_version: str | None = None,
    revision: str | None = None,
    ranks: str | int | Iterable[int] | None = None,
    workers: int | None = None,
    verify: bool = True,
    allow_lossy: bool = False,
    strict: bool = False,
    overwrite: bool = False,
    align: int = 1,
    align_hidden: int = 1,
    activation: str | None = None,
    push: str | None = None,
    ray: str | None = None,
    gpu: str | None = None,
    launch: LaunchInput | None = None,
    allow: Iterable[str] = (),
) -> Sharded:
    """Convert a checkpoint to kernel-ready shards, check a sample, and write the manifest last.

    An unfinished run of the same conversion is resumed.

    Args:
        source: A checkpoint's folder, bucket URL or Hub id. Shards are resharded, and keep their
            backend, architecture, engine and activation unless others are given.
        out: The folder or the bucket URL to write; by default `<name>-<backend>-tp<N>`.
        tp: The engine's tensor-parallel size.
        dp: Its data-parallel size. There are `tp * dp` ranks.
        ep: Its expert-parallel size, which divides the ranks. Alone, it is also their number.
        backend: The kernel family, by its own name or an engine's, or "portable". By default the
            first that takes the model, on `gpu` or `arch` if one is given.
        arch: The GPU's architecture, such as "sm90"; by default sm100, or the target's only one.
        engine: "vllm" or "sglang".
        engine_version: Its release, such as "0.31.0". By default the tag of the engine's image in
            `launch`, or else the installed release, or else the newest that moeconv knows.
        revision: A branch, tag or commit of a Hub id.
        ranks: Only these, as numbers or as in "0,2-5". A later run can add the others.
        workers: How many layers are converted at once; by default, one for each core.
        verify: Whether to end with a check of a sample of experts.
        allow_lossy: Allow transforms that change values. Their error is measured and recorded.
        strict: Raise `Refusal` on any warning.
        overwrite: Replace an output of another conversion.
        align: Raise the alignment of a rank's intermediate size to this.
        align_hidden: The same for the hidden size.
        activation: The experts' activation, such as "swiglu", if the config does not give it.
        push: A Hub repository to upload the shards to.
        ray: The address of a Ray cluster to convert on.
        gpu: A card, such as "H200". It sets `arch`.
        launch: A vLLM, SGLang or Dynamo command, as text or a list of words, or a Kubernetes
            manifest; "@FILE" and "-" read one. It is parsed and never run. With `gpu`, it gives
            the engine, the sizes and the backend; and the source, if that is left out.
        allow: Codes of refusals to let through, of those that rest on a heuristic.
    """
    options = Options.of(
        source, revision, (tp, dp, ep), backend, arch, engine, gpu, launch, allow, engine_version
    )
    options = replace(options, align=align, align_hidden=align_hidden, activation=activation)
    workers = worker_count(workers)
    if ranks is not None:  # refused before a slow source, such as the Hub, is opened
        ranks = select(ranks, options.parallel.ranks, "rank")
    model = read_model(open_checkpoint(options.source, options.revision, workers))
    options, file_versions = sharing(model, options), source_versions(model)
    allowed = check_source_files(model, options.allow)
    sent = out is not None and is_bucket_url(out)
    with start_workers(model, options.parallel.ranks, workers, ray, sent) as pool:
        plan = make_plan(model, options)
        suffix = f"{plan.manifest.backend}-tp{plan.manifest.tp}"
        folder = output_place(model.store, out, suffix)
        held = _held(folder) if (launch or plan.manifest.drafts) and not overwrite else None
        if held and launch and ranks is None and (kept := other_ep(held, plan.manifest)):
            log.info("%s holds shards for %s, which serve any EP size.", folder, kept.flags)
            plan = make_plan(model, replace(options, parallel=kept))
        if held and "draft" in held.passed_through.values():  # as an earlier release wrote it
            plan = without_drafts(plan)
        count = plan.options.parallel.ranks
        chosen = select(range(count) if ranks is None else ranks, count, "rank")
        plan = prescan(plan, allow_lossy, workers, allowed)
        work = Work(plan, workers, sent)
        work.require_readable_manifest()
        verdict = launched(plan, folder, {p: each.scalars for p, each in plan.sharders.items()})
        warn([*model.left_out, *plan.manifest.warnings], strict)
        if push:
            from moeconv.api.push import preflight

            preflight(push, plan.manifest, work.small, options.allow)  # before hours of work
        output = _open_output(folder, work, overwrite)
        run = Run(work, pool, output, file_versions, chosen, verify, strict, overwrite, ray)
        manifest, pushed = run.finish(), None
    if push:
        from moeconv.api.push import push as upload

        pushed = upload(folder, push, workers=workers, allow=options.allow)
        if verdict and verdict.serve_command != verdict.standalone_command:
            kept_at = f"{pushed.repo}@{pushed.commit}" if pushed.commit else pushed.url
            note = f"To serve the pushed copy, set {SHARDS_VARIABLE}={quoted(kept_at)}."
            verdict = replace(verdict, notes=[*verdict.notes, note])
    warnings = [*model.left_out, *manifest.warnings]
    return Sharded(
        folder,
        manifest,
        run.bytes_written,
        warnings,
        run.report,
        run.refreshed,
        pushed,
        verdict,
        printed_switches(options.engine, manifest, model, options.arch),
        **options.release,
    )


def _held(out: Path | str) -> Manifest | None:
    there = store_class(out).shows_manifest(str(out), None, None)
    return Shards.open(out).manifest if there else None


def _open_output(out: Path | str, work: Work, overwrite: bool) -> Output:
    if isinstance(out, Path):
        return FolderOutput(out, work, overwrite)
    from moeconv.convert.to_bucket import ToBucket  # which loads the client

    return ToBucket(out, work, overwrite)
