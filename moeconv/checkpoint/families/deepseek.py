"""DeepSeek-V3, and the models that took its router: Kimi, GLM and Nemotron-H."""

from moeconv.checkpoint.config import Config
from moeconv.checkpoint.families.family import Family, stated_activation, top_k
from moeconv.experts import Routing


def _routing(config: Config, block: str) -> Routing:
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
        "glm_moe_dsa",
    ),
    _routing,
)
NEMOTRON_H = Family(("nemotron_h",), _routing, lambda config: stated_activation(config, "relu2"))
