"""What moeconv knows about SGLang.

Its CUTLASS runner is absent for FP8. Block FP8 falls back to Triton there, and per-tensor FP8 is
passed gate first to a kernel that wants up first.
"""

from moeconv.engines.engine import BackendBinding, Engine, Flags, portable_bindings
from moeconv.engines.sglang import selection
from moeconv.engines.sglang.configs import CONFIGS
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
    shard_arguments=("--disable-shared-experts-fusion",),
    backend_flag="--moe-runner-backend",
    parallel_flags=_parallel_flags,
    mixes_tp_and_ep=True,
    configs=CONFIGS,
    bindings=_BINDINGS | portable_bindings({"mxfp4": _PORTABLE_BIASES}),
    other_kernels=(
        *("triton", "marlin", "humming"),
        *("flashinfer_cutedsl", "flashinfer_megamoe", "megamoe"),
    ),
    padded_formats=("mxfp4",),
    kernels=selection.kernels,
    kernel_problem=selection.kernel_problem,
    stock_fault=selection.stock_fault,
    scale_fault=selection.scale_fault,
    notes=selection.notes,
    wrong_result=selection.wrong_result,
)
