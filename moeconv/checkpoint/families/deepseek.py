"""DeepSeek-V3, and the models that took its router: Kimi K2, GLM, MiMo and Nemotron-H."""

from moeconv.checkpoint.families.family import (
    Family,
    stated_activation,
    top_k,
    unknown_routing,
    usual,
)
from moeconv.checkpoint.files.config import Config
from moeconv.experts import Routing


def grouped_routing(config: Config, block: str, bias: str = "e_score_correction_bias") -> Routing:
    scores = config.word("scoring_func", "score_function", "moe_router_activation_func")
    if scores not in (None, "sigmoid"):
        return unknown_routing(config, block)
    grouped = config.flag("use_grouped_topk", default=True)
    return Routing(
        "grouped_sigmoid",
        top_k(config),
        renormalize=config.flag("moe_renormalize", "norm_topk_prob", default=True),
        groups=(grouped and config.integer("num_expert_group", "n_group")) or 1,
        top_groups=(grouped and config.integer("topk_group")) or 1,
        scale=config.number("routed_scaling_factor") or 1.0,
        bias=f"{block}.gate.{bias}",
    )


DEEPSEEK = Family(
    ("deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25"),
    grouped_routing,
    defaults=usual(8, 2048, n_group=8, topk_group=4, routed_scaling_factor=2.5),
)
GLM4 = Family(("glm4_moe", "glm4v_moe", "glm4v_moe_text"), grouped_routing, defaults=usual(8, 1408))
GLM4_LITE = Family(
    ("glm4_moe_lite",), grouped_routing, defaults=usual(4, 1536, routed_scaling_factor=1.8)
)
GLM5 = Family(("glm_moe_dsa",), grouped_routing, defaults=usual(8, 2048, routed_scaling_factor=2.5))
GLM5_NEXT = Family(
    ("glm5_next", "glm5_next_text"),
    grouped_routing,
    defaults=usual(8, 2048, routed_scaling_factor=2.5, swiglu_limit=10.0),
)
MIMO = Family(("mimo_v2_flash", "mimo_v2"), grouped_routing, defaults=usual(8, 2048))
NEMOTRON_H = Family(
    ("nemotron_h",),
    grouped_routing,
    lambda config: stated_activation(config, "relu2"),
    defaults=usual(2, 7688),
)
