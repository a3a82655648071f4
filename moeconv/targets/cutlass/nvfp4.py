"""NVFP4 weights and activations, for FlashInfer's `cutlass_fused_moe`."""

from moeconv.formats import NVFP4
from moeconv.targets import storage
from moeconv.targets.cutlass.epilogue import OneGemm1Scale
from moeconv.targets.target import Alignment, Target
from moeconv.transforms.merge_scales import MERGE_SCALES

TARGET = Target(
    name="cutlass-nvfp4-sm100",
    backend="cutlass",
    format=NVFP4,
    archs=("sm100", "sm120"),
    # Scale rows % 128 and scale columns % 4 (the binding's getQuantParams).
    alignment=Alignment(gated=64, ungated=128, hidden=128),
    call="moeconv.kernels.cutlass:NVFP4",
    parts={
        "codes": storage.up_first("U8"),
        "scales": storage.up_first_swizzled("F8_E4M3"),
        "bias": storage.CUTLASS_BIAS,
    },
    epilogue=OneGemm1Scale(),
    transforms=(MERGE_SCALES,),
)
