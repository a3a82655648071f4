"""Each target's declared limits on experts, top-k and routing, against the launcher's own."""

import dataclasses
import itertools
import re
from unittest.mock import Mock

import pytest

from moeconv.experts import Routing
from moeconv.targets.limits import Limits
from moeconv.targets.trtllm.limits import PER_TENSOR, USUAL
from tests.launcher.build import DATA
from tests.launcher.launcher import Refused
from tests.launcher.layers import TRTLLM, Model, calls, grouped, last_rank, softmax

BLOCK_SCALED = [target for target in TRTLLM if target.format.name in ("fp8_block", "mxfp8")]
OTHERS = [target for target in TRTLLM if target not in BLOCK_SCALED]


def for_each(targets):
    return pytest.mark.parametrize("target", targets, ids=lambda target: target.name)


def small(target, experts, routing):
    return last_rank(target, Model(experts, 256, 256, routing))


def launches(launcher, layer, from_logits=False):
    try:
        launcher.launch(calls(layer.target, "swiglu")[0], layer, 2, [8, -1], from_logits)
    except Refused:
        return False
    return True


@for_each(TRTLLM)
def test_with_given_routes_the_limits_are_the_launchers(launcher, target):
    """Beyond 2048 experts, or a top-k of 32, only the routing kernels would object."""
    top_ks = (1, 3, 4, 7, 8, 32, *[33] * (target in BLOCK_SCALED))
    for experts, top_k in itertools.product((1, 2, 4, 5, 8, 28, 30, 31, 32, 36, 2048), top_ks):
        if top_k <= experts:
            launched = launches(launcher, small(target, experts, softmax(top_k)))
            assert launched == (not target.limits.problem(experts, top_k)), (experts, top_k)


@for_each(TRTLLM)
def test_each_router_launches_at_the_ends_of_its_range(launcher, target):
    for router in target.limits.routers:
        kind = Routing(router.method, 1, router.renormalize, weight_on_input=router.weight_on_input)
        taken = 0
        for experts, top_k, groups, top_groups in itertools.product(
            (*router.experts[:8], router.experts[-1], 64, 384, 388),
            {1, router.top_k},
            {router.groups[0], router.groups[-1]},
            {1, router.top_groups},
        ):
            if top_k > experts or top_groups > groups or experts % groups:
                continue  # no source is read so
            routing = dataclasses.replace(kind, top_k=top_k, groups=groups, top_groups=top_groups)
            if router.takes(experts, routing) and not target.limits.problem(experts, top_k):
                assert launches(launcher, small(target, experts, routing), True), (experts, routing)
                taken += 1
        assert taken, router


# On either side of each boundary that the launcher itself checks: experts, and their routing.
_EVERYWHERE = {"top groups": ((256, grouped(8, 8, 4)), (256, grouped(8, 8, 5)))}
_BOUNDARIES = {
    target.name: _EVERYWHERE | {"grouped": ((256, grouped(22, 8, 4)), (256, grouped(23, 8, 4)))}
    for target in OTHERS
} | {
    target.name: _EVERYWHERE
    | {
        "softmax": ((256, softmax(32)), (256, softmax(33))),
        "grouped": ((256, grouped(8, 8, 4)), (256, grouped(9, 8, 4))),
        "all of the top groups": ((32, grouped(7, 8, 2)), (32, grouped(8, 8, 2))),
        "one group": ((384, grouped(8)), (384, grouped(9))),
        "one group, many experts": ((388, grouped(22)), (388, grouped(23))),
        "many experts": ((388, grouped(9)), (384, grouped(9))),
    }
    for target in BLOCK_SCALED
}


@for_each(TRTLLM)
def test_the_kernel_routes_up_to_each_boundary_and_no_further(launcher, target, monkeypatch):
    for name, sides in _BOUNDARIES[target.name].items():
        inside, outside = (small(target, *side) for side in sides)
        assert inside.call.routes_itself(inside.spec) and launches(launcher, inside, True), name
        assert not outside.call.routes_itself(outside.spec), name
        with monkeypatch.context() as patch:  # as if the limit had not been declared
            patch.setattr(Limits, "router", Mock(return_value=target.limits.router(inside.spec)))
            assert not launches(launcher, outside, True), name
        refused = target.limits.problem(outside.spec.experts, outside.spec.routing.top_k)
        assert launches(launcher, outside) == (not refused), name


# The routing kernels are not built, so their limits are read from their source.


def _source(name):
    (path,) = (*DATA.glob(f"include/**/{name}"), *DATA.glob(f"csrc/**/{name}"))
    return path.read_text()


def _largest_tier(policy):
    traits = _source("RoutingCustomPolicy.cuh").split(f"struct PolicyTraits<{policy}> {{")[1]
    tiers = re.findall(r"Tier<(\d+), (\d+)>", traits.split("};")[0])
    return max((int(experts), int(top_k)) for experts, top_k in tiers)


def _constant(kernel, name):
    source = _source(f"trtllm_fused_moe_routing_{kernel}.cu")
    return int(re.search(rf"^static constexpr int {name} = (\d+);", source, re.MULTILINE)[1])


def test_the_other_limits_are_those_in_the_routing_kernels_source():
    sorting = _largest_tier("NoOpPreprocess, SoftmaxPostprocess")
    sigmoid = _largest_tier("SigmoidBiasPreprocess, ScaledSumNormalizePostprocess")
    assert (USUAL.experts, USUAL.top_k) == sorting
    assert {r.name: (r.experts[-1], r.top_k) for r in PER_TENSOR.routers if 1 in r.groups} == {
        "Default": _largest_tier("SoftmaxPreprocess, NoOpPostprocess"),
        "Renormalize": sorting,
        "RenormalizeNaive": sorting,
        "MiniMax2": sigmoid,
        "DeepSeekV3": sigmoid,
        "Llama4": (
            _constant("llama4", "MaxSupportedExperts"),
            _constant("llama4", "MaxNumTopExperts"),
        ),
    }
    (router,) = (router for router in USUAL.routers if 1 not in router.groups)
    assert (router.groups[-1], router.top_groups, router.group_size[0]) == tuple(
        _constant("deepseek", name)
        for name in ("MaxNumGroups", "MaxNumTopGroups", "NumTopGroupScores")
    )
    checks = _source("trtllm_fused_moe_routing_deepseek.cu")
    assert "mNumExpertGroups <= WarpSize" in checks and router.group_size[-1] == 32
    assert f"data.mNumExperts % {router.experts.step} == 0" in checks
