"""What moeconv knows about vLLM."""

from moeconv.engines.engine import BackendBinding, Engine, portable_bindings
from moeconv.engines.vllm import selection
from moeconv.launch.vllm import SYNTAX
from moeconv.parallel import ParallelConfig

_CODES = {"gemm1_weights": "w13_weight", "gemm2_weights": "w2_weight"}
_BLOCKS = _CODES | {
    "gemm1_weights_scale": "w13_weight_scale_inv|w13_weight_scale",
    "gemm2_weights_scale": "w2_weight_scale_inv|w2_weight_scale",
}
_BIASED_BLOCKS = _BLOCKS | {"gemm1_bias": "w13_bias", "gemm2_bias": "w2_bias"}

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


def _parallel_arguments(parallel: ParallelConfig) -> list[str]:
    arguments = ["--tensor-parallel-size", str(parallel.tp)]
    if parallel.dp > 1:
        arguments += ["--data-parallel-size", str(parallel.dp)]
    if parallel.ep > 1:
        arguments += ["--enable-expert-parallel"]
    return arguments


VLLM = Engine(
    name="vllm",
    title="vLLM",
    tested_releases=("0.35.0",),
    serve=("vllm", "serve"),
    shard_arguments=("--load-format", "moeconv"),
    backend_flag="--moe-backend",
    parallel_arguments=_parallel_arguments,
    mixes_tp_and_ep=False,  # FusedMoEParallelConfig.make
    more_ranks_than_experts=True,
    bindings=_BINDINGS | portable_bindings(),
    syntax=SYNTAX,
    kernel=selection.kernel,
    refusal=selection.refusal,
    stock_fault=selection.stock_fault,
    scale_fault=selection.scale_fault,
    notes=selection.notes,
    modelopt_block_linears=True,
)
