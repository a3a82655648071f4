"""The right answer: an expert's output, computed from the source's whole matrices."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from moeconv.convert.slicing import LayerSharder
from moeconv.experts import DOWN, Gemm, Matrices, Part
from moeconv.formats.decode import activate, multiply, upload, weight_rows
from moeconv.shards.changes import Ledger
from moeconv.transforms.transform import Loss


class SourceExpert:
    """One expert, with the target's transforms applied on `ranks`, and measured."""

    def __init__(
        self,
        sharder: LayerSharder,
        expert: int,
        ranks: Sequence[int],
        device: torch.device,
        ledger: Ledger | None = None,
    ) -> None:
        self._sharder, self._device = sharder, device
        self._matrices: dict[Gemm, Matrices] = {}
        one = [expert]
        first, last = (
            sharder.parallel.window(rank, sharder.spec) for rank in (ranks[0], ranks[-1])
        )
        for gemm in sharder.spec.gemms:
            whole = sharder.reader(gemm, 1).read(one, range(first.start, last.stop))
            for rank in ranks:
                rank_slice = sharder.rank_slice(rank, gemm, one, whole)  # views into `whole`
                steps = sharder.tensors.target.transforms_for(sharder.spec)
                measured = ledger and any(step.touches(rank_slice.matrices).any() for step in steps)
                before = _copy(rank_slice.matrices) if measured else rank_slice.matrices
                for step, _, role, _ in sharder.adjust(rank_slice):
                    if ledger:
                        loss = self._measure(before, rank_slice.matrices, role)
                        ledger.add(rank, step, gemm.roles[role], expert, loss)
            self._matrices[gemm] = Matrices(whole.parts, rank_slice.matrices.global_scale)

    def project(self, x: torch.Tensor) -> list[torch.Tensor]:
        """The first GEMM, without biases: gate and up, or up alone."""
        spec = self._sharder.spec
        x = F.pad(x.float(), (0, spec.padded_hidden - spec.hidden))
        return [self._multiply(spec.gemms[0], role, x) for role in range(len(spec.gemms[0].roles))]

    def activations(self, projected: Sequence[torch.Tensor]) -> torch.Tensor:
        """The second GEMM's input."""
        spec = self._sharder.spec
        biased = [y + self._bias(spec.gemms[0], role) for role, y in enumerate(projected)]
        return activate(spec.activation, biased[0], biased[-1])

    def down(self, h: torch.Tensor, ranks: Sequence[int]) -> torch.Tensor:
        """The second GEMM, over the intermediate columns that these ranks hold."""
        spec, parallel = self._sharder.spec, self._sharder.parallel
        if len(ranks) < parallel.moe_tp:
            held = torch.zeros(h.shape[1], device=self._device)
            for rank in ranks:
                held[parallel.columns(rank, spec).start : parallel.columns(rank, spec).stop] = 1
            h = h * held
        y = self._multiply(DOWN, 0, h)
        if any(parallel.tp_rank(rank) == 0 for rank in ranks):
            y = y + self._bias(DOWN, 0)
        return y[:, : spec.hidden]

    def finish(self, projected: Sequence[torch.Tensor], ranks: Sequence[int]) -> torch.Tensor:
        return self.down(self.activations(projected), ranks)

    def output(self, x: torch.Tensor, ranks: Sequence[int]) -> torch.Tensor:
        return self.finish(self.project(x), ranks)

    def _multiply(self, gemm: Gemm, role: int, x: torch.Tensor) -> torch.Tensor:
        matrices = self._matrices[gemm]
        y = multiply(x, self._sharder.source.format, _matrix(matrices, role))
        return y * float(matrices.global_scale[0, role])

    def _bias(self, gemm: Gemm, role: int) -> torch.Tensor | float:
        parts = self._matrices[gemm].parts
        return upload(parts["bias"][0, role, :, 0], self._device) if "bias" in parts else 0.0

    def _measure(self, before: Matrices, after: Matrices, role: int) -> Loss:
        """From the decoded weights, not from the transform's own account."""
        format = self._sharder.source.format
        bands = [weight_rows(format, _matrix(m, role), self._device) for m in (before, after)]
        error = norm = 0.0
        for old, new in zip(*bands, strict=True):
            old = old.double() * float(before.global_scale[0, role])
            error += float((new.double() * float(after.global_scale[0, role]) - old).square().sum())
            norm += float(old.square().sum())
        return Loss(error, norm)


def _matrix(matrices: Matrices, role: int) -> dict[Part, np.ndarray]:
    return {part: array[0, role] for part, array in matrices.parts.items()}


def _copy(matrices: Matrices) -> Matrices:
    parts = {part: array.copy() for part, array in matrices.parts.items()}
    return Matrices(parts, matrices.global_scale.copy())
