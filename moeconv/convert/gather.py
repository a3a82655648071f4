"""The codes of a GEMM, from the source to the ranks' files a band at a time, in cache."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from moeconv.checkpoint.experts.layer import TensorGroup
from moeconv.convert.gather_plan import LEAST_BYTES, GatherPlan, plan_gather
from moeconv.convert.slicing import LayerSharder
from moeconv.experts import Gemm
from moeconv.layouts.arrays import UNCHECKED
from moeconv.stores.open_files import OpenFiles


@dataclass(frozen=True)
class Gather:
    sharder: LayerSharder
    gemm: Gemm
    plan: GatherPlan

    def pieces(self, experts: list[int]) -> Iterator[tuple[int, memoryview]]:
        """Each rank's bytes of these experts, in order. They last until the next are asked for."""
        sharder, bands, run = self.sharder, self.plan.bands, self.plan.run
        groups, codes = sharder.source.find(self.gemm, "codes"), sharder.source.format.codes
        size = max((into.stop for band in bands for *_, into in band.reads), default=run)
        buffer = np.empty(size, np.uint8)  # reads follow the padding
        buffer[:run] = codes.pad
        room = np.empty(
            run * max(len(index) for band in bands for _, index in band.takes), np.uint8
        )
        runs, read_into, valid = buffer.view(f"V{run}"), sharder.store.read_into, codes.valid
        # Made once: after a write, Python runs with cold caches, and each step costs threefold.
        steps = [
            (
                [(tensor, offset, buffer[into]) for tensor, offset, into in band.reads],
                [
                    (rank, index, piece.view(runs.dtype), piece.data)
                    for rank, index in band.takes
                    for piece in [room[: run * len(index)]]
                ],
            )
            for band in bands
        ]
        with closing(OpenFiles(sharder.store)) as files:
            for expert, following in zip_longest(experts, experts[1:]):
                if following is not None:
                    self._read_ahead(groups, following, files)
                places = [group.locate(expert) for group in groups]
                for reads, takes in steps:
                    for tensor, offset, into in reads:
                        entry, start = places[tensor]
                        read_into(entry.file, start + offset, into)
                        if valid and not valid(into):  # the plain reader says where
                            everything = range(sharder.spec.intermediate)
                            sharder.reader(self.gemm, 1).read([expert], everything)
                    for rank, index, taken, piece in takes:
                        runs.take(index, None, taken, UNCHECKED)
                        yield rank, piece

    def _read_ahead(self, groups: list[TensorGroup], expert: int, files: OpenFiles) -> None:
        """The reads skip between tensors, so the system foresees none."""
        for group, span in zip(groups, self.plan.spans, strict=True):
            entry, start = group.locate(expert)
            files.read_ahead(entry.file, start + span.start, len(span))


def plan_gathers(sharder: LayerSharder, ranks: Sequence[int], experts: list[int]) -> list[Gather]:
    """One for each GEMM of neighbouring ranks, or none."""
    gemms = sharder.spec.gemms
    suited = all(_is_large_and_in_rows(sharder, gemm) for gemm in gemms)
    if not suited or not sharder.keeps_codes(ranks, experts):
        return []
    plans = {gemm: plan_gather(sharder, gemm, ranks) for gemm in gemms}
    gathers = [Gather(sharder, gemm, plan) for gemm, plan in plans.items() if plan]
    return gathers if len(gathers) == len(gemms) else []


def _is_large_and_in_rows(sharder: LayerSharder, gemm: Gemm) -> bool:
    large = math.prod(sharder.tensors.logical_shape(gemm, "codes")) >= LEAST_BYTES
    return large and all(group.order[2] == 2 for group in sharder.source.find(gemm, "codes"))
