"""MXFP8 for FlashInfer's `cutlass_fused_moe`."""

from moeconv.formats import MXFP8
from moeconv.targets import storage
from moeconv.targets.target import Alignment, Target

TARGET = Target(
    name="cutlass-mxfp8-sm100",
    backend="cutlass",
    format=MXFP8,
    archs=("sm100",),
    alignment=Alignment(gated=128, ungated=128, hidden=128),  # the binding's getQuantParams
    call="moeconv.kernels.cutlass:MXFP8",
    parts={
        "codes": storage.up_first("F8_E4M3"),
        "scales": storage.up_first_swizzled("U8"),
        "bias": storage.CUTLASS_BIAS,
    },
)
