"""One run of `shard`: it writes the files that have no receipt, and collects all in a manifest."""

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from moeconv.checkpoint.files.small_files import is_read_by_engines
from moeconv.checkpoint.model import Model
from moeconv.checks.report import Report
from moeconv.checks.scope import every_expert, files_needed
from moeconv.checks.source import examine_weights
from moeconv.checks.values import check_sample
from moeconv.convert.carried import Carried
from moeconv.convert.resume.file_versions import (
    FileVersions,
    changed_under_run,
    is_as_planned,
    source_versions,
    touched_files,
)
from moeconv.convert.resume.finished import outdated_files, require_same
from moeconv.convert.resume.work import Work
from moeconv.convert.shard_store import source_shards
from moeconv.convert.write_layer import write_layer
from moeconv.errors import CheckFailed, MoeconvError, Refusal, Unavailable, abbreviate, let_through
from moeconv.io.space import require_space
from moeconv.io.writer import FileRecord, checksum
from moeconv.runtime.processes import Runner, Workers
from moeconv.runtime.progress import ignore, log, warn
from moeconv.runtime.ray import run_on_ray
from moeconv.runtime.spans import to_spans
from moeconv.runtime.workers import Unit
from moeconv.shards.identity import conversion_id, small_files
from moeconv.shards.joining import rank_manifests
from moeconv.shards.manifest import MANIFEST, Manifest, is_tensor_file, rank_of
from moeconv.shards.output_dir import OutputDir
from moeconv.shards.partial import unchecked_ranks, with_files, with_records
from moeconv.shards.reading import Shards
from moeconv.shards.repairs import repair_warnings
from moeconv.shards.shared_files import refuse_unlisted
from moeconv.shards.source_digests import source_digests
from moeconv.shards.workspace import WORK, Workspace, claim
from moeconv.stores.store import Folder


def start_workers(model: Model, ranks: int, workers: int, ray: str | None) -> Workers:
    """Processes take as long to start as a plan takes to make, so they start before it."""
    count = 0 if ray else min(workers, len(model.layers) * ranks)
    nbytes = sum(model.store.size(file) or 0 for file in model.weights.headers)
    sizes = [nbytes // count for _ in range(count)]
    return Workers(sizes, workers, warm_up=partial(import_module, write_layer.__module__))


@dataclass
class Run:
    work: Work
    pool: Workers  # from `start_workers`
    folder: Path
    file_versions: FileVersions  # taken before any tensor was read
    ranks: list[int]
    verify: bool
    strict: bool
    overwrite: bool
    ray: str | None
    earlier: Manifest | None = None  # of the finished output that this run adds to
    workspace: Workspace = field(init=False)  # once there is something to write
    # What it has done:
    bytes_written: int = 0
    refreshed: list[str] = field(default_factory=list)  # the earlier output's small files
    report: Report | None = None

    def finish(self) -> Manifest:
        """Write and check whatever the folder lacks."""
        draft = self.work.plan.manifest
        self._find_earlier()
        if self.earlier and self._nothing_to_do(self.earlier):
            manifest = self.earlier
            warn([w for w in manifest.warnings if w not in draft.warnings], self.strict)
        else:
            only = to_spans(self.ranks) if len(self.ranks) < draft.parallel.ranks else None
            with claim(self.folder, only, alone=self.overwrite) as self.workspace:
                if not self.overwrite and self.earlier != self.workspace.manifest():
                    self._find_earlier()  # it was written before we held the lock
                manifest = self._convert()
            if self.refreshed:
                log.info("Brought up to date with the source: %s.", abbreviate(self.refreshed))
        # Not even --overwrite removes a file that moeconv did not write.
        if self.earlier or self.overwrite:
            refuse_unlisted(Folder(self.folder), manifest.files)
        return manifest

    def _find_earlier(self) -> None:
        """A finished output of this conversion, and its outdated files. Any other is refused."""
        self.earlier, self.refreshed = None, []
        if not self.overwrite and (self.folder / MANIFEST).exists():
            output = Shards.open(self.folder)
            require_same(output, self.work, self.ranks)
            self.earlier, self.refreshed = output.manifest, outdated_files(output, self.work)

    def _nothing_to_do(self, earlier: Manifest) -> bool:
        done = set(earlier.present_ranks) - set(unchecked_ranks(earlier) if self.verify else ())
        unjoined = not earlier.absent_ranks and rank_manifests(self.folder)
        untidy = (self.folder / WORK).exists() or unjoined
        if untidy or self.refreshed or not set(self.ranks) <= done:
            return False
        commit = self.work.plan.manifest.source.commit or earlier.source.commit
        return (earlier.source.commit, earlier.source_digests) == (commit, self._source_digests())

    def _source_digests(self, run: Runner | None = None) -> dict[str, str]:
        model, earlier = self.work.plan.model, self.earlier
        if shards := source_shards(model.store):
            return shards.manifest.source_digests
        same_commit = earlier and model.store.commit and earlier.source.commit == model.store.commit
        if earlier and same_commit and earlier.source_digests:
            return earlier.source_digests
        return source_digests(model.store, model.config, model.weights, run)

    def _convert(self) -> Manifest:
        workspace, work = self.workspace, self.work
        replacing = self.overwrite and (workspace.folder / MANIFEST).exists()
        output_dir = self._begin(replacing)
        try:
            manifest = self._write(output_dir, replacing)
        except MoeconvError as error:
            useless = not isinstance(error, Unavailable) or not self._finished(output_dir)
            touched = touched_files(self.file_versions, source_versions(work.plan.model))
            if useless and not workspace.resumed and not touched:
                workspace.abandon()
            raise
        if self.verify and (ranks := [r for r in unchecked_ranks(manifest) if r in self.ranks]):
            output = Shards(output_dir.root, manifest)
            self.report = report = check_sample(output, work.plan.sharders, ranks, work.workers)
            # Files known to be wrong must not be resumed. If only the kernel objects, the fault
            # may be its own, and --no-verify can still finish.
            if any(failure.method != "kernel" for failure in report.failures):
                workspace.abandon()
            report.raise_if_failed()
            manifest = with_records(manifest, report.records())
        if replacing:
            self._warn_of_dropped_ranks(manifest)
            workspace.install()
        return workspace.finish(manifest) or manifest

    @cached_property
    def _kept(self) -> dict[str, FileRecord]:
        files = self.earlier.files if self.earlier else {}
        return {name: record for name, record in files.items() if is_tensor_file(name)}

    @cached_property
    def _tensor_files(self) -> list[str]:
        return [name for name in self.work.tensor_files(self.ranks) if name not in self._kept]

    def _finished(self, output_dir: OutputDir) -> dict[str, FileRecord]:
        receipts = {name: output_dir.receipt(name) for name in self._tensor_files}
        return {name: receipt.record for name, receipt in receipts.items() if receipt}

    def _begin(self, staged: bool) -> OutputDir:
        draft, model = self.work.plan.manifest, self.work.plan.model
        # Those that the source no longer has are removed at the end.
        outdated = small_files(self.earlier) if self.earlier else {}
        output_dir = self.workspace.begin(
            conversion_id(draft),
            [*self.work.small, *outdated, *self._tensor_files],
            staged=staged,
            restart=self.overwrite,
            source=f"{draft.source.fingerprint} {draft.source.samples}",
        )
        return output_dir.as_private_as(model.store, model.weights.headers)

    def _write(self, output_dir: OutputDir, staged: bool) -> Manifest:
        work, found = self.work, self.workspace.run.found
        model, sharders = work.plan.model, work.plan.sharders
        units = self._units(output_dir, found)
        carried = [
            file for name, file in work.small.items() if not (output_dir.root / name).exists()
        ]
        require_space(output_dir.root, sum(each.nbytes for each in (*units, *carried)))
        needed = files_needed(model, every_expert(sharders, self.ranks))
        scalars = {prefix: sharder.scalars for prefix, sharder in sharders.items()}
        with self.pool as on_workers:  # they must stop before a failed run is tidied away
            allowed = []
            if self._tensor_files:
                damage = examine_weights(model, scalars, needed, work.workers, on_workers)
                allowed = let_through(damage, work.plan.options.allow)
            digests, digested = self._source_digests(on_workers), self.file_versions
            self._resume(output_dir, staged)
            self._adopt(output_dir, set(found).intersection(self._tensor_files))
            units = self._units(output_dir, [])
            self.bytes_written = sum(unit.nbytes for unit in units)
            if self.ray:
                run_on_ray("Converting", units, self.ray)
            elif units:
                on_workers("Converting", units)
        small = self._write_small_files(output_dir)
        self._confirm_source(output_dir)
        if self.file_versions != digested:  # a file changed before it was converted
            digests = self._source_digests()
        manifest = self._collect(output_dir, small, allowed)
        manifest = dataclasses.replace(manifest, source_digests=digests)
        work.plan.refuse_forbidden(manifest)  # which the run that was resumed allowed
        warn(repair_warnings(manifest, manifest.changes), self.strict)
        return manifest

    def _units(self, output_dir: OutputDir, but: list[str]) -> list[Unit[Any]]:
        missing = set(self._tensor_files).difference(self._finished(output_dir), but)
        return self.work.units(output_dir, missing, 1 if self.ray else self.work.workers)

    def _resume(self, output_dir: OutputDir, staged: bool) -> None:
        """Keep the finished files, if the source still gives their bytes."""
        if changed := self.work.changed_sources(output_dir.root, self._finished(output_dir)):
            if not self.overwrite:
                raise Refusal(
                    f"{self.workspace.folder} holds an unfinished run of another source, or the "
                    f"source has changed in {abbreviate(changed)}.",
                    "Give another -o, or add --overwrite to discard it.",
                    code="other_conversion",
                )
            self.workspace.abandon()
            self._begin(staged)

    def _adopt(self, output_dir: OutputDir, found: set[str]) -> None:
        """Files that another run wrote, here or elsewhere, are kept if this one would give them."""
        if name := self.work.differing_file(output_dir, found - set(self._finished(output_dir))):
            raise self._not_this_run_s(name)

    def _not_this_run_s(self, name: str) -> MoeconvError:
        if rank_of(name) is None and not self.workspace.others_files():
            return self.workspace.in_the_way(name)
        return CheckFailed(
            f"{self.workspace.folder / name} is damaged, or was made of another source or with "
            "other options.",
            "Delete it, and run the same command again.",
            code="damaged_output",
        )

    def _confirm_source(self, output_dir: OutputDir) -> None:
        work, model = self.work, self.work.plan.model
        file_versions = source_versions(model)
        if not (touched := touched_files(self.file_versions, file_versions)):
            return
        if not is_as_planned(model, work.plan.manifest.source.fingerprint):
            raise changed_under_run(model, touched, "; with --overwrite, if its weights are new")
        receipts = self._kept | self._finished(output_dir)
        sources = work.sources(receipts)
        doubtful = {n: record for n, record in receipts.items() if sources[n].intersection(touched)}
        if changed := work.changed_sources(output_dir.root, doubtful):
            self.workspace.abandon()
            raise changed_under_run(model, [name for name in touched if name in changed] or changed)
        self.file_versions = file_versions

    def _write_small_files(self, output_dir: OutputDir) -> dict[str, FileRecord]:
        """As they are now, so that a change to one of them costs nothing."""
        found, others = self.workspace.run.found, self.workspace.others_files()
        records = {}
        for name, file in self.work.small.items():
            if isinstance(file, Carried) and file.store.size(file.source) is None:
                continue
            path = output_dir.root / name
            there = checksum(path) if path.is_file() else None
            # Nodes may have met another README: the first one's stays.
            notes = not is_read_by_engines(name) and (name in found or name in others)
            if there and (notes or there == file.record()):
                records[name] = there
            elif name in found:
                raise self._not_this_run_s(name)
            else:
                records[name] = file.write(name, output_dir, ignore)
                self.bytes_written += 0 if self.earlier else file.nbytes
        return records

    def _collect(
        self, output_dir: OutputDir, small: dict[str, FileRecord], allowed: list[str]
    ) -> Manifest:
        draft = self.work.plan.manifest
        earlier = self.earlier or draft
        files, changes = self._kept | small, list(earlier.changes)
        for name in self._tensor_files:
            receipt = output_dir.receipt(name)
            if not receipt and self.workspace.others_files():  # one of them has replaced it
                raise self._not_this_run_s(name)
            if not receipt:
                raise Unavailable(
                    f"{name} was written, but is not in {output_dir.root}.",
                    "Give -o a folder that all workers share.",
                    code="worker_failed",
                )
            files[name] = receipt.record
            changes += receipt.changes
        draft = dataclasses.replace(
            draft,
            allowed=sorted({*earlier.allowed, *draft.allowed, *allowed}),
            verification=earlier.verification,
            carried=earlier.carried,
        )
        return with_files(draft, files, changes)

    def _warn_of_dropped_ranks(self, manifest: Manifest) -> None:
        old = self.workspace.manifest()
        same_sizes = old and old.parallel == manifest.parallel
        if old and same_sizes and (lost := set(old.present_ranks) - set(self.ranks)):
            warn([f"--overwrite with --ranks drops the earlier output's ranks {to_spans(lost)}."])
