"""Qwen3 and its relatives."""

from moeconv.checkpoint.families.family import Family, Stacking, top_k, usual
from moeconv.checkpoint.files.config import Config
from moeconv.experts import Routing


def _routing(config: Config, block: str) -> Routing:
    return Routing("softmax_topk", top_k(config), config.flag("norm_topk_prob", default=False))


def _always_renormalized(config: Config, block: str) -> Routing:
    return Routing("softmax_topk", top_k(config), renormalize=True)


QWEN2 = Family(("qwen2_moe",), _routing, defaults=usual(4, 1408))
QWEN3 = Family(("qwen3_moe",), _routing, defaults=usual(8, 768))
QWEN3_NEXT = Family(("qwen3_next",), _routing, defaults=usual(10, 512, norm_topk_prob=True))
QWEN3_OMNI = Family(("qwen3_omni_moe",), _routing, defaults=usual(8, 768, norm_topk_prob=True))
# Qwen's releases have transposed stacks. transformers 5 reads both kinds, and saves the other.
QWEN3_VL = Family(
    ("qwen3_vl_moe", "qwen3_vl_moe_text"),
    _always_renormalized,
    stacking=Stacking(transposed=True),
    either_way=True,
    tied=True,
    defaults=usual(4, 1408),
)
QWEN3_5 = Family(("qwen3_5_moe", "qwen3_5_moe_text"), _always_renormalized, defaults=usual(8, 512))
