"""`shard`: a checkpoint to one folder of kernel-ready tensors for each rank."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from moeconv import __version__
from moeconv.checkpoint.model import MANIFEST, Location, read_model
from moeconv.checks.report import Report
from moeconv.checks.subject import every_expert
from moeconv.checks.verify import check_sample, files_needed
from moeconv.cluster import run_on_ray
from moeconv.convert.earlier import remember_source, require_same, source_stamp
from moeconv.convert.files import RANKS_AT_ONCE, RankFiles, rank_files, shared_files, write_layer
from moeconv.convert.plan import Plan, make_plan, output_folder
from moeconv.convert.survey import Survey, survey
from moeconv.convert.targets import Request
from moeconv.engines.serving import serve_command
from moeconv.errors import Refusal, Unavailable, system_errors
from moeconv.partition import Degree
from moeconv.processes import run_in_parallel
from moeconv.progress import log, warn
from moeconv.shards.manifest import Manifest
from moeconv.shards.output import Output
from moeconv.shards.parts import with_files
from moeconv.shards.repairs import repair_warnings
from moeconv.shards.site import Site
from moeconv.shards.workspace import WORK, Workspace, claim, require_space
from moeconv.shards.writer import file_size
from moeconv.sources import open_store
from moeconv.spans import select, to_spans
from moeconv.workers import Unit, worker_count

if TYPE_CHECKING:
    from moeconv.hub.push import Pushed


@dataclass(frozen=True)
class Sharded:
    path: Path
    manifest: Manifest
    bytes_written: int  # by this run: 0 if every file was already there
    warnings: list[str]
    report: Report | None = None  # of the sampled check, if this run made one
    pushed: "Pushed | None" = None

    @property
    def serve_command(self) -> str | None:
        return None if self.manifest.unservable else serve_command(self.manifest, str(self.path))

    def to_json(self) -> dict[str, Any]:
        return {
            **self.manifest.to_json(),
            "output": str(self.path),
            "bytes_written": self.bytes_written,
            "warnings": self.warnings,
            "report": self.report and self.report.to_json(),
            "serve_command": self.serve_command,
            "pushed": self.pushed and self.pushed.to_json(),
        }


@system_errors()
def shard(
    source: Location = ".",
    out: Location | None = None,
    *,
    tp: int | None = None,
    dp: int | None = None,
    ep: int | None = None,
    backend: str = "trtllm",
    arch: str | None = None,
    engine: str = "vllm",
    revision: str | None = None,
    ranks: str | Iterable[int] | None = None,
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
) -> Sharded:
    """Convert a folder or a Hub id, check a sample, and write the manifest last.

    An unfinished run of the same conversion is resumed. The arguments are the command's flags.
    """
    degree, workers = Degree.typed(tp, dp, ep), worker_count(workers)
    chosen = select(range(degree.ranks) if ranks is None else ranks, degree.ranks, "rank")
    store = open_store(source, revision)
    folder = output_folder(store, out, f"{backend}-tp{degree.tp}")
    request = Request(backend, arch, engine, align, align_hidden, activation)
    plan = make_plan(read_model(store), request, degree)
    run = _Run(plan, source_stamp(plan.model), survey(plan, allow_lossy), folder, workers, strict)
    warn([*plan.model.left_out, *run.surveyed.manifest.warnings], strict)
    if plan.manifest.unservable:
        log.info("The engine cannot load these shards: %s", plan.manifest.unservable)
    if push:
        from moeconv.hub.push import preflight

        preflight(push, run.surveyed.manifest)  # before hours of conversion

    earlier = None if overwrite else run.earlier()
    if earlier and _nothing_to_do(folder, earlier, chosen, verify):
        warn(repair_warnings(earlier, earlier.changes), strict)
        result = Sharded(folder, earlier, 0, [*plan.model.left_out, *earlier.warnings])
    else:
        with claim(folder) as workspace:
            if not overwrite and earlier != _manifest_in(folder):  # written before we held the lock
                earlier = run.earlier()
            result = run.convert(workspace, earlier, chosen, overwrite, verify, ray)
    if push:
        from moeconv.hub.push import push as upload

        result = dataclasses.replace(result, pushed=upload(folder, push, workers=workers))
    return result


def _nothing_to_do(folder: Path, earlier: Manifest, ranks: list[int], verify: bool) -> bool:
    checked = bool(earlier.verification) or not verify
    return checked and set(ranks) <= set(earlier.present_ranks) and not (folder / WORK).exists()


def _manifest_in(folder: Path) -> Manifest | None:
    return Output.open(folder).manifest if (folder / MANIFEST).exists() else None


@dataclass(frozen=True)
class _Run:
    plan: Plan
    stamp: str
    surveyed: Survey
    folder: Path
    workers: int
    strict: bool

    def earlier(self) -> Manifest | None:
        """The manifest of a finished output of this conversion. Any other output is refused."""
        manifest = _manifest_in(self.folder)
        if manifest:
            require_same(
                Output(self.folder, manifest), self.plan, self.surveyed, self.stamp, self.workers
            )
        return manifest

    def convert(
        self,
        workspace: Workspace,
        earlier: Manifest | None,
        ranks: list[int],
        overwrite: bool,
        verify: bool,
        ray: str | None,
    ) -> Sharded:
        model, draft = self.plan.model, self.surveyed.manifest
        added = [rank for rank in ranks if not earlier or rank not in earlier.present_ranks]
        shared = {} if earlier else shared_files(self.plan)
        layers = dict(rank_files(draft, added))
        names = [
            *shared,
            *(name for files in layers.values() for rank in added for name in files[rank]),
        ]
        replacing = overwrite and (self.folder / MANIFEST).exists()
        identity = xxhash.xxh3_128_hexdigest(
            draft.to_bytes() + f"{__version__} {self.stamp}".encode()
        )
        site = workspace.begin(identity, names, staged=replacing, restart=overwrite)
        try:
            units = [
                Unit(partial(f.write, site), f.nbytes)
                for name, f in shared.items()
                if not site.receipt(name)
            ]
            for prefix, files in layers.items():
                units += self._layer_units(site, prefix, files)
            written = sum(unit.nbytes for unit in units)
            require_space(self.folder, written)
            model.store.fetch(files_needed(model, every_expert(self.surveyed.cuts, ranks)))
            units.sort(key=lambda unit: -unit.nbytes)  # so that no worker starts a long one last
            if ray:
                run_on_ray("Converting", units, ray)
            else:
                run_in_parallel("Converting", units, self.workers)
            if source_stamp(model) != self.stamp:
                raise Refusal(f"{model.store.label} changed while it was being read. Run again.")
            manifest = self._complete(site, earlier, names)
            self.surveyed.refuse_forbidden(manifest)  # which the run that was resumed allowed
            warn(repair_warnings(manifest, manifest.changes), self.strict)
        except (Refusal, Unavailable) as error:
            useless = isinstance(error, Refusal) or not any(map(site.receipt, names))
            if useless and not workspace.resumed:
                workspace.abandon()
            raise
        report = None
        if verify:
            output, cuts = Output(site.root, manifest), self.surveyed.cuts
            report = check_sample(output, cuts, manifest.present_ranks, self.workers)
            # Files known to be wrong must not be resumed. If only the kernel objects, the fault
            # may be its own, and --no-verify can still finish.
            if any(failure.method != "kernel" for failure in report.failures):
                workspace.abandon()
            report.raise_if_failed()
            manifest = dataclasses.replace(manifest, verification=report.records())
        if replacing:
            old = Output.open(self.folder).manifest
            if old.degree == manifest.degree and (lost := set(old.present_ranks) - set(ranks)):
                warn(
                    [f"--overwrite with --ranks drops the earlier output's ranks {to_spans(lost)}."]
                )
            workspace.install()
        workspace.finish(manifest)
        remember_source(self.folder, self.stamp)
        return Sharded(
            self.folder, manifest, written, [*model.left_out, *manifest.warnings], report
        )

    def _layer_units(self, site: Site, prefix: str, files: RankFiles) -> list[Unit[None]]:
        cut = self.surveyed.cuts[prefix]
        unfinished = [rank for rank, names in files.items() if not all(map(site.receipt, names))]
        units = []
        for run in cut.degree.neighbours(unfinished):
            for start in range(0, len(run), RANKS_AT_ONCE):
                own = {rank: files[rank] for rank in run[start : start + RANKS_AT_ONCE]}
                nbytes = sum(
                    file_size(tensors) for names in own.values() for tensors in names.values()
                )
                units.append(
                    Unit(partial(write_layer, cut, own, self.surveyed.forbidden, site), nbytes)
                )
        return units

    def _complete(self, site: Site, earlier: Manifest | None, names: list[str]) -> Manifest:
        files, changes = (dict(earlier.files), list(earlier.changes)) if earlier else ({}, [])
        for name in names:
            if not (receipt := site.receipt(name)):
                raise Unavailable(
                    f"{name} was written, but is not in {site.root}. Is that folder shared by all "
                    "workers?"
                )
            files[name] = receipt.record
            changes += receipt.changes
        return with_files(earlier or self.surveyed.manifest, files, changes)
