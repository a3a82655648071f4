"""What moeconv knows about vLLM."""

from dataclasses import replace

from moeconv.checkpoint.files.config import Json
from moeconv.engines.configs.facts import EVERY_MODEL, ConfigFacts, Exclusion
from moeconv.engines.engine import BackendBinding, Engine, Flags, portable_bindings
from moeconv.engines.flags import FlagFacts
from moeconv.engines.vllm import selection
from moeconv.engines.vllm.split import split
from moeconv.parallel import ParallelConfig

_CODES = {"gemm1_weights": "w13_weight", "gemm2_weights": "w2_weight"}
_BLOCKS = _CODES | {
    "gemm1_weights_scale": "w13_weight_scale_inv|w13_weight_scale",
    "gemm2_weights_scale": "w2_weight_scale_inv|w2_weight_scale",
}
_BIASES = {"gemm1_bias": "w13_bias", "gemm2_bias": "w2_bias"}
_BIASED_BLOCKS = _BLOCKS | _BIASES

_EXPERTS = "quant_method.moe_kernel.fused_experts"
_ALPHAS = {
    "output1_scale_gate_scalar": f"{_EXPERTS}.quant_config.g1_alphas",
    "output2_scale_scalar": f"{_EXPERTS}.quant_config.g2_alphas",
}

_FLOOR = 1e-10  # prepare_fp8_moe_layer_for_fi

_BINDINGS = {
    ("trtllm", "nvfp4"): BackendBinding(
        "flashinfer_trtllm",
        _BLOCKS | _ALPHAS | {"output1_scale_scalar": f"{_EXPERTS}.g1_scale_c"},
        hidden_alignment=256,  # trtllm_nvfp4_hidden_alignment
        processed={
            "w13_weight_scale_2": "output1_scale_gate_scalar",
            "w2_weight_scale_2": "output2_scale_scalar",
            "w13_input_scale": "a1",
            "w2_input_scale": "a2",
        },
    ),
    # The MXFP4 alignments are from mxfp4_round_up_hidden_size_and_intermediate_size.
    ("trtllm", "mxfp4"): BackendBinding("flashinfer_trtllm", _BIASED_BLOCKS, hidden_alignment=256),
    ("trtllm", "mxfp8"): BackendBinding("flashinfer_trtllm", _BLOCKS, hidden_alignment=256),
    ("trtllm", "fp8_block"): BackendBinding(
        "flashinfer_trtllm", _BLOCKS, scale_floor=_FLOOR, processed={}
    ),
    ("trtllm", "fp8_tensor"): BackendBinding(
        "flashinfer_trtllm",
        _CODES
        | {
            "output1_scale_scalar": f"{_EXPERTS}._g1_scale_c",
            "output1_scale_gate_scalar": f"{_EXPERTS}._g1_alphas",
            "output2_scale_scalar": f"{_EXPERTS}._g2_alphas",
        },
        requantizes=("sm100",),
    ),
    ("trtllm", "int4"): BackendBinding(
        "flashinfer_trtllm",
        _BLOCKS | {"gemm1_weights": "w13_weight_packed", "gemm2_weights": "w2_weight_packed"},
        environment={"sm100": ("VLLM_USE_FLASHINFER_MOE_INT4=1",)},
    ),
    ("cutlass", "nvfp4"): BackendBinding("flashinfer_cutlass", _BLOCKS | _ALPHAS),
    ("cutlass", "mxfp4"): BackendBinding(
        "flashinfer_cutlass",
        _BIASED_BLOCKS,
        hidden_alignment=128,
        # For gpt-oss it would ask for the kernel with BF16 activations, which only sm90 has.
        arguments={"sm100": ("--quantization-config.moe.activation", "mxfp8")},
    ),
    ("cutlass", "fp8_block"): BackendBinding(
        "flashinfer_cutlass", _BLOCKS, scale_floor=_FLOOR, processed={}
    ),
    ("cutlass", "fp8_tensor"): BackendBinding(
        "flashinfer_cutlass",
        _CODES | _ALPHAS,
        ungated_alignment=128,  # prepare_fp8_moe_layer_for_fi
        requantizes=("sm90", "sm100"),
    ),
    ("deepgemm", "mxfp4"): BackendBinding(
        "deep_gemm", _BLOCKS, hidden_alignment=128, uneven_experts=True
    ),
    ("deepgemm", "mxfp8"): BackendBinding("deep_gemm", _BLOCKS, uneven_experts=True),
    ("deepgemm", "fp8_block"): BackendBinding(
        "deep_gemm",
        _BLOCKS,
        # By default it requantizes to UE8M0 on sm90 too (is_deep_gemm_e8m0_used).
        environment={"sm90": ("VLLM_USE_DEEP_GEMM_E8M0=0",)},
        requantizes=("sm100",),
        uneven_experts=True,
        processed={},
    ),
}

# How vLLM reads a quantization config: model_executor/layers/quantization, and its models.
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
    demands_whole_file=True,  # _normalize_quantization_config, and ModelOpt's `required_fields`
)

_FLAGS = FlagFacts(
    names={
        "moe-backend": {  # config/kernel.py
            "": """auto triton deep_gemm deep_gemm_mega_moe cutlass flashinfer_trtllm
                flashinfer_cutlass flashinfer_cutedsl flashinfer_b12x marlin humming triton_unfused
                aiter flydsl hpc emulation""",
            ">=0.27": "batched_triton",
            ">=0.29": "b12x flashinfer_moe_ep_mega_deep_gemm",
            ">=0.29,<0.32": "flashinfer_moe_ep_mega_cutedsl",
            ">=0.30": "aiter_triton_mxfp4_bf16 rdna3",
            ">=0.32": "flashinfer_moe_ep_cutedsl aiter_mega_moe",
            ">=0.33": "aiter_triton_mxfp4_mxfp4",
            ">=0.35": "aiter_triton_mxfp8_mxfp8 rdna3_int4_int8",
            ">=0.36": "aiter_flydsl_mxfp4_bf16 rdna_hybrid",
        },
        "all2all-backend": {  # config/parallel.py
            "": """naive pplx deepep_high_throughput deepep_low_latency deepep_v2 nixl_ep
                mori_high_throughput mori_low_latency allgather_reducescatter flashinfer_all2allv
                flashinfer_nvlink_two_sided flashinfer_nvlink_one_sided""",
            ">=0.31": "moonep",
            ">=0.32": "passthrough",
            ">=0.34": "mori",
            ">=0.35": "auto mooncake_ep alltoall_batched",
        },
    },
    stages="pipeline-parallel-size",
    offloading=("cpu-offload-gb", "offload-group-size"),
    context_parallel=("prefill-context-parallel-size",),
    plain_kernels={"nvfp4": "marlin", "mxfp4": "marlin", "fp8_block": "triton"},
    # model_loader/__init__.py, and try_verify_and_update_config
    loaders=("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    other_loaders=(
        *("mistral", "modelexpress", "ipc_cache", "model_share", "npcache", "pt", "tensorizer"),
        *("sharded_state", "runai_streamer_sharded", "bitsandbytes"),
    ),
    bucket_loaders=("auto", "runai_streamer", "runai_streamer_sharded", "modelexpress"),
    other_methods=(),
    overruling=("deepseek_v4",),  # DeepseekV4FP8Config
)


def _parallel_flags(parallel: ParallelConfig) -> Flags:
    return {
        "tensor-parallel-size": parallel.tp,
        "data-parallel-size": parallel.dp if parallel.dp > 1 else None,
        "enable-expert-parallel": parallel.ep > 1 or None,
    }


VLLM = Engine(
    name="vllm",
    title="vLLM",
    release="0.36.0",
    serve=("vllm", "serve"),
    shard_arguments=("--load-format", "moeconv"),
    backend_flag="--moe-backend",
    parallel_flags=_parallel_flags,
    mixes_tp_and_ep=False,  # FusedMoEParallelConfig.make
    more_ranks_than_experts=True,
    uneven_experts=True,
    configs=CONFIGS,
    flags=_FLAGS,
    bindings=_BINDINGS | portable_bindings({"mxfp4": _BIASES}),
    other_kernels=(
        *("triton", "marlin", "humming", "b12x", "flashinfer_b12x", "flashinfer_cutedsl"),
        *("deep_gemm_mega_moe", "flashinfer_moe_ep_cutedsl", "flashinfer_moe_ep_mega_deep_gemm"),
    ),
    padded_formats=("mxfp4",),
    kernels=selection.kernels,
    split=split,
    kernel_problem=selection.kernel_problem,
    stock_fault=selection.stock_fault,
    scale_fault=selection.scale_fault,
    notes=selection.notes,
    modelopt_block_linears=True,
)
