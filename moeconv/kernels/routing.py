"""From router logits to top-k ids and weights, as a layer's manifest entry describes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from moeconv.errors import Refusal
from moeconv.experts import Routing


class TopK(NamedTuple):
    ids: Tensor  # int32 [tokens, top_k], numbered over all the layer's experts
    weights: Tensor  # float32 [tokens, top_k]


class Logits(NamedTuple):
    logits: Tensor  # float32 [tokens, experts]
    bias: Tensor | None  # [experts]; it helps to choose experts, and never weighs them
    expert_scale: Tensor | None = None  # [experts]; it multiplies their weights
    chosen: Tensor | None = None  # [tokens, top_k]: in a hash layer, hash_table[token ids]


def route(routing: Routing, router: Logits) -> TopK:
    if routing.method not in _METHODS or routing.top_k is None:
        raise Refusal(
            "This layer's routing is unknown, so router logits cannot be used.",
            "Pass each token's experts and weights instead.",
            code="bad_option",
        )
    if routing.expert_scale and router.expert_scale is None:
        raise Refusal(
            f"This layer's routing needs {routing.expert_scale}.",
            "Pass it as expert_scale.",
            code="bad_option",
        )
    if routing.hash_table and router.chosen is None:
        raise Refusal(
            f"This layer takes each token's experts from {routing.hash_table}.",
            "Pass that table's rows for the token ids as chosen.",
            code="bad_option",
        )
    assert routing.scale is not None
    weights, ids = _METHODS[routing.method](routing, routing.top_k, router)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if router.expert_scale is not None:
        weights = weights * router.expert_scale.float()[ids]
    return TopK(ids.int(), weights * routing.scale)


def _softmax_topk(routing: Routing, top_k: int, router: Logits) -> tuple[Tensor, Tensor]:
    return router.logits.softmax(-1).topk(top_k)


def _topk_softmax(routing: Routing, top_k: int, router: Logits) -> tuple[Tensor, Tensor]:
    logits, ids = router.logits.topk(top_k)
    return logits.softmax(-1), ids


def _sigmoid_topk(routing: Routing, top_k: int, router: Logits) -> tuple[Tensor, Tensor]:
    scores = router.logits.sigmoid()
    merit = scores if router.bias is None else scores + router.bias
    if routing.groups and routing.top_groups and routing.groups > 1:
        grouped = merit.unflatten(-1, (routing.groups, -1))
        best = (
            grouped.topk(min(2, grouped.shape[-1])).values.sum(-1).topk(routing.top_groups).indices
        )
        kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(-1, best, True)
        merit = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(-2)
    ids = merit.topk(top_k).indices
    return scores.gather(-1, ids), ids


def _sqrtsoftplus_topk(routing: Routing, top_k: int, router: Logits) -> tuple[Tensor, Tensor]:
    scores = torch.nn.functional.softplus(router.logits).sqrt()
    if routing.hash_table and router.chosen is not None:
        ids = router.chosen.long()
    else:
        ids = (scores if router.bias is None else scores + router.bias).topk(top_k).indices
    return scores.gather(-1, ids), ids


def _top1_sigmoid(routing: Routing, top_k: int, router: Logits) -> tuple[Tensor, Tensor]:
    logits, ids = router.logits.topk(top_k)
    return logits.sigmoid(), ids


_METHODS = {
    "softmax_topk": _softmax_topk,
    "topk_softmax": _topk_softmax,
    "grouped_sigmoid": _sigmoid_topk,
    "sigmoid_topk": _sigmoid_topk,
    "sqrtsoftplus_topk": _sqrtsoftplus_topk,
    "top1_sigmoid": _top1_sigmoid,
}
