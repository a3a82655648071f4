"""MXFP4 weights for `trtllm_fp4_block_scale_moe`, with BF16 or MXFP8 activations alike."""

from moeconv.experts import USUAL_ACTIVATIONS
from moeconv.formats import MXFP4
from moeconv.targets import storage
from moeconv.targets.target import Alignment, Target
from moeconv.targets.trtllm import limits

TARGET = Target(
    name="trtllm-mxfp4-sm100",
    backend="trtllm",
    format=MXFP4,
    archs=("sm100",),
    # K % (4 x scale block) and K % tileK (trtllm-gen's checkAndUpdateBatchedGemmOptions).
    alignment=Alignment(gated=128, ungated=128, hidden=256),
    call="moeconv.kernels.trtllm:MXFP4",
    limits=limits.USUAL,
    parts={
        "codes": storage.shuffled("U8"),
        # Exponents, though the launcher wants them typed so.
        "scales": storage.shuffled_swizzled("F8_E4M3"),
        "bias": storage.TRTLLM_BIAS,
    },
    activations=(*USUAL_ACTIVATIONS, "situ"),
)
