"""One layer of one rank as torch tensors, and the two ways to run it."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from moeconv.errors import Refusal
from moeconv.experts import LayerSpec
from moeconv.formats.dtypes import storage_dtype
from moeconv.kernels.reference import run_experts
from moeconv.targets import Target
from moeconv.targets.rank_tensors import RankTensors


@dataclass(frozen=True)
class RankLayer:
    """One layer of one rank. `tensors` has the kernel's dtypes and strides."""

    prefix: str
    rank: int
    arch: str
    experts: Sequence[int]  # the global id in each slot: a range, if they are consecutive
    rank_tensors: RankTensors  # their names, shapes and layouts
    tensors: dict[str, torch.Tensor]

    @property
    def layout(self) -> RankTensors:
        """The first name of `rank_tensors`, which callers may still use."""
        return self.rank_tensors

    @property
    def spec(self) -> LayerSpec:
        return self.rank_tensors.spec

    @property
    def target(self) -> Target:
        return self.rank_tensors.target

    @property
    def device(self) -> torch.device:
        return self.tensors["gemm1_weights"].device

    @property
    def call(self) -> Any:
        """The target's real kernel call."""
        if self.target.call is None:
            raise Refusal(
                f"{self.target.backend} shards name no kernel: an engine picks one.",
                code="bad_option",
            )
        return pkgutil.resolve_name(self.target.call)

    def run(
        self, hidden: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        """This rank's partial output, in float32. The layer's is the sum over all ranks.

        `hidden` is [tokens, spec.hidden], and the ids, which are global, and the weights are
        [tokens, top_k]. On a GPU this is the real kernel. On a CPU, or with no kernel named, it is
        the reference.
        """
        if self.device.type == "cpu" or not self.target.kernel_ready:
            return self.run_reference(hidden, topk_ids, topk_weights)
        return self.call(self, *self._inputs(hidden, topk_ids, topk_weights))

    def run_reference(
        self, hidden: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        """As `run`, but by the float32 reference on any device."""
        hidden, topk_ids, topk_weights = self._inputs(hidden, topk_ids, topk_weights)
        output = torch.zeros(hidden.shape, device=self.device)
        for slot, expert in enumerate(self.experts):
            tokens, choices = torch.where(topk_ids == expert)
            if len(tokens):
                x, weights = hidden[tokens].float(), topk_weights[tokens, choices, None].float()
                before, after = (weights, 1) if self.spec.routing.weight_on_input else (1, weights)
                (y,) = run_experts(self.rank_tensors, self._stored(slot), (x * before)[None])
                output.index_add_(0, tokens, y * after)
        return output

    def _inputs(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> list[torch.Tensor]:
        top_k_fits = ids.ndim == 2 and ids.shape == weights.shape and len(ids) == len(hidden)
        if hidden.shape[1:] != (self.spec.hidden,) or not top_k_fits:
            raise Refusal(
                f"{self.prefix} takes hidden states [tokens, {self.spec.hidden}] with ids and "
                f"weights [tokens, top_k], not {list(hidden.shape)}, {list(ids.shape)} and "
                f"{list(weights.shape)}.",
                code="bad_option",
            )
        if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < self.spec.experts:
            raise Refusal(
                f"{self.prefix} has experts 0 to {self.spec.experts - 1}; an id is not one.",
                code="bad_option",
            )
        return [tensor.to(self.device) for tensor in (hidden, ids, weights)]

    def _stored(self, slot: int) -> dict[str, np.ndarray]:
        """The tensors of the expert in this local slot, as they lie in the file."""
        arrays, transposed = {}, self.rank_tensors.transposed
        for name, (dtype, _) in self.rank_tensors.inventory(1).items():
            tensor = self.tensors[name].mT if name in transposed else self.tensors[name]
            tensor = tensor[slot : slot + 1] if tensor.ndim else tensor
            raw = tensor.reshape(-1).view(torch.uint8).cpu().numpy()
            arrays[name] = raw.view(storage_dtype(dtype)).reshape(tensor.shape)
        return arrays
