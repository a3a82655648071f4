"""What every kernel call shares: padding the tokens, and where the routing weight applies."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moeconv.experts import LayerSpec
from moeconv.kernels.libraries import Library
from moeconv.kernels.precision import BF16, Precision, Quantized
from moeconv.kernels.routing import Logits, TopK, route

if TYPE_CHECKING:
    from moeconv.kernels.rank_layer import RankLayer


@dataclass(frozen=True)
class Call:
    """One way to run a target's kernel on one rank's layer."""

    kernel: str
    library: Library
    precision: Precision  # of the activations, at the input of both GEMMs
    # (layer, tokens [T, padded_hidden], TopK or Logits) -> [T, padded_hidden]
    launch: Callable[[RankLayer, Quantized, Any], Tensor]
    # Whether `launch` takes this layer's Logits, and routes in the kernel.
    routes_itself: Callable[[LayerSpec], bool] = lambda spec: False
    # Other ways in which engines run the same tensors. The kernel check tries them too.
    alternatives: tuple[Call, ...] = ()
    # The activations that an alternative can run, if fewer than the target's.
    only_for: tuple[str, ...] | None = None
    # True where the kernel quantizes BF16 tokens itself.
    takes_bf16: bool = False

    def __call__(
        self, layer: RankLayer, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor
    ) -> Tensor:
        """This rank's partial output, as float32 [tokens, hidden]."""
        weights = topk_weights.float()
        if not isinstance(layer.experts, range):
            layer, topk_ids = _numbered_by_slot(layer, topk_ids)
        if layer.spec.routing.weight_on_input:
            # One row for each token and expert, since each expert gets another input.
            inputs = (hidden[:, None].float() * weights[..., None]).flatten(0, 1)
            ids = topk_ids.int().reshape(-1, 1).contiguous()
            outputs = self._run(layer, inputs, TopK(ids, torch.ones_like(weights).reshape(-1, 1)))
            return outputs.unflatten(0, weights.shape).sum(1)
        return self._run(layer, hidden, TopK(topk_ids.int().contiguous(), weights.contiguous()))

    def from_logits(
        self,
        layer: RankLayer,
        hidden: Tensor,
        logits: Tensor,
        bias: Tensor | None = None,
        expert_scale: Tensor | None = None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """The same from router logits: routed by the kernel where it can, and otherwise here."""
        router = Logits(logits.float().contiguous(), bias, expert_scale, chosen)
        if self.routes_itself(layer.spec) and isinstance(layer.experts, range):
            return self._run(layer, hidden, router)
        return self(layer, hidden, *route(layer.spec.routing, router))

    def ways(self, activation: str) -> list[Call]:
        """This call, and each alternative that can run `activation`."""
        others = [c for c in self.alternatives if c.only_for is None or activation in c.only_for]
        return [self, *others]

    def _run(self, layer: RankLayer, hidden: Tensor, routing: TopK | Logits) -> Tensor:
        spec = layer.spec
        if len(hidden) == 0:
            return hidden.new_zeros(0, spec.hidden, dtype=torch.float32)
        padded = torch.nn.functional.pad(hidden, (0, spec.padded_hidden - spec.hidden)).contiguous()
        precision = BF16 if self.takes_bf16 else self.precision
        tokens = precision.quantize(padded, layer.tensors.get("a1_gscale"))
        with torch.cuda.device(hidden.device) if hidden.is_cuda else nullcontext():
            return self.launch(layer, tokens, routing)[:, : spec.hidden].float()


def _numbered_by_slot(layer: RankLayer, ids: Tensor) -> tuple[RankLayer, Tensor]:
    """Kernels take a rank's experts to be consecutive: number them from 0, and the others after."""
    others = sorted(set(range(layer.spec.experts)) - set(layer.experts))
    new_ids = torch.tensor([*layer.experts, *others], device=ids.device).argsort()
    return replace(layer, experts=range(len(layer.experts))), new_ids[ids.long()]
