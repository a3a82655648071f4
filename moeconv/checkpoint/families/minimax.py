"""MiniMax-M2."""

from moeconv.checkpoint.config import Config
from moeconv.checkpoint.families.family import Family, top_k
from moeconv.experts import Routing


def _routing(config: Config, block: str) -> Routing:
    bias = f"{block}.e_score_correction_bias"
    return Routing("sigmoid_topk", top_k(config), renormalize=True, bias=bias)


MINIMAX = Family(("minimax_m2",), _routing)
