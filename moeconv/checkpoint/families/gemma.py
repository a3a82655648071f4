"""Gemma 4."""

from moeconv.checkpoint.families.family import Family, stated_activation, top_k
from moeconv.checkpoint.files.config import Config
from moeconv.experts import Routing


def _routing(config: Config, block: str) -> Routing:
    scale = f"{block.removesuffix('.moe')}.router.per_expert_scale"
    return Routing("softmax_topk", top_k(config), renormalize=True, expert_scale=scale)


GEMMA4 = Family(
    ("gemma4", "gemma4_text"),
    _routing,
    lambda config: stated_activation(config, "gelu_tanh"),
    tied=True,
)
