"""A source layer on its way to a target: read once, padded, and cut into each rank's share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.matrices import MatrixReader, padded_parts, window_of
from moeconv.checkpoint.scalars import Scalars
from moeconv.experts import DOWN, Gemm, LayerSpec, Matrices
from moeconv.io.store import Store
from moeconv.parallel import Degree
from moeconv.targets.rank_tensors import RankTensors
from moeconv.transforms.transform import Loss, Step

# Small experts are read several at a time, so that Python's overhead stays out of the way.
_BATCH_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Share:
    """One rank's part of one GEMM, for a few experts. Its arrays last until the next batch."""

    rank: int
    gemm: Gemm
    experts: range
    matrices: Matrices


@dataclass(frozen=True)
class LayerCut:
    store: Store
    source: SourceLayer
    scalars: Scalars
    tensors: RankTensors
    degree: Degree

    @property
    def spec(self) -> LayerSpec:
        return self.tensors.spec

    def reader(self, gemm: Gemm, batch: int) -> MatrixReader:
        """A reader of whole matrices, padded to the width of all ranks together."""
        width = self.degree.moe_tp * self.spec.rank_intermediate
        parts = padded_parts(self.source, gemm, batch, self.spec.padded_hidden, width)
        return MatrixReader(self.store, self.source, self.scalars, gemm, parts)

    def share(self, rank: int, gemm: Gemm, experts: range, whole: Matrices) -> Share:
        window = self.degree.window(rank, self.spec)
        parts = {
            part: whole.parts[part][window_of(gemm, element, window)]
            for part, element in self.tensors.elements.items()
        }
        if "bias" in parts and gemm == DOWN and self.degree.tp_rank(rank):
            parts["bias"] = np.zeros_like(parts["bias"])  # the ranks' outputs are summed
        return Share(rank, gemm, experts, Matrices(parts, whole.global_scale.copy()))

    def shares(self, ranks: Sequence[int], experts: range) -> Iterator[Share]:
        """The shares of neighbouring ranks, in the order of their files."""
        first, last = (self.degree.window(rank, self.spec) for rank in (ranks[0], ranks[-1]))
        for gemm in self.spec.gemms:
            per_expert = np.prod(self.tensors.logical_shape(gemm, "codes")) * self.degree.moe_tp
            size = int(np.clip(_BATCH_BYTES // per_expert, 1, len(experts)))
            reader = self.reader(gemm, size)
            for start in range(0, len(experts), size):
                batch = experts[start : start + size]
                whole = reader.read(batch, range(first.start, last.stop))
                for rank in ranks:
                    yield self.share(rank, gemm, batch, whole)

    def foreseen_steps(self) -> Iterator[tuple[Step, list[int]]]:
        """The steps that the scalars alone call for, and the experts that they touch."""
        for step in self.tensors.target.steps_for(self.spec):
            touched = [step.touches(Matrices({}, s)) for s in self.scalars.global_scale.values()]
            if experts := np.flatnonzero(np.hstack(touched).any(axis=1)).tolist():
                yield step, experts

    def adjust(self, share: Share) -> Iterator[tuple[Step, int, int, Loss]]:
        """Apply the target's steps in place. Yields each changed matrix's index and role."""
        for step in self.tensors.target.steps_for(self.spec):
            for index, role in np.argwhere(step.touches(share.matrices)).tolist():
                yield (
                    step,
                    index,
                    role,
                    step.change(share.matrices, index, role, self.source.format),
                )
