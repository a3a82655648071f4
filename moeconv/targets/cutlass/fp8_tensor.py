"""Per-tensor FP8 for FlashInfer's `cutlass_fused_moe`."""

from moeconv.formats import FP8_TENSOR
from moeconv.targets import storage
from moeconv.targets.cutlass.epilogue import OneGemm1Scale
from moeconv.targets.target import Alignment, Target
from moeconv.transforms.merge_scales import MERGE_SCALES

TARGET = Target(
    name="cutlass-fp8_tensor-sm90-sm100",
    backend="cutlass",
    format=FP8_TENSOR,
    archs=("sm90", "sm100", "sm120"),
    alignment=Alignment(gated=16, ungated=16, hidden=16),  # CutlassMoeFCRunner::runMoe
    call="moeconv.kernels.cutlass:FP8_TENSOR",
    parts={
        "codes": storage.up_first("F8_E4M3"),
        "bias": storage.CUTLASS_BIAS,
    },
    epilogue=OneGemm1Scale(),
    transforms=(MERGE_SCALES,),
)
