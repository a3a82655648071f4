"""MXFP8 for FlashInfer's `trtllm_fp8_block_scale_moe`."""

from moeconv.formats import MXFP8
from moeconv.targets import storage
from moeconv.targets.target import Alignment, Target
from moeconv.targets.trtllm import limits

TARGET = Target(
    name="trtllm-mxfp8-sm100",
    backend="trtllm",
    format=MXFP8,
    archs=("sm100",),
    # K % (4 x scale block) and K % tileK (trtllm-gen's checkAndUpdateBatchedGemmOptions).
    alignment=Alignment(gated=128, ungated=128, hidden=256),
    call="moeconv.kernels.trtllm:MXFP8",
    limits=limits.BLOCK_SCALE,
    parts={
        "codes": storage.shuffled("F8_E4M3"),
        "scales": storage.shuffled_swizzled("U8"),
    },
)
