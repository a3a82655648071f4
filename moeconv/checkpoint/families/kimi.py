"""Kimi Linear and Kimi-K3: DeepSeek-V3's router under other keys, and in K3 the SiTU activation."""

from moeconv.checkpoint.families.deepseek import grouped_routing
from moeconv.checkpoint.families.family import Family, stated_activation, usual
from moeconv.checkpoint.files.config import Config
from moeconv.experts import Activation


def _activation(config: Config) -> Activation | None:
    if config.word("hidden_act") != "situ":
        return stated_activation(config, "silu")
    beta, linear = (config.number(f"activation_situ_{key}") for key in ("beta", "linear_beta"))
    return Activation("situ", beta=beta or 1.0, linear_beta=linear) if linear else None


KIMI_K3 = Family(("kimi_k3",), grouped_routing, _activation)
KIMI_LINEAR = Family(
    ("kimi_linear",),
    grouped_routing,
    _activation,
    defaults=usual(8, 1024, routed_scaling_factor=2.446),
)
