"""A source layer on its way to a target: read once, padded, and sliced by rank."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.matrices import MatrixReader, padded_part, window_of
from moeconv.checkpoint.experts.scalars import Scalars, is_usable
from moeconv.experts import DOWN, Gemm, LayerSpec, Matrices, Part
from moeconv.parallel import ParallelConfig
from moeconv.stores.store import Store
from moeconv.targets.rank_tensors import RankTensors, pack_input_scales
from moeconv.transforms.transform import Loss, ValueTransform

# Small experts are read several at a time, so that Python's overhead stays out of the way.
_BATCH_BYTES = 2 * 2**20


def refinement(source: SourceLayer, tensors: RankTensors, part: Part) -> tuple[int, int]:
    """How many of the shards' blocks lie in one of the source's, down and across."""
    coarse, fine = source.format.part_formats(biased=True)[part], tensors.part_formats[part]
    return coarse.block[0] // fine.block[0], coarse.block[1] // fine.block[1]


@dataclass(frozen=True)
class RankSlice:
    """One rank's part of one GEMM, for a few experts. Its arrays last until the next batch."""

    rank: int
    gemm: Gemm
    experts: list[int]
    matrices: Matrices


@dataclass(frozen=True)
class LayerSharder:
    store: Store
    source: SourceLayer
    scalars: Scalars
    tensors: RankTensors
    parallel: ParallelConfig

    @property
    def spec(self) -> LayerSpec:
        return self.tensors.spec

    def reader(self, gemm: Gemm, batch: int, codes: bool = True) -> MatrixReader:
        """A reader of whole matrices, padded to the width of all ranks together."""
        width = self.parallel.moe_tp * self.spec.rank_intermediate
        parts = {
            part: padded_part(self.source, gemm, part, batch, self.spec.padded_hidden, width)
            for part in self._parts(codes)
        }
        if "scales" in parts and self.spec.scale_padding is not None:
            parts["scales"].fill(self.spec.scale_padding)
        return MatrixReader(self.store, self.source, self.scalars, gemm, parts)

    def rank_slice(self, rank: int, gemm: Gemm, experts: list[int], whole: Matrices) -> RankSlice:
        window = self.parallel.window(rank, self.spec)
        formats = self.tensors.part_formats
        parts = {
            part: self._refined(part, array)[window_of(gemm, formats[part], window)]
            for part, array in whole.parts.items()
        }
        if "bias" in parts and gemm == DOWN and self.parallel.tp_rank(rank):
            parts["bias"] = np.zeros_like(parts["bias"])  # the ranks' outputs are summed
        return RankSlice(rank, gemm, experts, Matrices(parts, whole.global_scale.copy()))

    def _refined(self, part: Part, array: np.ndarray) -> np.ndarray:
        rows, columns = refinement(self.source, self.tensors, part)
        return array if rows == columns == 1 else array.repeat(rows, -2).repeat(columns, -1)

    def packed_input_scales(self) -> str:
        """Each expert's own. One that is missing or not usable is given the layer's largest."""
        largest = self.tensors.input_scales
        return pack_input_scales(
            np.where(is_usable(values), values, largest.a2 if gemm == DOWN else largest.a1)
            for gemm, values in self.scalars.input_scale.items()
        )

    def rank_slices(
        self, ranks: Sequence[int], experts: list[int], codes: bool = True
    ) -> Iterator[RankSlice]:
        """The slices of neighbouring ranks, in the order of their files. Codes may be left out."""
        first, last = (self.parallel.window(rank, self.spec) for rank in (ranks[0], ranks[-1]))
        for gemm in self.spec.gemms:
            shapes = (self.tensors.logical_shape(gemm, part) for part in self._parts(codes))
            per_expert = max(map(math.prod, shapes), default=1) * self.parallel.moe_tp
            size = int(np.clip(_BATCH_BYTES // per_expert, 1, len(experts)))
            reader = self.reader(gemm, size, codes)
            for start in range(0, len(experts), size):
                batch = experts[start : start + size]
                whole = reader.read(batch, range(first.start, last.stop))
                for rank in ranks:
                    yield self.rank_slice(rank, gemm, batch, whole)
            del reader, whole  # or two GEMMs' arrays would be in memory at once

    def keeps_codes(self, ranks: Sequence[int], experts: list[int]) -> bool:
        """Whether no transform touches these experts, so that their codes need only be moved."""
        if any(all_zero[experts].any() for all_zero in self.scalars.all_zero.values()):
            return False
        steps = self.tensors.target.transforms_for(self.spec)
        slices = self.rank_slices(ranks, experts, codes=False) if steps else ()
        return not any(step.touches(each.matrices).any() for each in slices for step in steps)

    def _parts(self, codes: bool) -> list[Part]:
        return [part for part in self.tensors.part_formats if codes or part != "codes"]

    def foreseen_transforms(self) -> Iterator[tuple[ValueTransform, list[int]]]:
        """The transforms that the scalars alone call for, and the experts that they touch."""
        for step in self.tensors.target.transforms_for(self.spec):
            touched = [step.touches(Matrices({}, s)) for s in self.scalars.global_scale.values()]
            if experts := np.flatnonzero(np.hstack(touched).any(axis=1)).tolist():
                yield step, experts

    def adjust(self, rank_slice: RankSlice) -> Iterator[tuple[ValueTransform, int, int, Loss]]:
        """Apply the target's transforms in place. Yields each changed matrix's index and role."""
        for step in self.tensors.target.transforms_for(self.spec):
            for index, role in np.argwhere(step.touches(rank_slice.matrices)).tolist():
                yield (
                    step,
                    index,
                    role,
                    step.change(rank_slice.matrices, index, role, self.source.format),
                )
