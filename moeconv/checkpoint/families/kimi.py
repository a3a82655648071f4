"""Kimi Linear and Kimi-K3: DeepSeek-V3's router under other keys, and in K3 the SiTU activation."""

from moeconv.checkpoint.config import Config
from moeconv.checkpoint.families.family import Family, stated_activation, top_k, unknown_routing
from moeconv.experts import Activation, Routing


def _routing(config: Config, block: str) -> Routing:
    if config.word("moe_router_activation_func") not in (None, "sigmoid"):
        return unknown_routing(config, block)
    grouped = config.flag("use_grouped_topk", default=True)
    return Routing(
        "grouped_sigmoid",
        top_k(config),
        renormalize=config.flag("moe_renormalize", default=True),
        groups=(grouped and config.integer("num_expert_group")) or 1,
        top_groups=(grouped and config.integer("topk_group")) or 1,
        scale=config.number("routed_scaling_factor") or 1.0,
        bias=f"{block}.gate.e_score_correction_bias",
    )


def _activation(config: Config) -> Activation | None:
    if config.word("hidden_act") != "situ":
        return stated_activation(config, "silu")
    beta, linear = (config.number(f"activation_situ_{key}") for key in ("beta", "linear_beta"))
    return Activation("situ", beta=beta or 1.0, linear_beta=linear) if linear else None


KIMI_LINEAR = Family(("kimi_k3", "kimi_linear"), _routing, _activation)
