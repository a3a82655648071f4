"""DeepSeek-V3, and the models that took its router: Kimi, GLM and Nemotron-H."""

from moeconv.checkpoint.config import Config
from moeconv.checkpoint.families.family import Family, stated_activation, top_k, unknown_routing
from moeconv.experts import Routing


def _routing(config: Config, block: str) -> Routing:
    if config.word("scoring_func") not in (None, "sigmoid"):
        return unknown_routing(config, block)
    return Routing(
        "grouped_sigmoid",
        top_k(config),
        renormalize=config.flag("norm_topk_prob", default=True),
        groups=config.integer("n_group") or 1,
        top_groups=config.integer("topk_group") or 1,
        scale=config.number("routed_scaling_factor") or 1.0,
        bias=f"{block}.gate.e_score_correction_bias",
    )


DEEPSEEK = Family(
    (
        "deepseek_v3",
        "deepseek_v32",
        "kimi_k2",
        "kimi_k25",
        "glm4_moe",
        "glm4_moe_lite",
        "glm4v_moe",
        "glm4v_moe_text",
        "glm_moe_dsa",
    ),
    _routing,
)
# Its scores are the square root of a softplus, and its first layers route by a hash of the token.
DEEPSEEK_V4 = Family(("deepseek_v4",), unknown_routing)
NEMOTRON_H = Family(("nemotron_h",), _routing, lambda config: stated_activation(config, "relu2"))
