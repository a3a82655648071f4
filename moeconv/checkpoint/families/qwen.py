"""Qwen3 and its relatives."""

from functools import partial

from moeconv.checkpoint.config import Config
from moeconv.checkpoint.families.family import Family, Stacking, top_k
from moeconv.experts import Routing


def _routing(config: Config, block: str, default: bool = False) -> Routing:
    return Routing("softmax_topk", top_k(config), config.flag("norm_topk_prob", default))


def _always_renormalized(config: Config, block: str) -> Routing:
    return Routing("softmax_topk", top_k(config), renormalize=True)


QWEN3 = Family(("qwen2_moe", "qwen3_moe"), _routing)
QWEN3_NEXT = Family(("qwen3_next", "qwen3_omni_moe"), partial(_routing, default=True))
QWEN3_VL = Family(
    ("qwen3_vl_moe", "qwen3_vl_moe_text"), _always_renormalized, stacking=Stacking(transposed=True)
)
QWEN3_5 = Family(("qwen3_5_moe", "qwen3_5_moe_text"), _always_renormalized)
