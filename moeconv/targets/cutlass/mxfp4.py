"""MXFP4 weights for `cutlass_fused_moe`: MXFP8 activations on sm100, BF16 ones on sm90."""

import dataclasses

from moeconv.formats import MXFP4
from moeconv.layouts.gate_up import UP_THEN_GATE
from moeconv.layouts.layout import Chain
from moeconv.layouts.mixed_input import InterleaveBits
from moeconv.layouts.tiles import FOLD_64X4
from moeconv.targets import index_formulas as read
from moeconv.targets import storage
from moeconv.targets.target import Alignment, Target, TensorLayout

SM100 = Target(
    name="cutlass-mxfp4-sm100",
    backend="cutlass",
    format=MXFP4,
    archs=("sm100", "sm120"),
    alignment=Alignment(gated=128, ungated=128, hidden=128),  # the binding's getQuantParams
    call="moeconv.kernels.cutlass:MXFP4_SM100",
    parts={
        "codes": storage.up_first("U8"),
        "scales": storage.up_first_swizzled("U8"),
        "bias": storage.CUTLASS_BIAS,
    },
)

SM90 = dataclasses.replace(
    SM100,
    name="cutlass-mxfp4-sm90",
    archs=("sm90",),
    call="moeconv.kernels.cutlass:MXFP4_SM90",
    parts=SM100.parts
    | {
        "codes": TensorLayout(
            "U8", Chain(UP_THEN_GATE, InterleaveBits()), (read.bit_interleaved, read.up_first)
        ),
        "scales": TensorLayout("U8", Chain(UP_THEN_GATE, FOLD_64X4), (read.folded, read.up_first)),
    },
)
