"""MiniMax-M2 and M3."""

from moeconv.checkpoint.families.family import (
    Family,
    named_activation,
    top_k,
    unknown_routing,
    usual,
)
from moeconv.checkpoint.files.config import Config
from moeconv.experts import Routing


def _routing(config: Config, block: str) -> Routing:
    if config.word("scoring_func") not in (None, "sigmoid"):
        return unknown_routing(config, block)
    return Routing(
        "sigmoid_topk",
        top_k(config),
        renormalize=True,
        scale=config.number("routed_scaling_factor") or 1.0,
        bias=f"{block}.e_score_correction_bias",
    )


MINIMAX = Family(("minimax_m2",), _routing, defaults=usual(8))
# Always clamped: transformers saves its `hidden_act` as `silu`.
MINIMAX_M3 = Family(
    ("minimax_m3", "minimax_m3_vl", "minimax_m3_vl_text"),
    _routing,
    lambda config: named_activation("swiglu_clamped", config),
    defaults=usual(4, routed_scaling_factor=2.0),
)
