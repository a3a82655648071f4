"""Per-tensor FP8 for `trtllm_fp8_per_tensor_scale_moe`, which has a scalar for each half."""

from moeconv.formats import FP8_TENSOR
from moeconv.targets import storage
from moeconv.targets.epilogue import StaticInputScales
from moeconv.targets.target import Alignment, Target
from moeconv.targets.trtllm import limits

TARGET = Target(
    name="trtllm-fp8_tensor-sm100",
    backend="trtllm",
    format=FP8_TENSOR,
    archs=("sm100",),
    # Rows % 128 and K % tileK (trtllm-gen's checkAndUpdateBatchedGemmOptions).
    alignment=Alignment(gated=64, ungated=128, hidden=128),
    call="moeconv.kernels.trtllm:FP8_TENSOR",
    limits=limits.PER_TENSOR,
    parts={
        "codes": storage.shuffled("F8_E4M3"),
    },
    epilogue=StaticInputScales(),
    activations=("swiglu", "relu2"),
)
