"""`shard`: a checkpoint to one folder of kernel-ready tensors for each rank."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moeconv.checkpoint.model import read_model
from moeconv.checks.checksums import check_unlisted
from moeconv.checks.report import Report
from moeconv.checks.source_files import check_source_files
from moeconv.convert.planning import make_plan, output_folder
from moeconv.convert.prescan import prescan
from moeconv.convert.resume.file_versions import source_versions
from moeconv.convert.resume.finished import other_ep, outdated_files, require_same
from moeconv.convert.resume.source_digest import sample_experts
from moeconv.convert.resume.work import Work
from moeconv.convert.run import Job, Run
from moeconv.convert.target_choice import DEFAULT_BACKEND, DEFAULT_ENGINE, DEFAULT_SOURCE, Request
from moeconv.engines.serving import serve_command
from moeconv.errors import CheckFailed, abbreviate, allowed_codes, system_errors
from moeconv.launch.rewrite import Asked, Launched
from moeconv.runtime.progress import log, warn
from moeconv.runtime.spans import select, to_spans
from moeconv.runtime.workers import worker_count
from moeconv.shards.joining import rank_manifests
from moeconv.shards.manifest import MANIFEST, Manifest
from moeconv.shards.partial import unchecked_ranks
from moeconv.shards.reading import Shards
from moeconv.shards.workspace import WORK, claim
from moeconv.stores.open import open_checkpoint
from moeconv.stores.paths import Location
from moeconv.stores.store import Folder

if TYPE_CHECKING:
    from moeconv.api.push import Pushed


@dataclass(frozen=True)
class Sharded:
    path: Path
    manifest: Manifest
    bytes_written: int  # by this run: 0 if nothing had to be converted
    warnings: list[str]
    report: Report | None = None  # of the sampled check, if this run made one
    refreshed: list[str] = field(default_factory=list)  # a finished output's small files
    pushed: "Pushed | None" = None
    launch: Launched | None = None

    @property
    def serve_command(self) -> str | None:
        return (
            self.launch.serve_command
            if self.launch
            else serve_command(self.manifest, str(self.path))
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
            "launch": self.launch and dataclasses.asdict(self.launch),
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
    launch: str | None = None,
    allow: Iterable[str] = (),
) -> Sharded:
    """Convert a checkpoint to kernel-ready shards, check a sample, and write the manifest last.

    An unfinished run of the same conversion is resumed.

    Args:
        source: A checkpoint's folder or Hub id. A folder of shards is resharded, and keeps its
            backend, architecture, engine and activation unless others are given.
        out: The folder to write; by default `<name>-<backend>-tp<N>`.
        tp: The engine's tensor-parallel size.
        dp: Its data-parallel size. There are `tp * dp` ranks.
        ep: Its expert-parallel size, which divides the ranks. Alone, it is also their number.
        backend: The kernel family, by its own name or an engine's, or "portable". By default the
            first that takes the model, on `gpu` or `arch` if one is given.
        arch: The GPU's architecture, such as "sm90"; by default sm100, or the target's only one.
        engine: "vllm" or "sglang".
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
        launch: A `vllm serve` or SGLang command, which is parsed and never run. With `gpu`, it
            gives the engine, the sizes and the backend; and the source, if that is left out.
        allow: Codes of refusals to let through, of those that rest on a heuristic.
    """
    request = Request(
        backend, arch, engine, align, align_hidden, activation, gpu, allowed_codes(allow)
    )
    asked, workers = (
        Asked.of(source, revision, (tp, dp, ep), request, launch),
        worker_count(workers),
    )
    if ranks is not None:  # refused before a slow source, such as the Hub, is opened
        ranks = select(ranks, asked.parallel.ranks, "rank")
    model = read_model(store := open_checkpoint(asked.source, asked.revision, workers))
    asked = asked.settled(model)
    file_versions, notes = source_versions(model), model.left_out
    allowed = check_source_files(model, request.allow)
    plan = make_plan(model, asked.request, asked.parallel)
    folder = output_folder(store, out, f"{plan.manifest.backend}-tp{plan.manifest.tp}")
    if launch and ranks is None and not overwrite and (kept := other_ep(folder, plan.manifest)):
        log.info("%s holds shards for %s, which serve any EP size.", folder, kept.flags)
        plan = make_plan(model, asked.request, kept)
    parallel = plan.manifest.parallel
    chosen = select(range(parallel.ranks) if ranks is None else ranks, parallel.ranks, "rank")
    scan = prescan(plan, allow_lossy)
    identity = scan.manifest.source
    if parallel.ep > 1 and not identity.commit:
        identity = dataclasses.replace(identity, samples=sample_experts(model, workers))
    allowed = sorted({*allowed, *scan.manifest.allowed})
    draft = dataclasses.replace(scan.manifest, source=identity, allowed=allowed)
    work = Work(plan, scan := dataclasses.replace(scan, manifest=draft), workers)
    work.require_readable_manifest()
    scalars = {prefix: sharder.scalars for prefix, sharder in scan.sharders.items()}
    launched = asked.launched(model, folder, scan.manifest, scalars)
    warn([*notes, *scan.manifest.warnings], strict)
    if push:
        from moeconv.api.push import preflight

        preflight(push, scan.manifest, work.small, request.allow)  # before hours of conversion
    job = Job(work, file_versions, chosen, strict, overwrite, ray)
    result = _finish(job, folder, verify)
    result = dataclasses.replace(result, warnings=[*notes, *result.warnings], launch=launched)
    if push:
        from moeconv.api.push import push as upload

        result = dataclasses.replace(
            result, pushed=upload(folder, push, workers=workers, allow=request.allow)
        )
    return result


def _finish(job: Job, folder: Path, verify: bool) -> Sharded:
    """Write and check whatever the folder lacks."""
    ranks, overwrite, draft = job.ranks, job.overwrite, job.work.scan.manifest
    earlier, outdated = _finished(job, folder)
    if earlier and not outdated and _nothing_to_do(folder, earlier, ranks, verify):
        warn([w for w in earlier.warnings if w not in draft.warnings], job.strict)
        result = Sharded(folder, earlier, 0, earlier.warnings)
    else:
        only = to_spans(ranks) if len(ranks) < draft.parallel.ranks else None
        with claim(folder, only, alone=overwrite) as workspace:
            if not overwrite and earlier != workspace.manifest():  # written before we held the lock
                earlier, outdated = _finished(job, folder)
            run = Run(**vars(job), workspace=workspace, earlier=earlier)
            manifest, report = run.convert(verify)
        if outdated:
            log.info("Brought up to date with the source: %s.", abbreviate(outdated))
        result = Sharded(folder, manifest, run.bytes_written, manifest.warnings, report, outdated)
    # Not even --overwrite removes a file that moeconv did not write.
    if (earlier or overwrite) and (others := check_unlisted(Folder(folder), result.manifest.files)):
        raise CheckFailed(others[0].message, code="damaged_output")
    return result


def _finished(job: Job, folder: Path) -> tuple[Manifest | None, list[str]]:
    """A finished output of this conversion, and its outdated files. Any other is refused."""
    if job.overwrite or not (folder / MANIFEST).exists():
        return None, []
    output = Shards.open(folder)
    require_same(output, job.work, job.ranks)
    return output.manifest, outdated_files(output, job.work)


def _nothing_to_do(folder: Path, earlier: Manifest, ranks: list[int], verify: bool) -> bool:
    done = set(earlier.present_ranks) - set(unchecked_ranks(earlier) if verify else ())
    untidy = (folder / WORK).exists() or (not earlier.absent_ranks and rank_manifests(folder))
    return set(ranks) <= done and not untidy
