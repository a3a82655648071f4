"""A conversion's files: the work that writes them, and whether the source still gives them."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from moeconv.convert.carried import Carried, SmallFile, Written
from moeconv.convert.draft import Plan
from moeconv.convert.resume.source_digest import digest_experts
from moeconv.convert.write import shared_files
from moeconv.convert.write_layer import balanced, rank_files, write_layer
from moeconv.io.blocks import Blocks, block_size
from moeconv.io.header import file_size
from moeconv.io.jsonfile import dump
from moeconv.io.writer import FileRecord
from moeconv.runtime.processes import run_in_parallel
from moeconv.runtime.workers import Unit
from moeconv.shards.manifest import ORIGIN_FILES, ORIGIN_HEADERS, is_output_file, is_tensor_file
from moeconv.shards.output_dir import OutputDir
from moeconv.stores.store import FileDiffers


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
    def __init__(self, plan: Plan, workers: int) -> None:
        self.plan, self.workers = plan, workers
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

    def units(self, output_dir: OutputDir, names: Collection[str], workers: int) -> list[Unit[Any]]:
        """The work that gives these tensor files. The files of a rank's layer are made together."""
        which = all if output_dir.comparing else any
        # A NaN in common/ is then refused at once, and the scalars take long for their size.
        first: list[Unit[Any]] = []
        units: list[Unit[Any]] = []
        for name, file in self._shared.items():
            if name in names:
                unit = Unit(partial(file.write, output_dir), file.nbytes)
                (units if name == ORIGIN_HEADERS else first).append(unit)
        runs = []
        for prefix, files in self._layers.items():
            ranks = [rank for rank, own in files.items() if which(name in names for name in own)]
            runs += [(prefix, run) for run in self._parallel.adjacent_ranks(ranks)]
        for prefix, ranks in balanced(runs, workers):
            batch = {rank: self._layers[prefix][rank] for rank in ranks}
            nbytes = sum(self._sizes[name] for own in batch.values() for name in own)
            write = partial(
                write_layer, self.plan.sharders[prefix], batch, self.plan.forbidden, output_dir
            )
            units.append(Unit(write, nbytes))
        return first + sorted(units, key=lambda unit: -unit.nbytes)  # no long one starts last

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
        self.plan.model.store.fetch(frozenset().union(*sources.values()))
        groups = self._by_experts(name for name, record in receipts.items() if record.made_from)
        units = [
            Unit(
                partial(digest_experts, self.plan.sharders[prefix], list(experts)),
                receipts[names[0]].bytes * self._parallel.moe_tp,
            )
            for (prefix, experts), names in groups.items()
        ]
        digests = run_in_parallel("Digests", units, self.workers) if units else []
        for names, digest in zip(groups.values(), digests, strict=True):
            if any(receipts[name].made_from != digest for name in names):
                return sorted(sources[names[0]])
        with TemporaryDirectory() as work:  # the output may be read-only
            copies = {name for name, record in receipts.items() if not record.made_from}
            differing = self.differing_file(OutputDir(root, Path(work)), copies)
        return sorted(sources[differing]) if differing else []

    def differing_file(self, output_dir: OutputDir, names: set[str]) -> str | None:
        """One of these that the source does not give. Those that it gives get receipts."""
        comparer = dataclasses.replace(output_dir, comparing=True)
        try:
            if units := self.units(comparer, names, self.workers):
                run_in_parallel("Comparing", units, self.workers)
        except FileDiffers as error:
            return str(error.path.relative_to(output_dir.root))
        return None

    def _by_experts(self, names: Iterable[str]) -> dict[tuple[str, tuple[int, ...]], list[str]]:
        """Rank files, by their layer and the experts that they hold slices of."""
        groups = defaultdict(list)
        for name in filter(self._homes.__contains__, names):
            prefix, rank = self._homes[name]
            experts = self._parallel.experts(rank, self.plan.manifest.layers[prefix])
            groups[prefix, tuple(experts)].append(name)
        return groups
