"""Any experts of a layer, in any order, from whichever ranks' files hold them.

An expert's bytes depend on the TP rank alone, so shards made for one EP size serve any other.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from moeconv.shards.manifest import Manifest


@dataclass(frozen=True)
class Run:
    """Experts that are adjacent both in a rank's files and in the slots that want them."""

    rank: int
    experts: list[int]
    stored: int  # the first one's slot in the files
    slot: int


@dataclass(frozen=True)
class Slots:
    prefix: str
    tp_rank: int
    experts: tuple[int, ...]  # the one in each slot; a redundant one may be in several

    @classmethod
    def of_rank(cls, manifest: Manifest, rank: int, prefix: str) -> "Slots":
        experts = manifest.parallel.experts(rank, manifest.layers[prefix])
        return cls(prefix, manifest.parallel.tp_rank(rank), tuple(experts))

    def runs(self, manifest: Manifest) -> Iterator[Run]:
        parallel, spec = manifest.parallel, manifest.layers[self.prefix]
        places = {
            expert: (rank, stored)
            for rank in range(self.tp_rank, parallel.ranks, parallel.moe_tp)
            for stored, expert in enumerate(parallel.experts(rank, spec))
        }
        run = None
        for slot, expert in enumerate(self.experts):
            rank, stored = places[expert]
            if run and (rank, stored) == (run.rank, run.stored + len(run.experts)):
                run.experts.append(expert)
                continue
            if run:
                yield run
            run = Run(rank, [expert], stored, slot)
        if run:
            yield run
