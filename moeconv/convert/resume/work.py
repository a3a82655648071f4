"""A conversion's files: the work that writes them, and whether the source still gives them."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from moeconv.convert.carried import Carried, SmallFile, Written
from moeconv.convert.draft import Plan
from moeconv.convert.jobs import Destination, Expected, Job, Share, run_job, scratch_for
from moeconv.convert.resume.source_digest import digest_experts
from moeconv.convert.write import shared_files
from moeconv.convert.write_layer import balanced, rank_files, write_batches
from moeconv.io.blocks import Blocks, block_size
from moeconv.io.header import file_size
from moeconv.io.jsonfile import dump
from moeconv.io.writer import FileRecord
from moeconv.runtime.processes import run_in_parallel
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit
from moeconv.shards.manifest import ORIGIN_FILES, ORIGIN_HEADERS, is_output_file, is_tensor_file
from moeconv.shards.output_dir import OutputDir
from moeconv.stores.store import FileDiffers, Store


def small_files(plan: Plan) -> dict[str, SmallFile]:
    """By their names in the output."""
    model, configs = plan.model, plan.config.files
    files: dict[str, SmallFile] = {name: Written(dump(value)) for name, value in configs.items()}
    for name in (*model.small_files, *filter(None, [model.weights.index])):
        # These describe the source, not the shards: an engine or a reader would be misled.
        aside = name.lower() in (*configs, "readme.md") or name == model.weights.index
        taken = is_tensor_file(name) or not is_output_file(name)
        files[f"{ORIGIN_FILES}/{name}" if aside or taken else name] = Carried(model.store, name)
    return files


class Work:
    """`sent`: whether the output is in a bucket."""

    def __init__(self, plan: Plan, workers: int, sent: bool = False) -> None:
        self.plan, self.workers, self.sent = plan, workers, sent
        self.store = plan.model.store
        self.staged = sent or self.store.streamed  # its jobs pass through scratch space
        self.small, self._shared = small_files(plan), shared_files(plan)
        self._parallel = plan.manifest.parallel
        self._layers = dict(rank_files(plan.manifest, list(range(self._parallel.ranks))))
        self._homes = {  # each rank file's layer and rank
            name: (prefix, rank)
            for prefix, files in self._layers.items()
            for rank, own in files.items()
            for name in own
        }
        self._sizes = {
            name: file_size(self._layers[prefix][rank][name])
            for name, (prefix, rank) in self._homes.items()
        }

    def tensor_files(self, ranks: Collection[int]) -> list[str]:
        wanted = set(ranks)
        return [*self._shared, *(name for name, home in self._homes.items() if home[1] in wanted)]

    def small_files_left(self) -> dict[str, SmallFile]:
        """Without those that have gone from the source since the plan was made."""
        return {
            name: file
            for name, file in self.small.items()
            if isinstance(file, Written) or file.store.size(file.source) is not None
        }

    def require_readable_manifest(self) -> None:
        """Of the whole output, with records of the size that they will have."""
        blank = "0" * 32
        files = {name: FileRecord(file.nbytes, blank) for name, file in self.small.items()}
        files |= {name: FileRecord(file.nbytes, blank) for name, file in self._shared.items()}
        for name, (prefix, rank) in self._homes.items():
            size, blocks = self._sizes[name], None
            if self._parallel.moe_tp == 1 or self._parallel.ep > 1:
                experts = self._parallel.experts(rank, self.plan.manifest.layers[prefix])
                blocks = Blocks.blank(block_size(size, len(experts)), size)
            files[name] = FileRecord(size, blank, blocks, blank)
        dataclasses.replace(self.plan.manifest, files=files).to_bytes()

    def jobs(self, names: Collection[str], comparing: bool = False, ray: bool = False) -> list[Job]:
        """The work that gives these tensor files. The files of a rank's layer are made together."""
        which = all if comparing else any
        # A NaN in common/ is then refused at once, and the scalars take long for their size.
        first: list[Job] = []
        jobs: list[Job] = []
        for name, file in self._shared.items():
            if name in names:
                job = Job(self.store, file.write, [name], file.nbytes, Share(file.copied))
                (jobs if name == ORIGIN_HEADERS else first).append(job)
        runs = []
        for prefix, files in self._layers.items():
            ranks = [rank for rank, own in files.items() if which(name in names for name in own)]
            runs += [(prefix, run) for run in self._parallel.adjacent_ranks(ranks)]
        if self.store.streamed:  # a job for each layer, so that none of it is fetched twice
            for prefix, own in groupby(balanced(runs, 1), itemgetter(0)):
                jobs.append(self._layer_job(prefix, [ranks for _, ranks in own]))
        else:
            for prefix, ranks in balanced(runs, 1 if ray else self.workers):
                jobs.append(self._layer_job(prefix, [ranks]))
        return first + sorted(jobs, key=lambda job: -job.nbytes)  # no long one starts last

    def _layer_job(self, prefix: str, runs: list[list[int]]) -> Job:
        sharder, files = self.plan.sharders[prefix], self._layers[prefix]
        batches = [{rank: files[rank] for rank in ranks} for ranks in runs]
        names = [name for ranks in runs for rank in ranks for name in files[rank]]
        experts = {e for ranks in runs for e in self._parallel.experts(ranks[0], sharder.spec)}
        write = partial(write_batches, sharder, batches, self.plan.forbidden)
        nbytes = sum(self._sizes[name] for name in names)
        return Job(self.store, write, names, nbytes, Share([], sharder, sorted(experts)))

    def units(
        self, jobs: list[Job], destination: Destination, ray: bool = False
    ) -> list[Unit[Any]]:
        """Each gives a `Done` if the jobs are staged."""
        if isinstance(destination, OutputDir) and not self.store.streamed:
            return [Unit(partial(job.write, job.store, destination), job.nbytes) for job in jobs]
        scratch = scratch_for(jobs, self.sent, None if ray else self.workers)
        return [Unit(partial(run_job, job, destination, scratch), job.nbytes) for job in jobs]

    def prefix_of(self, name: str) -> str | None:
        """The layer of a rank's file."""
        return self._homes[name][0] if name in self._homes else None

    def sources(self, names: Iterable[str]) -> dict[str, frozenset[str]]:
        """The source's files that each tensor file is made from."""
        found = {name: self._shared[name].sources for name in names if name in self._shared}
        for (prefix, experts), files in self._by_experts(names).items():
            groups = self.plan.model.layers[prefix].tensor_groups
            entries = (
                g.entries.get(0 if g.pattern.stacked else e) for g in groups for e in experts
            )
            found |= dict.fromkeys(files, frozenset(entry.file for entry in entries if entry))
        return found

    def changed_sources(self, root: Path, receipts: Mapping[str, FileRecord]) -> list[str]:
        """If some finished file is not what the source now gives: the files that it is made from.

        A receipt's digest is taken again. A file that has none is made again, and compared.
        """
        sources = self.sources(receipts)
        if len(sources) < len(receipts):  # this source gives no file of that name
            return list(self.plan.model.weights.headers)
        self.store.fetch(frozenset().union(*sources.values()))
        groups = self._by_experts(name for name, record in receipts.items() if record.made_from)
        sizes = {key: receipts[own[0]].bytes * self._parallel.moe_tp for key, own in groups.items()}
        for names, digest in zip(groups.values(), self._digests(sizes), strict=True):
            if any(receipts[name].made_from != digest for name in names):
                return sorted(sources[names[0]])
        copies = {name: record for name, record in receipts.items() if not record.made_from}
        with TemporaryDirectory() as work:  # the output may be read-only
            there = Expected(copies) if self.sent else OutputDir(root, Path(work))
            differing = self.differing_file(there, copies)
        return sorted(sources[differing]) if differing else []

    def _digests(self, sizes: Mapping[tuple[str, tuple[int, ...]], int]) -> list[str]:
        """Of these experts of these layers."""
        shares = [Share([], self.plan.sharders[prefix], list(experts)) for prefix, experts in sizes]
        jobs = [
            Job(self.store, partial(_digest, share), [], nbytes, share)
            for share, nbytes in zip(shares, sizes.values(), strict=True)
        ]
        nowhere = OutputDir(Path(os.devnull), Path(os.devnull))
        done = run_in_parallel("Digests", self.units(jobs, nowhere), self.workers) if jobs else []
        return [each.result if self.store.streamed else each for each in done]

    def differing_file(self, there: OutputDir | Expected, names: Collection[str]) -> str | None:
        """One of these that the source does not give. Those that it gives get receipts."""
        root = Path()
        if isinstance(there, OutputDir):
            root, there = there.root, dataclasses.replace(there, comparing=True)
        try:
            if jobs := self.jobs(names, comparing=True):
                run_in_parallel("Comparing", self.units(jobs, there), self.workers)
        except FileDiffers as error:
            return str(error.path.relative_to(root))
        return None

    def _by_experts(self, names: Iterable[str]) -> dict[tuple[str, tuple[int, ...]], list[str]]:
        """Rank files, by their layer and the experts that they hold slices of."""
        groups = defaultdict(list)
        for name in filter(self._homes.__contains__, names):
            prefix, rank = self._homes[name]
            experts = self._parallel.experts(rank, self.plan.manifest.layers[prefix])
            groups[prefix, tuple(experts)].append(name)
        return groups


def _digest(share: Share, store: Store, output_dir: OutputDir, advance: Advance) -> str:
    assert share.sharder
    return digest_experts(dataclasses.replace(share.sharder, store=store), share.experts, advance)
