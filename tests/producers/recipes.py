"""Which checkpoints exist. A name is `<model_type>-<dialect>`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Recipe:
    scheme: str  # in the producer's own words
    format: str  # of the last layer's experts, in the manifest's words
    producer: str = "modelopt"  # a module of this package, after `by_`
    toolchain: str = "current"
    model: dict = field(default_factory=dict)  # arguments of the family's function in models.py
    options: dict = field(default_factory=dict)  # arguments of the producer's `export`
    zero_expert: bool = False  # expert 0 of the last layer is all zeros


def _modelopt(scheme, format, *, toolchain="current", zero_expert=False, options=None, **model):
    return Recipe(f"{scheme}_CFG", format, "modelopt", toolchain, model, options or {}, zero_expert)


def _old_modelopt(scheme, format, **model):
    return _modelopt(scheme, format, toolchain="modelopt-0.37", **model)


def _native_fp8(scheme, *, options=None, **model):
    return Recipe(scheme, "fp8_block", "transformers", model=model, options=options or {})


def _compressed(scheme, format, *, options=None, **model):
    return Recipe(scheme, format, "llmcompressor", "llmcompressor", model, options or {})


_TEXT_ONLY = {"skip": ["*vision*", "*multi_modal_projector*"]}

_SOUND = {
    "deepseek_v3-fp8_native": _native_fp8("float"),
    # Its shared expert is INT4 too, and grows with the padding.
    "deepseek_v3-int4": _compressed("W4A16", "int4", options={"group_size": 32}, intermediate=320),
    "deepseek_v3-nvfp4": _modelopt("NVFP4_MLP_ONLY", "nvfp4"),
    "gemma4-nvfp4": _modelopt("NVFP4_EXPERTS_ONLY", "nvfp4"),
    "glm4_moe-nvfp4": _modelopt("NVFP4_DEFAULT", "nvfp4"),
    "gpt_oss-mxfp4": Recipe("mxfp4", "mxfp4", "gpt_oss"),
    "gpt_oss-nvfp4": _modelopt("NVFP4_MLP_ONLY", "nvfp4"),
    "granitemoe-nvfp4": _modelopt("NVFP4_EXPERTS_ONLY", "nvfp4"),
    "llama4-fp8": _modelopt("FP8_DEFAULT", "fp8_tensor", options=_TEXT_ONLY),
    "llama4-nvfp4": _modelopt("NVFP4_DEFAULT", "nvfp4", options=_TEXT_ONLY),
    "minimax_m2-nvfp4": _modelopt("NVFP4_EXPERTS_ONLY", "nvfp4"),
    "mixtral-fp8": _modelopt("FP8_DEFAULT", "fp8_tensor"),
    "mixtral-fp8_legacy": _old_modelopt("FP8_DEFAULT", "fp8_tensor"),
    "mixtral-nvfp4": _modelopt("NVFP4_DEFAULT", "nvfp4"),
    "nemotron_h-nvfp4": _modelopt("MAMBA_MOE_NVFP4_CONSERVATIVE", "nvfp4"),
    "nemotron_h-nvfp4_latent": _modelopt("MAMBA_MOE_NVFP4_CONSERVATIVE", "nvfp4", latent=256),
    "qwen3_5_moe-nvfp4": _modelopt("NVFP4_EXPERTS_ONLY", "nvfp4"),
    "qwen3_moe-fp8": _modelopt("FP8_DEFAULT", "fp8_tensor"),
    "qwen3_moe-fp8_block": _modelopt("FP8_2D_BLOCKWISE_WEIGHT_ONLY", "fp8_block"),
    "qwen3_moe-fp8_block_legacy": _old_modelopt("FP8_2D_BLOCKWISE_WEIGHT_ONLY", "fp8_block"),
    "qwen3_moe-fp8_channel": _modelopt("FP8_PER_CHANNEL_PER_TOKEN", "fp8_channel"),
    "qwen3_moe-fp8_channel_ct": _compressed("FP8_DYNAMIC", "fp8_channel"),
    "qwen3_moe-fp8_native": _native_fp8("float", intermediate=768),
    # Power-of-two scales, stored as F32 (DeepSeek-V3.2) and as F8_E8M0.
    "qwen3_moe-fp8_native_ue8m0": _native_fp8("ue8m0", options={"float_scales": True}),
    "qwen3_moe-fp8_native_e8m0": _native_fp8("ue8m0"),
    "qwen3_moe-int4": _compressed("W4A16", "int4", options={"group_size": 32}),
    "qwen3_moe-int4_g128": _compressed("W4A16", "int4_g128"),
    # Layer 0 is per-tensor FP8.
    "qwen3_moe-mixed": _modelopt(
        "FP8_DEFAULT", "nvfp4", options={"nvfp4": "*layers.1.mlp.experts.*"}
    ),
    "qwen3_moe-mxfp4": _modelopt("MXFP4_DEFAULT", "mxfp4"),
    "qwen3_moe-mxfp8": _modelopt("MXFP8_DEFAULT", "mxfp8"),
    # Indexed, with layers spread over files.
    "qwen3_moe-nvfp4": _modelopt("NVFP4_DEFAULT", "nvfp4", experts=8, options={"file_size": "1MB"}),
    "qwen3_moe-nvfp4_ct": _compressed("NVFP4", "nvfp4"),
    "qwen3_moe-nvfp4_legacy": _old_modelopt("NVFP4_DEFAULT", "nvfp4", experts=8, intermediate=128),
    "qwen3_moe-w4a16_nvfp4": _modelopt("W4A16_NVFP4", "nvfp4", intermediate=128),
    "qwen3_moe-w4a8_mxfp4_fp8": _modelopt("W4A8_MXFP4_FP8", "mxfp4", intermediate=128),
}


def _experts_fp8(**model):
    return _native_fp8("float", options={"matrices": r"\.experts\.|\.moe\.\w+_proj"}, **model)


def _experts_nvfp4(**model):
    return _modelopt("NVFP4_EXPERTS_ONLY", "nvfp4", **model)


_GROUPS = {"n_group": 2, "topk_group": 1}

# These show a family's names and maths, which no target depends on. So each runs on only a few.
_FAMILIES = {
    "bailing_hybrid-fp8_native": _experts_fp8(num_expert_group=2, topk_group=1),
    "deepseek_v32-fp8_native": _experts_fp8(**_GROUPS),
    "deepseek_v4-fp8_native": _experts_fp8(mlp_layer_types=["hash_moe", "moe"]),
    "deepseek_v4-fp8_native_hash": _experts_fp8(mlp_layer_types=["hash_moe", "hash_moe"]),
    "glm4_moe_lite-fp8_native": _experts_fp8(),
    "glm4v_moe-nvfp4": _experts_nvfp4(head_dim=128),
    "glm5_next-fp8_native": _experts_fp8(),
    "glm_moe_dsa-fp8_native": _experts_fp8(),
    "granitemoehybrid-nvfp4": _experts_nvfp4(layer_types=["full_attention"] * 2),
    "granitemoeshared-nvfp4": _experts_nvfp4(),
    "kimi_k25-fp8_native": _experts_fp8(**_GROUPS),
    "kimi_linear-fp8_native": _experts_fp8(),
    "mimo_v2_flash-fp8_native": _experts_fp8(),
    "minimax_m3_vl-fp8_native": _experts_fp8(),
    "qwen2_moe-nvfp4": _experts_nvfp4(),
    "qwen3_next-fp8_native": _experts_fp8(),
    "qwen3_omni_moe-fp8_native": _experts_fp8(),
    "qwen3_vl_moe-fp8_native": _experts_fp8(),
    "qwen3_vl_moe-nvfp4": _experts_nvfp4(head_dim=128),
    "step3p7-fp8_native": _experts_fp8(
        mlp_layer_types=["sparse"] * 2, swiglu_limits=[0.0, 7.0], moe_router_scaling_factor=3.0
    ),
}

_DEFECTIVE = {
    # ModelOpt blocks stacked MXFP4 experts along their output axis. This one has no answer.
    "llama4-mxfp4": _modelopt("MXFP4_DEFAULT", "mxfp4", options=_TEXT_ONLY),
    # Nor has this one, which has zero points.
    "qwen3_moe-int4_asymmetric": _compressed("W4A16_ASYM", "int4_g128", intermediate=128),
    # ModelOpt exports an all-zero matrix as NaN. The answer is the model's: that expert gives 0.
    "qwen3_moe-fp8_dead_expert": _modelopt(
        "FP8_DEFAULT", "fp8_tensor", zero_expert=True, intermediate=128
    ),
    "qwen3_moe-nvfp4_dead_expert": _modelopt(
        "NVFP4_DEFAULT", "nvfp4", zero_expert=True, intermediate=128
    ),
}

RECIPES = _SOUND | _FAMILIES | _DEFECTIVE
NAMES = tuple(_SOUND)
FAMILY_NAMES = tuple(_FAMILIES)
DEFECTIVE = tuple(_DEFECTIVE)
