"""The right answer: experts' outputs, computed from the source's whole matrices."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from moeconv.convert.slicing import LayerSharder, RankSlice
from moeconv.experts import DOWN, Gemm, Matrices, Part
from moeconv.formats import Format
from moeconv.formats.decode import activate, multiply, weight_rows
from moeconv.shards.changes import Ledger
from moeconv.transforms.transform import Loss

Upload = Callable[[np.ndarray], torch.Tensor]


class SourceExperts:
    """A layer's experts, a few at a time, with the target's transforms applied on `ranks`.

    Each `load` replaces the last. With a ledger, what the transforms cost is measured.
    """

    def __init__(
        self,
        sharder: LayerSharder,
        ranks: Sequence[int],
        upload: Upload,
        most: int = 1,
        ledger: Ledger | None = None,
    ) -> None:
        self._sharder, self._ranks, self._upload, self._ledger = sharder, ranks, upload, ledger
        self._readers = {gemm: sharder.reader(gemm, most) for gemm in sharder.spec.gemms}
        self._parts: dict[Gemm, dict[Part, torch.Tensor]] = {}
        self._global_scale: dict[Gemm, torch.Tensor] = {}

    def load(self, experts: int | list[int]) -> "SourceExperts":
        """Given a list, tokens and results are [experts, tokens, ...]; else [tokens, ...]."""
        sharder, ranks = self._sharder, self._ranks
        batch, axis = (experts, slice(None)) if isinstance(experts, list) else ([experts], 0)
        first, last = (sharder.parallel.window(r, sharder.spec) for r in (ranks[0], ranks[-1]))
        for gemm, reader in self._readers.items():
            whole = reader.read(batch, range(first.start, last.stop))
            for rank in ranks:
                self._adjust(rank_slice := sharder.rank_slice(rank, gemm, batch, whole))
            self._parts[gemm] = {part: self._upload(a)[axis] for part, a in whole.parts.items()}
            self._global_scale[gemm] = self._upload(rank_slice.matrices.global_scale)[axis]
        return self

    def project(self, x: torch.Tensor) -> list[torch.Tensor]:
        """The first GEMM, without biases: gate and up, or up alone."""
        spec = self._sharder.spec
        return self._multiply(
            spec.gemms[0], F.pad(x.float(), (0, spec.padded_hidden - spec.hidden))
        )

    def activations(self, projected: Sequence[torch.Tensor]) -> torch.Tensor:
        """The second GEMM's input."""
        spec = self._sharder.spec
        biased = [y + self._bias(spec.gemms[0], role) for role, y in enumerate(projected)]
        return activate(spec.activation, biased[0], biased[-1])

    def down(self, h: torch.Tensor, ranks: Sequence[int]) -> torch.Tensor:
        """The second GEMM, over the intermediate columns that these ranks hold."""
        spec, parallel = self._sharder.spec, self._sharder.parallel
        if len(ranks) < parallel.moe_tp:
            held = h.new_zeros(h.shape[-1])
            for rank in ranks:
                held[parallel.columns(rank, spec).start : parallel.columns(rank, spec).stop] = 1
            h = h * held
        (y,) = self._multiply(DOWN, h)
        if any(parallel.tp_rank(rank) == 0 for rank in ranks):
            y = y + self._bias(DOWN, 0)
        return y[..., : spec.hidden]

    def finish(self, projected: Sequence[torch.Tensor], ranks: Sequence[int]) -> torch.Tensor:
        return self.down(self.activations(projected), ranks)

    def output(self, x: torch.Tensor, ranks: Sequence[int]) -> torch.Tensor:
        return self.finish(self.project(x), ranks)

    def _multiply(self, gemm: Gemm, x: torch.Tensor) -> list[torch.Tensor]:
        y = multiply(x, self._sharder.source.format, self._parts[gemm])
        return [*(y * self._global_scale[gemm][..., None, None]).unbind(-3)]

    def _bias(self, gemm: Gemm, role: int) -> torch.Tensor | float:
        parts = self._parts[gemm]
        return parts["bias"][..., role, :, :].mT if "bias" in parts else 0.0

    def _adjust(self, rank_slice: RankSlice) -> None:
        """In place: a slice's arrays are views into the whole matrices."""
        sharder, ledger, after = self._sharder, self._ledger, rank_slice.matrices
        steps = sharder.tensors.target.transforms_for(sharder.spec)
        measured = ledger and any(step.touches(after).any() for step in steps)
        before = _copy(after) if measured else after
        for step, index, role, _ in sharder.adjust(rank_slice):
            if ledger:
                loss = _measure(sharder.source.format, before, after, (index, role), self._upload)
                name, expert = rank_slice.gemm.roles[role], rank_slice.experts[index]
                ledger.add(rank_slice.rank, step, name, expert, loss)


def _measure(
    format: Format, before: Matrices, after: Matrices, at: tuple[int, int], upload: Upload
) -> Loss:
    """Of one matrix. From the decoded weights, not from the transform's own account."""
    bands = [
        weight_rows(format, {part: upload(array[at]) for part, array in matrices.parts.items()})
        for matrices in (before, after)
    ]
    error = norm = 0.0
    for old, new in zip(*bands, strict=True):
        old = old.double() * float(before.global_scale[at])
        error += float((new.double() * float(after.global_scale[at]) - old).square().sum())
        norm += float(old.square().sum())
    return Loss(error, norm)


def _copy(matrices: Matrices) -> Matrices:
    parts = {part: array.copy() for part, array in matrices.parts.items()}
    return Matrices(parts, matrices.global_scale.copy())
