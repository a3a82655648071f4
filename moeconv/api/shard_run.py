"""One run of `shard`: missing files are written, and those that it finds are compared."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import xxhash

from moeconv import __version__
from moeconv.checkpoint.small_files import is_read_by_engines
from moeconv.checks.report import Report
from moeconv.checks.scope import every_expert, files_needed
from moeconv.checks.source import examine_weights
from moeconv.checks.values import check_sample
from moeconv.convert.planning import Plan
from moeconv.convert.prescan import Prescan
from moeconv.convert.stamps import (
    Stamps,
    changed_under_run,
    is_as_planned,
    source_stamps,
    touched_files,
)
from moeconv.convert.write import SharedFile, shared_files
from moeconv.convert.write_layer import RankFiles, balanced, rank_files, write_layer
from moeconv.errors import CheckFailed, MoeconvError, Refusal, Unavailable, abbreviate, let_through
from moeconv.io.header import file_size
from moeconv.io.store import FileDiffers
from moeconv.io.writer import checksum
from moeconv.runtime.processes import run_in_parallel, workers_for
from moeconv.runtime.progress import ignore, warn
from moeconv.runtime.ray import run_on_ray
from moeconv.runtime.spans import to_spans
from moeconv.runtime.workers import Unit
from moeconv.shards.manifest import COMMON, MANIFEST, Manifest, rank_of
from moeconv.shards.output import Output
from moeconv.shards.output_dir import OutputDir
from moeconv.shards.partial import conversion, unchecked_ranks, with_files, with_records
from moeconv.shards.repairs import repair_warnings
from moeconv.shards.workspace import Workspace, require_space


@dataclass
class Job:
    plan: Plan
    scan: Prescan
    stamps: Stamps  # taken before any tensor was read
    ranks: list[int]
    workers: int
    strict: bool
    overwrite: bool
    ray: str | None


@dataclass
class Run(Job):
    workspace: Workspace
    earlier: Manifest | None  # of the finished output that this run adds to
    bytes_written: int = 0

    def convert(self, verify: bool) -> tuple[Manifest, Report | None]:
        workspace = self.workspace
        replacing = self.overwrite and (workspace.folder / MANIFEST).exists()
        output_dir = self._begin(replacing)
        try:
            manifest = self._write(output_dir, replacing)
        except MoeconvError as error:
            useless = not isinstance(error, Unavailable) or not self._finished(output_dir)
            touched = touched_files(self.stamps, source_stamps(self.plan.model))
            if useless and not workspace.resumed and not touched:
                workspace.abandon()
            raise
        report = None
        if verify and (ranks := [r for r in unchecked_ranks(manifest) if r in self.ranks]):
            output = Output(output_dir.root, manifest)
            report = check_sample(output, self.scan.sharders, ranks, self.workers)
            # Files known to be wrong must not be resumed. If only the kernel objects, the fault
            # may be its own, and --no-verify can still finish.
            if any(failure.method != "kernel" for failure in report.failures):
                workspace.abandon()
            report.raise_if_failed()
            manifest = with_records(manifest, report.records())
        if replacing:
            self._warn_of_dropped_ranks(manifest)
            workspace.install()
        return workspace.finish(manifest) or manifest, report

    @cached_property
    def _shared(self) -> dict[str, SharedFile]:
        return {} if self.earlier else shared_files(self.plan)

    @cached_property
    def _layers(self) -> dict[str, RankFiles]:
        present = self.earlier.present_ranks if self.earlier else ()
        return dict(rank_files(self.scan.manifest, [r for r in self.ranks if r not in present]))

    @cached_property
    def _small_files(self) -> list[str]:
        return [name for name in self._shared if not name.endswith(".safetensors")]

    @cached_property
    def _tensor_files(self) -> list[str]:
        ranked = [name for files in self._layers.values() for own in files.values() for name in own]
        return [name for name in self._shared if name not in self._small_files] + ranked

    def _finished(self, output_dir: OutputDir) -> set[str]:
        return set(filter(output_dir.done_marker, self._tensor_files))

    def _begin(self, staged: bool) -> OutputDir:
        # Which source it is does not count: `_resume` asks what its bytes give.
        draft = conversion(self.scan.manifest)
        source = dataclasses.replace(draft.source, id=None, commit=None, fingerprint="")
        options = dataclasses.replace(draft, source=source).to_bytes() + __version__.encode()
        return self.workspace.begin(
            xxhash.xxh3_128_hexdigest(options),
            [*self._small_files, *self._tensor_files],
            staged=staged,
            restart=self.overwrite,
            stamps=self.stamps,
            fingerprint=draft.source.fingerprint,
        )

    def _write(self, output_dir: OutputDir, staged: bool) -> Manifest:
        model, sharders, found = self.plan.model, self.scan.sharders, self.workspace.run.found
        missing = set(self._tensor_files) - self._finished(output_dir) - set(found)
        units = self._units(output_dir, missing)
        require_space(output_dir.root, sum(unit.nbytes for unit in units))
        needed = files_needed(model, every_expert(sharders, self.ranks))
        scalars = {prefix: sharder.scalars for prefix, sharder in sharders.items()}
        sizes = [] if self.ray else [unit.nbytes for unit in units]
        warm_up = partial(import_module, write_layer.__module__)
        with workers_for(sizes, self.workers, warm_up=warm_up) as on_workers:
            damage = examine_weights(model, scalars, needed, self.workers, on_workers)
            allowed = let_through(damage, self.plan.request.allow)
            self._resume(output_dir, staged)
            self._adopt(output_dir, [name for name in found if name in self._tensor_files])
            units = self._units(output_dir, set(self._tensor_files) - self._finished(output_dir))
            self.bytes_written = sum(unit.nbytes for unit in units)
            if self.ray:
                run_on_ray("Converting", units, self.ray)
            else:
                on_workers("Converting", units)
        names = [*self._copy_small_files(output_dir), *self._tensor_files]
        self._confirm_source(output_dir)
        manifest = self._complete(output_dir, names, allowed)
        self.scan.refuse_forbidden(manifest)  # which the run that was resumed allowed
        warn(repair_warnings(manifest, manifest.changes), self.strict)
        return manifest

    def _resume(self, output_dir: OutputDir, staged: bool) -> None:
        """Keep the finished files, if the source still gives their bytes."""
        touched = touched_files(self.workspace.run.stamps, self.stamps)
        if changed := self._changed(output_dir, touched):
            if not self.overwrite:
                raise Refusal(
                    f"{self.workspace.folder} holds an unfinished run, and its source has changed "
                    f"since, in {abbreviate(changed)}.",
                    "Give another -o, or add --overwrite to discard it.",
                    code="source_changed",
                )
            self.workspace.abandon()
            self._begin(staged)
        self.workspace.note_stamps(self.stamps)

    def _confirm_source(self, output_dir: OutputDir) -> None:
        model = self.plan.model
        stamps = source_stamps(model)
        if touched := touched_files(self.stamps, stamps):
            if not is_as_planned(model, self.scan.manifest.source.fingerprint):
                raise changed_under_run(
                    model, touched, "; with --overwrite, if its weights are new"
                )
            if changed := self._changed(output_dir, touched):
                self.workspace.abandon()
                raise changed_under_run(model, changed)
            self.stamps = stamps

    def _changed(self, output_dir: OutputDir, touched: list[str]) -> list[str]:
        """Of these source files, those that no longer give some finished file its bytes."""
        if not touched:
            return []
        model = self.plan.model
        sources = dict.fromkeys(self._tensor_files, frozenset(model.weights.headers))
        for prefix, files in self._layers.items():
            holders = frozenset(entry.file for entry in model.layers[prefix].entries())
            sources |= {name: holders for own in files.values() for name in own}
        doubtful = {
            name for name in self._finished(output_dir) if sources[name].intersection(touched)
        }
        differing = self._compare(output_dir, doubtful)
        return [name for name in touched if name in sources[differing]] if differing else []

    def _adopt(self, output_dir: OutputDir, found: list[str]) -> None:
        """Files that another run wrote, here or elsewhere, are kept if this one would give them."""
        if name := self._compare(output_dir, set(found) - self._finished(output_dir)):
            if rank_of(name) is None and not self.workspace.others_files():
                raise self.workspace.in_the_way(name)
            raise CheckFailed(
                f"{output_dir.root / name} is damaged, or was made of another source or with "
                "other options.",
                "Delete it, and run the same command again.",
                code="damaged_output",
            )

    def _compare(self, output_dir: OutputDir, names: set[str]) -> str | None:
        """A file among these that the source does not give, if there is one."""
        try:
            if units := self._units(dataclasses.replace(output_dir, comparing=True), names):
                run_in_parallel("Comparing", units, self.workers)
        except FileDiffers as error:
            return str(Path(str(error)).relative_to(output_dir.root))
        return None

    def _copy_small_files(self, output_dir: OutputDir) -> list[str]:
        """As they are now, so that a change to one of them costs nothing."""
        store, copied = self.plan.model.store, []
        gone = [name for name in self.plan.model.small_files if store.size(name) is None]
        for name in self._small_files:
            if name.rpartition("/")[2] in gone:
                continue
            anothers = (output_dir.root / name).exists() and name in self.workspace.others_files()
            if name not in self.workspace.run.found and (is_read_by_engines(name) or not anothers):
                self._shared[name].write(output_dir, ignore)
                self.bytes_written += self._shared[name].nbytes
            elif is_read_by_engines(name):
                self._adopt(output_dir, [name])
            else:
                output_dir.mark_done(name, checksum(output_dir.root / name))
            copied.append(name)
        return copied

    def _units(self, output_dir: OutputDir, names: Collection[str]) -> list[Unit[Any]]:
        """The work that gives these files. The files of a rank's layer are made together."""
        which = all if output_dir.comparing else any
        common: list[Unit[Any]] = []  # first, so that a NaN in it is refused at once
        units: list[Unit[Any]] = []
        for name, file in self._shared.items():
            if name in names:
                unit = Unit(partial(file.write, output_dir), file.nbytes)
                (common if name.startswith(f"{COMMON}/") else units).append(unit)
        runs = []
        for prefix, files in self._layers.items():
            ranks = [rank for rank, own in files.items() if which(name in names for name in own)]
            runs += [(prefix, run) for run in self.scan.manifest.parallel.adjacent_ranks(ranks)]
        for prefix, ranks, threaded in balanced(runs, 1 if self.ray else self.workers):
            batch = {rank: self._layers[prefix][rank] for rank in ranks}
            nbytes = sum(file_size(file) for own in batch.values() for file in own.values())
            sharder = self.scan.sharders[prefix]
            into = dataclasses.replace(output_dir, threaded=threaded)
            write = partial(write_layer, sharder, batch, self.scan.forbidden, into)
            units.append(Unit(write, nbytes))
        return common + sorted(units, key=lambda unit: -unit.nbytes)  # no long one starts last

    def _complete(self, output_dir: OutputDir, names: list[str], allowed: list[str]) -> Manifest:
        base = self.earlier or self.scan.manifest
        files, changes = dict(base.files), list(base.changes)
        for name in names:
            if not (done_marker := output_dir.done_marker(name)):
                raise Unavailable(
                    f"{name} was written, but is not in {output_dir.root}.",
                    "Is that folder shared by all workers?",
                    code="worker_failed",
                )
            files[name] = done_marker.record
            changes += done_marker.changes
        allowed = sorted({*base.allowed, *allowed})
        return with_files(dataclasses.replace(base, allowed=allowed), files, changes)

    def _warn_of_dropped_ranks(self, manifest: Manifest) -> None:
        old = self.workspace.manifest()
        same_sizes = old and old.parallel == manifest.parallel
        if old and same_sizes and (lost := set(old.present_ranks) - set(self.ranks)):
            warn([f"--overwrite with --ranks drops the earlier output's ranks {to_spans(lost)}."])
