"""INT4 in groups of 32, for `trtllm_mxint4_block_scale_moe`, with BF16 activations."""

from moeconv.formats import INT4
from moeconv.layouts.gate_up import UP_GATE_ALTERNATING
from moeconv.layouts.layout import Chain
from moeconv.layouts.narrow import Narrow
from moeconv.layouts.nibbles import SignedNibbles
from moeconv.layouts.tiles import BLOCK_MAJOR_K, SHUFFLE_32, SWIZZLE_128X4, VECTOR
from moeconv.targets import index_formulas as read
from moeconv.targets.target import Alignment, Target, TensorLayout
from moeconv.targets.trtllm import limits

_ROWS = Chain(UP_GATE_ALTERNATING, SHUFFLE_32)
_READ_ROWS = (read.shuffled_32, read.up_in_even_rows)

TARGET = Target(
    name="trtllm-int4-sm100",
    backend="trtllm",
    format=INT4,
    archs=("sm100",),
    # Each K is stored in blocks of 128 bytes (FlashInfer's convert_to_block_layout).
    alignment=Alignment(gated=256, ungated=256, hidden=256),
    call="moeconv.kernels.trtllm:INT4",
    limits=limits.USUAL,
    parts={
        "codes": TensorLayout(
            "U8",
            Chain(SignedNibbles(), _ROWS, BLOCK_MAJOR_K),
            (read.block_major_k, read.signed_nibbles, *_READ_ROWS),
        ),
        "scales": TensorLayout(
            "BF16",
            Chain(Narrow("BF16"), _ROWS, SWIZZLE_128X4, VECTOR),
            (read.bfloat16, read.swizzled, *_READ_ROWS),
        ),
    },
    activations=("swiglu",),  # the engines give this kernel no clamp
)
