"""How vLLM reads a quantization config: model_executor/layers/quantization, and its models."""

from dataclasses import replace

from moeconv.checkpoint.files.config import Json
from moeconv.engines.configs.facts import EVERY_MODEL, ConfigFacts, Exclusion

_METHODS = """
    fp8 deepseek_v4_fp8 fbgemm_fp8 w4afp8 mxfp8 mxfp4 gpt_oss_mxfp4 compressed-tensors quark
    modelopt modelopt_fp4 modelopt_mxfp8 modelopt_int8 modelopt_mixed auto-round inc inkling2
    awq auto_awq awq_marlin gptq auto_gptq gptq_marlin moe_wna16 experts_int8 humming torchao
"""
_MODELOPT = Exclusion(
    ("ignore", "exclude_modules"),
    linear=("exact", "glob", "substring"),
    piece=("exact",),
    experts=("exact", "child", "glob", "substring"),
    head=True,
)
_BY_PATTERN = Exclusion(("ignore",), ("exact", "regex"), ("exact", "regex"), experts=())


def _mistakes_modelopt(section: Json, separate: bool) -> bool:
    """_normalize_quantization_config names the method of only some algorithms, in that file."""
    if separate:
        return str(section["quant_algo"]).upper() in ("MXFP8", "W4A16_NVFP4")
    return not section.get("quant_method")


CONFIGS = ConfigFacts(
    methods=tuple(_METHODS.split()),
    algorithms=("fp8", "nvfp4", "w4a16_nvfp4", "mxfp8", "mixed_precision"),
    auto_round_types=("mx_fp",),
    mistakes_modelopt=_mistakes_modelopt,
    exclusions={
        "modelopt": _MODELOPT,
        "modelopt_mxfp8": _MODELOPT,
        "mxfp8": replace(_MODELOPT, keys=("ignored_layers",)),
        "fp8": Exclusion(
            ("ignored_layers", "modules_to_not_convert"), ("exact",), ("exact",), ("exact", "child")
        ),
        "compressed-tensors": _BY_PATTERN,
        "quark": replace(_BY_PATTERN, keys=("exclude",), experts=("exact", "child", "regex")),
        "auto-round": Exclusion(
            ("extra_config",), ("suffix", "regex"), ("exact", "regex"), ("suffix", "child", "regex")
        ),
    },
    experts_follow_block=True,  # _resolve_layer_field
    by_suffix=("glm5_next", "bailing"),
    also_quantizes={
        ("qwen3_moe", "qwen3_vl_moe", "qwen3_omni_moe", "lfm2_moe", "k2_horizon"): r"\.gate$",
        ("qwen3_vl_moe", "qwen3_5_moe"): r"\bvisual\..*\.(attn\.(qkv|proj)|linear_fc[12])$",
        ("kimi_k3",): r"\.routed_expert_(down|up)_proj$",
    },
    spares={("gpt_oss", "deepseek_v4"): "head$"},
    renames={
        ("minimax_m2",): {".block_sparse_moe.": ".mlp."},
        ("gpt_oss",): {".self_attn.": ".attn."},
        ("step3",): {".share_expert.": ".moe.share_expert."},
        ("bailing_hybrid",): {".attention.": ".self_attn."},
        ("deepseek_v4",): {".shared_experts.w2": ".shared_experts.down_proj"},
    },
    mxfp4_keys={
        "store_dtype": EVERY_MODEL,
        "expert_dtype": EVERY_MODEL,
        "routed_experts_quant_method": ("bailing",),
    },
    only_experts={"mxfp4-pack-quantized": ("kimi_k3",)},
    goes_by_expert_dtype=("deepseek_v4",),
    goes_by_tensors=(),
    pads_shared_expert=("deepseek_v4",),  # DeepseekV4MLP
    whole_shared_expert={},
)
