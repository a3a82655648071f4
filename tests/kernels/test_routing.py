import pytest
import torch

from moeconv import Refusal
from moeconv.experts import Routing
from moeconv.kernels.routing import Logits, route

LOGITS = torch.tensor([[1.0, 3.0, 1.0, 3.0]])


def test_a_scale_for_each_expert_is_applied_and_cannot_be_left_out():
    routing = Routing("softmax_topk", 2, renormalize=True, expert_scale="router.per_expert_scale")
    ids, weights = route(routing, Logits(LOGITS, None, torch.tensor([1.0, 2.0, 3.0, 4.0])))
    assert dict(zip(ids[0].tolist(), weights[0].tolist(), strict=True)) == {1: 1.0, 3: 2.0}
    with pytest.raises(Refusal, match="per_expert_scale"):
        route(routing, Logits(LOGITS, None))


def test_a_group_may_have_one_expert():
    routing = Routing("grouped_sigmoid", 2, groups=4, top_groups=2)
    assert sorted(route(routing, Logits(LOGITS, None)).ids[0].tolist()) == [1, 3]


def test_a_hash_layer_cannot_be_routed_from_logits_alone():
    routing = Routing("sqrtsoftplus_topk", 2, hash_layers=1, hash_table="gate.tid2eid")
    with pytest.raises(Refusal, match="tid2eid"):
        route(routing, Logits(LOGITS, None))
