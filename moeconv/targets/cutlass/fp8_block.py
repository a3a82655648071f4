"""Block FP8 for FlashInfer's `cutlass_fused_moe`."""

from moeconv.formats import FP8_BLOCK
from moeconv.targets import storage
from moeconv.targets.target import Alignment, Target
from moeconv.transforms.scale_floor import FLOOR_SCALES

TARGET = Target(
    name="cutlass-fp8_block-sm90",
    backend="cutlass",
    format=FP8_BLOCK,
    archs=("sm90",),
    alignment=Alignment(gated=128, ungated=128, hidden=128),  # prepare_cutlass_fp8_block_weights
    call="moeconv.kernels.cutlass:FP8_BLOCK",
    parts={
        "codes": storage.up_first("F8_E4M3"),
        "scales": storage.up_first("F32"),
        "bias": storage.CUTLASS_BIAS,
    },
    transforms=(FLOOR_SCALES,),
)
