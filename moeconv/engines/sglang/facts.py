"""What moeconv knows about SGLang.

Its CUTLASS runner is absent for FP8. Block FP8 falls back to Triton there, and per-tensor FP8 is
passed gate first to a kernel that wants up first.
"""

from dataclasses import replace

from moeconv.checkpoint.files.config import Json
from moeconv.checkpoint.guards.settings import as_object
from moeconv.engines.configs.facts import EVERY_MODEL, ConfigFacts, Exclusion
from moeconv.engines.engine import BackendBinding, Engine, Flags, portable_bindings
from moeconv.engines.flags import FlagFacts
from moeconv.engines.sglang import selection
from moeconv.engines.sglang.split import split
from moeconv.parallel import ParallelConfig

_CODES = {"gemm1_weights": "w13_weight", "gemm2_weights": "w2_weight"}
_BLOCKS = _CODES | {
    "gemm1_weights_scale": "w13_blockscale_swizzled|w13_weight_scale_inv|w13_weight_scale",
    "gemm2_weights_scale": "w2_blockscale_swizzled|w2_weight_scale_inv|w2_weight_scale",
}
_PORTABLE_BIASES = {"gemm1_bias": "w13_bias", "gemm2_bias": "w2_bias"}
_ALPHAS = {"output1_scale_gate_scalar": "g1_alphas", "output2_scale_scalar": "g2_alphas"}


_BINDINGS = {
    ("trtllm", "nvfp4"): BackendBinding(
        "flashinfer_trtllm",
        _BLOCKS | _ALPHAS | {"output1_scale_scalar": "g1_scale_c"},
        hidden_alignment=256,  # _trtllm_hidden_alignment
    ),
    ("trtllm", "mxfp4"): BackendBinding(
        "flashinfer_mxfp4",
        _BLOCKS | {"gemm1_bias": "w13_weight_bias", "gemm2_bias": "w2_weight_bias"},
        hidden_alignment=256,  # FusedMoE.__init__
    ),
    ("trtllm", "mxfp8"): BackendBinding("flashinfer_trtllm", _BLOCKS),
    ("trtllm", "fp8_block"): BackendBinding("flashinfer_trtllm", _BLOCKS),
    ("trtllm", "fp8_tensor"): BackendBinding(
        "flashinfer_trtllm",
        _CODES
        | {
            "output1_scale_scalar": "output1_scales_scalar",
            "output1_scale_gate_scalar": "output1_scales_gate_scalar",
            "output2_scale_scalar": "output2_scales_scalar",
        },
        gated_alignment=128,  # FusedMoE.__init__
        ungated_alignment=128,
        requantizes=("sm100",),
    ),
    ("trtllm", "int4"): BackendBinding(
        "flashinfer_trtllm",
        _BLOCKS | {"gemm1_weights": "w13_weight_packed", "gemm2_weights": "w2_weight_packed"},
    ),
    ("cutlass", "nvfp4"): BackendBinding("flashinfer_cutlass", _BLOCKS | _ALPHAS),
    ("deepgemm", "fp8_block"): BackendBinding("deep_gemm", _BLOCKS, requantizes=("sm100",)),
}

# How SGLang reads a quantization config: configs/model_config.py and layers/quantization.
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

_FLAGS = FlagFacts(
    names={
        "moe-runner-backend": {  # arg_groups/choices.py
            "": """auto deep_gemm triton flashinfer_trtllm experimental_sgl_trtllm
                flashinfer_trtllm_routed flashinfer_cutlass flashinfer_mxfp4 flashinfer_cutedsl
                flashinfer_megamoe cutlass aiter marlin humming experimental_sgl_marlin hpc_ops
                megamoe intel_xpu""",
            ">=0.5.23": "lora_cutedsl lora_triton lora_marlin",
            "<1.0": "triton_kernel",
            ">=1.0": "gluon",
        },
        "moe-a2a-backend": {  # arg_groups/fields/exec_.py
            "": """none deepep mooncake nixl mori ascend_fuseep megamoe deepep_v2 pplx
                flashinfer_megamoe""",
            "<1.0": "flashinfer ascend_tp",
            ">=1.0": "flashinfer_nvlink_one_sided ascend_ops",
        },
    },
    stages="pp-size",
    offloading=("cpu-offload-gb", "offload-group-size", "kt-weight-path", "enable-paged-experts"),
    context_parallel=("attn-cp-size", "moe-dp-size", "enable-prefill-cp"),
    plain_kernels={"nvfp4": "marlin", "fp8_block": "triton", "fp8_tensor": "triton"},
    loaders=("auto", "safetensors", "fastsafetensors", "runai_streamer"),  # LOAD_FORMAT_CHOICES
    other_loaders=(
        *("instanttensor", "mistral", "layered", "pt", "npcache", "sharded_state", "presharded"),
        *(
            "gguf",
            "expert_pack",
            "bitsandbytes",
            "flash_rl",
            "remote",
            "remote_instance",
            "private",
        ),
    ),
    bucket_loaders=None,
    other_methods=(  # compatible_quantization_methods, and REQUANTIZATION_METHODS
        *("modelopt_fp4", "nvfp4_online", "quark_mxfp4"),
        *("w8a8_int8", "w8a8_fp8", "auto-round", "auto-round-int8"),
    ),
)


def _parallel_flags(parallel: ParallelConfig) -> Flags:
    return {
        "tp-size": parallel.ranks,  # it counts every rank, and attention's DP size divides that
        "attn-dp-size": parallel.dp if parallel.dp > 1 else None,
        "ep-size": parallel.ep if parallel.ep > 1 else None,
    }


SGLANG = Engine(
    name="sglang",
    title="SGLang",
    release="1.0.1",
    serve=("sglang", "serve", "--model-path"),
    shard_arguments=(),
    backend_flag="--moe-runner-backend",
    parallel_flags=_parallel_flags,
    mixes_tp_and_ep=True,
    configs=CONFIGS,
    flags=_FLAGS,
    bindings=_BINDINGS | portable_bindings({"mxfp4": _PORTABLE_BIASES}),
    other_kernels=(
        *("triton", "marlin", "humming"),
        *("flashinfer_cutedsl", "flashinfer_megamoe", "megamoe"),
    ),
    padded_formats=("mxfp4",),
    kernels=selection.kernels,
    split=split,
    kernel_problem=selection.kernel_problem,
    stock_fault=selection.stock_fault,
    scale_fault=selection.scale_fault,
    notes=selection.notes,
    wrong_result=selection.wrong_result,
    switch=selection.switch,
    absent_flags=("enable-dp-attention",),
)
