"""One run of `shard`: it writes the files that have no receipt, and collects all in a manifest."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import import_module

from moeconv.checkpoint.model import Model
from moeconv.checks.report import Report
from moeconv.checks.scope import every_expert, files_needed
from moeconv.checks.source import examine_weights
from moeconv.checks.staged_sample import check_staged_sample
from moeconv.checks.values import check_sample
from moeconv.convert.jobs import IN_TRANSIT, run_job, scratch_for
from moeconv.convert.outputs import Output
from moeconv.convert.resume.file_versions import (
    FileVersions,
    changed_under_run,
    is_as_planned,
    source_versions,
    touched_files,
)
from moeconv.convert.resume.finished import outdated_files, require_same
from moeconv.convert.resume.streamed_source import StreamedSource
from moeconv.convert.resume.work import Work
from moeconv.convert.shard_store import source_shards
from moeconv.convert.write_layer import write_layer
from moeconv.errors import CheckFailed, MoeconvError, Refusal, Unavailable, abbreviate, let_through
from moeconv.io.scratch import sweep
from moeconv.io.writer import FileRecord
from moeconv.runtime.processes import Runner, Workers
from moeconv.runtime.progress import log, warn
from moeconv.runtime.ray import run_on_ray
from moeconv.runtime.spans import to_spans
from moeconv.shards.manifest import Manifest, is_tensor_file
from moeconv.shards.output_dir import Receipt
from moeconv.shards.partial import unchecked_ranks, with_files, with_records
from moeconv.shards.reading import Shards
from moeconv.shards.repairs import repair_warnings
from moeconv.shards.shared_files import refuse_unlisted
from moeconv.shards.source_digests import source_digests


def start_workers(model: Model, ranks: int, workers: int, ray: str | None, sent: bool) -> Workers:
    """Processes take as long to start as a plan takes to make, so they start before it."""
    waiting = IN_TRANSIT if sent or model.store.streamed else 0  # for the network
    count = 0 if ray else min(workers + waiting, len(model.layers) * ranks)
    nbytes = sum(model.store.size(file) or 0 for file in model.weights.headers)
    sizes = [nbytes // count for _ in range(count)]
    warm_up = partial(import_module, (run_job if waiting else write_layer).__module__)
    return Workers(sizes, workers + waiting, 2 + waiting, warm_up)


@dataclass
class Run:
    work: Work
    pool: Workers  # from `start_workers`
    output: Output
    file_versions: FileVersions  # taken before any tensor was read
    ranks: list[int]
    verify: bool
    strict: bool
    overwrite: bool
    ray: str | None
    earlier: Manifest | None = None  # of the finished output that this run adds to
    memo: bytes | None = None  # of that output
    # What it has done:
    bytes_written: int = 0
    refreshed: list[str] = field(default_factory=list)  # the earlier output's small files
    report: Report | None = None

    def finish(self) -> Manifest:
        """Write and check whatever the output lacks."""
        draft, output = self.work.plan.manifest, self.output
        only = to_spans(self.ranks) if len(self.ranks) < draft.parallel.ranks else None
        if self.overwrite and only and output.awaits_ranks():
            self._join_other_nodes()
        else:
            self._find_earlier()
        if self.earlier and self._nothing_to_do(self.earlier):
            manifest = self.earlier
            warn([w for w in manifest.warnings if w not in draft.warnings], self.strict)
        else:
            with output.claim(only):
                if not self.overwrite and self.earlier != output.manifest():
                    self._find_earlier()  # it was written before we held the lock
                manifest = self._convert()
            if self.refreshed:
                log.info("Brought up to date with the source: %s.", abbreviate(self.refreshed))
        # Not even --overwrite removes a file that moeconv did not write.
        if self.earlier or self.overwrite:
            refuse_unlisted(output.store(), manifest.files)
        return manifest

    def _find_earlier(self) -> None:
        """A finished output of this conversion, and its outdated files. Any other is refused."""
        self.earlier, self.refreshed = None, []
        if not self.overwrite and (found := self.output.finished()):
            self.memo = self.output.memo()
            require_same(found, self.work, self.ranks, self.memo)
            self.earlier, self.refreshed = found.manifest, outdated_files(found, self.work)

    def _join_other_nodes(self) -> None:
        """A late node must not overwrite what the early ones made, if that is sound and current."""
        self.overwrite = False
        try:
            self._find_earlier()
        except (Refusal, CheckFailed) as error:
            if error.code == "source_changed":  # under this run, so it says nothing of those ranks
                raise
            self.overwrite = True

    def _nothing_to_do(self, earlier: Manifest) -> bool:
        done = set(earlier.present_ranks) - set(unchecked_ranks(earlier) if self.verify else ())
        if self.output.is_untidy(earlier) or self.refreshed or not set(self.ranks) <= done:
            return False
        commit = self.work.plan.manifest.source.commit or earlier.source.commit
        return (earlier.source.commit, earlier.source_digests) == (commit, self._source_digests())

    @cached_property
    def _streamed(self) -> StreamedSource:
        return StreamedSource(self.work)

    def _source_digests(self, run: Runner | None = None) -> dict[str, str]:
        model, earlier = self.work.plan.model, self.earlier
        if shards := source_shards(model.store):
            return shards.manifest.source_digests
        if earlier and earlier.source_digests:
            same_commit = model.store.commit and earlier.source.commit == model.store.commit
            if same_commit or self._streamed.is_unchanged(earlier, self.memo):
                return earlier.source_digests
        store = self._streamed.with_probes() if model.store.streamed else model.store
        return source_digests(store, model.config, model.weights, run)

    def _convert(self) -> Manifest:
        output, work = self.output, self.work
        output.begin(self._tensor_files, self.earlier)
        replaced = output.manifest() if self.overwrite else None
        try:
            manifest = self._write()
        except MoeconvError as error:
            touched = touched_files(self.file_versions, source_versions(work.plan.model))
            if not touched and error.code not in ("source_changed", "other_conversion"):
                output.give_up(resumable=isinstance(error, Unavailable))
            raise
        if self.verify and (ranks := [r for r in unchecked_ranks(manifest) if r in self.ranks]):
            self.report = report = self._check_sample(manifest, ranks)
            # Files known to be wrong must not be resumed. If only the kernel objects, the fault
            # may be its own, and --no-verify can still finish.
            if any(failure.method != "kernel" for failure in report.failures):
                output.abandon()
            report.raise_if_failed()
            manifest = with_records(manifest, report.records())
        same_sizes = replaced and replaced.parallel == manifest.parallel
        if replaced and same_sizes and (lost := set(replaced.present_ranks) - set(self.ranks)):
            warn([f"--overwrite with --ranks drops the earlier output's ranks {to_spans(lost)}."])
        return output.finish(manifest, self._streamed.memo(manifest))

    def _check_sample(self, manifest: Manifest, ranks: list[int]) -> Report:
        store, work = self.output.store(), self.work
        shards = Shards(store.root, manifest, store)
        if work.staged:
            return check_staged_sample(shards, work.plan, ranks, work.workers)
        return check_sample(shards, work.plan.sharders, ranks, work.workers)

    @cached_property
    def _kept(self) -> dict[str, FileRecord]:
        files = self.earlier.files if self.earlier else {}
        return {name: record for name, record in files.items() if is_tensor_file(name)}

    @cached_property
    def _tensor_files(self) -> list[str]:
        return [name for name in self.work.tensor_files(self.ranks) if name not in self._kept]

    def _finished(self) -> dict[str, Receipt]:
        """Without those that took an --allow which this run lacks: it meets their damage again."""
        receipts, allow = self.output.receipts(self._tensor_files), self.work.plan.options.allow
        return {n: r for n, r in receipts.items() if not r.seen or allow.issuperset(r.seen.allowed)}

    def _missing(self) -> set[str]:
        return set(self._tensor_files).difference(self._finished())

    def _write(self) -> Manifest:
        work, output = self.work, self.output
        output.require_space(self._missing())
        # The workers must stop before a failed run is tidied away.
        with ExitStack() as afterwards, self.pool as on_workers:
            if work.staged:
                afterwards.callback(sweep)
            allowed = self._examine(on_workers) if self._tensor_files else []
            digested = self.file_versions
            digests = None if work.store.streamed else self._source_digests(on_workers)
            self._resume()
            output.adopt(self._missing())
            self._write_tensor_files(on_workers)
        small, written = output.write_small_files()
        self.bytes_written += 0 if self.earlier else written
        self._confirm_source()
        if digests is None or self.file_versions != digested:  # changed before it was converted
            digests = self._source_digests()
        manifest = dataclasses.replace(self._collect(small, allowed), source_digests=digests)
        work.plan.refuse_forbidden(manifest)  # which the run that was resumed allowed
        warn(repair_warnings(manifest, manifest.changes), self.strict)
        return manifest

    def _examine(self, on_workers: Runner) -> list[str]:
        """Gives the codes that are let through. Each job examines its own share of a bucket."""
        model, sharders = self.work.plan.model, self.work.plan.sharders
        if model.store.streamed:
            damage = self._streamed.damaged_common()
        else:
            needed = files_needed(model, every_expert(sharders, self.ranks))
            scalars = {prefix: sharder.scalars for prefix, sharder in sharders.items()}
            damage = examine_weights(model, scalars, needed, self.work.workers, on_workers)
        return let_through(damage, self.work.plan.options.allow)

    def _resume(self) -> None:
        """Keep the finished files, if the source still gives their bytes."""
        doubtful = {
            n: r.record for n, r in self._finished().items() if not self._streamed.made(n, r)
        }
        if doubtful and (changed := self.work.changed_sources(self.output.store().root, doubtful)):
            if not self.overwrite:
                raise Refusal(
                    f"{self.output.label} holds an unfinished run of another source, or the "
                    f"source has changed in {abbreviate(changed)}.",
                    "Give another -o, or add --overwrite to discard it.",
                    code="other_conversion",
                )
            self.output.restart()

    def _write_tensor_files(self, on_workers: Runner) -> None:
        work, ray = self.work, bool(self.ray)
        jobs = [*map(self._streamed.looking, work.jobs(self._missing(), ray=ray))]
        self.bytes_written = sum(job.nbytes for job in jobs)
        if work.staged and not ray:  # before anything is written
            scratch_for(jobs, work.sent, work.workers).fitting()
        units = work.units(jobs, self.output.destination(), ray)
        with ThreadPoolExecutor(1) as meanwhile:
            if work.staged and self.verify and not ray:  # torch, while the link is the limit
                meanwhile.submit(import_module, "moeconv.checks.kernel")
            run = partial(run_on_ray, address=self.ray) if self.ray else on_workers
            done = run("Converting", units) if units else []
        if work.staged:
            self.output.arrived(done)
            self._streamed.learn(done)

    def _confirm_source(self) -> None:
        work, model = self.work, self.work.plan.model
        file_versions = source_versions(model, anew=True)
        if not (touched := touched_files(self.file_versions, file_versions)):
            return
        # An object has no stamp that changes idly: it was written again.
        if model.store.streamed or not is_as_planned(model, work.plan.manifest.source.fingerprint):
            raise changed_under_run(model, touched, "; with --overwrite, if its weights are new")
        receipts = self._kept | {name: each.record for name, each in self._finished().items()}
        sources = work.sources(receipts)
        doubtful = {n: record for n, record in receipts.items() if sources[n].intersection(touched)}
        if changed := work.changed_sources(self.output.store().root, doubtful):
            self.output.abandon()
            raise changed_under_run(model, [name for name in touched if name in changed] or changed)
        self.file_versions = file_versions

    def _collect(self, small: dict[str, FileRecord], allowed: list[str]) -> Manifest:
        draft, receipts = self.work.plan.manifest, self._finished()
        earlier = self.earlier or draft
        files, changes = self._kept | small, list(earlier.changes)
        for name in self._tensor_files:
            if not (receipt := receipts.get(name)):
                raise self.output.lost(name)
            files[name] = receipt.record
            changes += receipt.changes
            allowed += receipt.seen.allowed if receipt.seen else ()
        draft = dataclasses.replace(
            draft,
            source=self._streamed.with_samples(receipts, self.earlier),
            allowed=sorted({*earlier.allowed, *draft.allowed, *allowed}),
            verification=earlier.verification,
            carried=earlier.carried,
            moeconv_version=earlier.moeconv_version,
        )
        return with_files(draft, files, changes)
