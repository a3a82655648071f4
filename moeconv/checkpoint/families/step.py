"""Step-3.5 and 3.7. A layer has one stack for each projection, directly under `.moe.`."""

from functools import partial

from moeconv.checkpoint.families.family import (
    Family,
    stepped_activation,
    top_k,
    unknown_routing,
    usual,
)
from moeconv.checkpoint.files.config import Config
from moeconv.experts import Routing

_LIMITS = "swiglu_limits"


def _routing(config: Config, block: str) -> Routing:
    if config.word("moe_router_activation") not in (None, "sigmoid"):
        return unknown_routing(config, block)
    return Routing(
        "sigmoid_topk",
        top_k(config),
        renormalize=config.flag("norm_expert_weight", default=True),
        scale=config.number("moe_router_scaling_factor") or 1.0,
        bias=f"{block}.router_bias",
    )


STEP = Family(
    ("step3p5", "step3p7"),
    _routing,
    partial(stepped_activation, key=_LIMITS),
    defaults=usual(8, 1280),
    own_keys=(_LIMITS, "swiglu_limits_shared"),
)
