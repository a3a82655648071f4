"""A layer of routed experts as an engine has built it, and the way to its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

from moeconv.serve.activations import EngineActivation


@dataclass(frozen=True)
class EngineLayer:
    module: Any  # vLLM's RoutedExperts or SGLang's FusedMoE
    name: str
    number: int | None  # of the decoder layer; names differ from the checkpoint's
    backend: str  # the one that the engine chose, as its flag names it
    moe_tp: int
    tp_rank: int
    moe_ep: int
    ep_rank: int
    total_experts: int  # not counting redundant ones
    experts: list[int]  # the one in each of its routed slots
    first_slot_id: int  # what its weight loader calls the expert in its first slot
    rank_intermediate: int
    activation: EngineActivation
    interleaved: bool  # loaded as gpt-oss's checkpoint is: gate and up in alternate rows
    lays_out_on_load: bool = False  # its weight loader does, and there is no layout step
    fused_slots: int = 0  # of shared experts. They come last, and the engine fills them
    all_experts: Sequence[int] = ()  # by row, in input scales that are held for all EP ranks

    @property
    def rank(self) -> int:
        return self.ep_rank * self.moe_tp + self.tp_rank

    def routed(self, tensor: torch.Tensor) -> torch.Tensor:
        """The data of a tensor of the layer, without the shared experts' slots."""
        if not self.fused_slots:
            return tensor.data
        local = len(tensor) == len(self.experts) + self.fused_slots
        return tensor.data[: len(self.experts if local else self.all_experts)]

    def find(self, place: str) -> str:
        """The first of a place's alternatives at which the layer has something, or the last."""
        paths = place.split("|")
        return next((path for path in paths if self.get(path) is not None), paths[-1])

    def get(self, path: str) -> Any:
        try:
            return attrgetter(path)(self.module)
        except AttributeError:
            return None
