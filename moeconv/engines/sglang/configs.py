"""How SGLang reads a quantization config: configs/model_config.py and layers/quantization."""

from dataclasses import replace

from moeconv.checkpoint.files.config import Json
from moeconv.checkpoint.guards.settings import as_object
from moeconv.engines.configs.facts import EVERY_MODEL, ConfigFacts, Exclusion

_METHODS = """
    fp8 mxfp8 mxfp4 w8a8_fp8 w4afp8 mxfp_w4a8 compressed-tensors quark quark_mxfp4 auto-round
    modelopt modelopt_fp8 modelopt_fp4 modelopt_mixed minimax_m3_nvfp4 petit_nvfp4 inkling2
    awq awq_marlin gptq_marlin moe_wna16 humming modelslim
"""
_FP8 = Exclusion(
    ("ignored_layers", "modules_to_not_convert"), ("path",), ("path",), ("path", "child")
)
_BY_PATTERN = Exclusion(("ignore",), ("suffix", "regex"), ("suffix", "regex"), experts=())
_LIKE_DEEPSEEK = ("deepseek", "kimi_k2", "glm_moe_dsa")  # they use DeepseekV2MoE


def _mistakes_modelopt(section: Json, separate: bool) -> bool:
    """_parse_modelopt_quant_config takes a mix with no NVFP4 for W4AFP8."""
    layers = as_object(section.get("quantized_layers")).values()
    return (
        bool(layers)
        and section.get("quant_method", "modelopt") == "modelopt"
        and not any("NVFP4" in str(as_object(own).get("quant_algo")).upper() for own in layers)
    )


CONFIGS = ConfigFacts(
    methods=tuple(_METHODS.split()),
    algorithms=("fp8", "nvfp4", "nvfp4_awq", "w4a16_nvfp4", "mxfp8", "mixed_precision"),
    auto_round_types=(),  # its MX formats run only on Intel's GPUs
    mistakes_modelopt=_mistakes_modelopt,
    exclusions={
        "modelopt": Exclusion(
            ("ignore", "modules_to_not_convert", "exclude_modules"),
            linear=("path", "glob", "word"),
            piece=("path",),
            experts=("exact", "glob", "word"),
            head=True,
        ),
        "modelopt_mxfp8": replace(_FP8, keys=("exclude_modules", "ignore")),
        "mxfp8": _FP8,
        "fp8": _FP8,
        "compressed-tensors": _BY_PATTERN,
        "quark": replace(_BY_PATTERN, keys=("exclude",), experts=("exact", "child", "regex")),
    },
    experts_follow_block=False,
    by_suffix=(),
    also_quantizes={("gemma4",): r"\.router\.proj$"},
    spares={("gpt_oss",): ".", ("mixtral", "minimax_m2"): "head$"},
    renames={
        EVERY_MODEL: {".fused_qkv_a_proj": ".fused_qkv_a_proj_with_mqa"},
        ("gemma4",): {".moe.experts": ".experts", ".experts": ".moe.experts"},
        ("minimax_m3",): {".block_sparse_moe.": ".mlp."},
        ("deepseek_v4",): {
            ".attn.": ".self_attn.",
            ".ffn.": ".mlp.",
            ".fused_wqa_wkv": ".wqkv_a",
            ".shared_experts.w2": ".shared_experts.down_proj",
        },
    },
    mxfp4_keys={
        "routed_experts_quant_method": EVERY_MODEL,
        "store_dtype": ("mimo_v2",),
        "expert_dtype": ("ernie5",),
    },
    only_experts={},
    goes_by_expert_dtype=(),
    goes_by_tensors=("deepseek_v4", "deepseek_ref"),  # try_detect_fp4_experts
    pads_shared_expert=(),
    whole_shared_expert={"SGLANG_SHARED_EXPERT_TP1": _LIKE_DEEPSEEK},
)
