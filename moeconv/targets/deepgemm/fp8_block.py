"""Block FP8 for DeepGEMM's grouped GEMMs. On sm100 a scale is an exponent alone."""

import dataclasses

from moeconv.formats import FP8_BLOCK
from moeconv.layouts.gate_up import GATE_THEN_UP
from moeconv.layouts.layout import Chain
from moeconv.layouts.narrow import Narrow
from moeconv.layouts.packed_scales import PackExponents
from moeconv.targets import index_formulas as read
from moeconv.targets import storage
from moeconv.targets.target import Alignment, Target, TensorLayout
from moeconv.transforms.requantize import REQUANTIZE_UE8M0

SM90 = Target(
    name="deepgemm-fp8_block-sm90",
    backend="deepgemm",
    format=FP8_BLOCK,
    archs=("sm90",),
    alignment=Alignment(gated=128, ungated=128, hidden=128),  # DeepGEMM's check_sf_layout
    call="moeconv.kernels.deepgemm:FP8_BLOCK_SM90",
    parts={
        "codes": storage.gate_first("F8_E4M3"),
        "scales": storage.gate_first("F32"),
        "bias": storage.PLAIN_BIAS,
    },
)

SM100 = dataclasses.replace(
    SM90,
    name="deepgemm-fp8_block-sm100",
    archs=("sm100",),
    call="moeconv.kernels.deepgemm:FP8_BLOCK_SM100",
    parts=SM90.parts
    | {
        "scales": TensorLayout(
            "I32",
            Chain(GATE_THEN_UP, Narrow("F8_E8M0"), PackExponents(repeat=128)),
            (read.packed_exponents, read.exponents, read.gate_first),
            transposed=True,
        ),
    },
    transforms=(REQUANTIZE_UE8M0,),
)
