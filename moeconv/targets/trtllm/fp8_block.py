"""Block FP8 for `trtllm_fp8_block_scale_moe`. The two engines ask it for different layouts."""

import dataclasses

from moeconv.formats import FP8_BLOCK
from moeconv.layouts.gate_up import UP_THEN_GATE
from moeconv.layouts.layout import Chain
from moeconv.layouts.tiles import BLOCK_MAJOR_K, SHUFFLE_16
from moeconv.targets import index_formulas as read
from moeconv.targets import storage
from moeconv.targets.target import Alignment, Target, TensorLayout
from moeconv.targets.trtllm import limits

PLAIN = Target(
    name="trtllm-fp8_block-sm100-sglang",
    backend="trtllm",
    format=FP8_BLOCK,
    archs=("sm100",),
    engines=("sglang",),
    alignment=Alignment(gated=128, ungated=128, hidden=128),  # Fp8BlockScaleLauncher::check_moe
    call="moeconv.kernels.trtllm:FP8_BLOCK",
    limits=limits.BLOCK_SCALE,
    parts={
        "codes": storage.up_first("F8_E4M3"),
        "scales": storage.up_first("F32"),
    },
    activations=("swiglu", "swiglu_clamped"),
)

SHUFFLED = dataclasses.replace(
    PLAIN,
    name="trtllm-fp8_block-sm100-vllm",
    engines=("vllm",),
    parts=PLAIN.parts
    | {
        "codes": TensorLayout(
            "F8_E4M3",
            Chain(UP_THEN_GATE, SHUFFLE_16, BLOCK_MAJOR_K),
            (read.block_major_k, read.shuffled_16, read.up_first),
        ),
    },
)
