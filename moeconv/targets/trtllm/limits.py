"""The limits of the trtllm launchers. Routers are named as in FlashInfer's RoutingMethodType."""

from dataclasses import replace

from moeconv.targets.limits import Limits, Router

# The largest tier of each PolicyTraits, in RoutingCustomPolicy.cuh.
_SOFTMAX = (
    Router("Default", "softmax_topk", False, range(1, 257), 8),
    Router("RenormalizeNaive", "softmax_topk", True, range(1, 2049), 32),
    Router("Renormalize", "topk_softmax", False, range(1, 2049), 32),
    Router("Renormalize", "topk_softmax", True, range(1, 2049), 32),
)
_SIGMOID = Router("MiniMax2", "sigmoid_topk", True, range(1, 1025), 32, biased_and_scaled=True)
_ONE_GROUP = replace(_SIGMOID, name="DeepSeekV3", method="grouped_sigmoid")
# Routing::Runner::run and routingDeepSeek::run. A group is scored by its best two experts.
_GROUPS = replace(
    _ONE_GROUP,
    experts=range(4, 257, 4),
    top_k=22,
    groups=range(2, 9),
    top_groups=4,
    group_size=range(2, 33),
)
# routingLlama4::run.
_TOP_1 = Router("Llama4", "top1_sigmoid", False, range(1, 129), 1, weight_on_input=True)

# Given routes are sorted by a routing kernel too: runPostTopKPipeline.
USUAL = Limits(experts=2048, top_k=32, routers=(*_SOFTMAX, _SIGMOID, _ONE_GROUP, _GROUPS))

# Only this entry point can apply the routing weight to the input.
PER_TENSOR = replace(USUAL, routers=(*USUAL.routers, _TOP_1))

# Fp8BlockScaleLauncher::check_routing.
BLOCK_SCALE = replace(
    USUAL,
    experts_multiple=4,
    top_k_below_experts=True,
    routers=(
        *_SOFTMAX,
        _SIGMOID,
        replace(_ONE_GROUP, top_k=8),
        replace(_ONE_GROUP, experts=range(385, 1025), top_k=22),
        replace(_GROUPS, top_k=8),
    ),
)
