"""Ling: DeepSeek-V3's router, and a SwiGLU that has a limit in some layers."""

from functools import partial

from moeconv.checkpoint.families.deepseek import grouped_routing
from moeconv.checkpoint.families.family import Family, stepped_activation, usual

_LIMITS = "expert_swiglu_limit_list"

LING = Family(
    ("bailing_hybrid", "bailing_moe_v3_vl"),
    partial(grouped_routing, bias="expert_bias"),
    partial(stepped_activation, key=_LIMITS),
    defaults=usual(8, 768, n_group=8, topk_group=4, routed_scaling_factor=2.5),
    own_keys=(_LIMITS, "share_expert_swiglu_limit_list"),
)
