"""Qwen3 and its relatives."""

from moeconv.checkpoint.config import Config
from moeconv.checkpoint.families.family import Family, top_k
from moeconv.experts import Routing


def _routing(config: Config, block: str) -> Routing:
    renormalize = config.flag("norm_topk_prob", default=False)
    return Routing("softmax_topk", top_k(config), renormalize)


def _always_renormalized(config: Config, block: str) -> Routing:
    return Routing("softmax_topk", top_k(config), renormalize=True)


QWEN3 = Family(("qwen2_moe", "qwen3_moe", "qwen3_next"), _routing)
QWEN3_5 = Family(("qwen3_5_moe", "qwen3_5_moe_text"), _always_renormalized)
