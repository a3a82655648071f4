"""Ways of storing a part that several targets share."""

from moeconv.layouts.gate_up import GATE_THEN_UP, UP_GATE_ALTERNATING, UP_THEN_GATE
from moeconv.layouts.layout import Chain
from moeconv.layouts.narrow import Narrow
from moeconv.layouts.packed_scales import PackExponents
from moeconv.layouts.tiles import SHUFFLE_32, SWIZZLE_128X4, VECTOR
from moeconv.targets import index_formulas as read
from moeconv.targets.target import TensorLayout

_SHUFFLED = Chain(UP_GATE_ALTERNATING, SHUFFLE_32)
_READ_SHUFFLED = (read.shuffled_32, read.up_in_even_rows)


def gate_first(dtype: str) -> TensorLayout:
    return TensorLayout(dtype, Chain(GATE_THEN_UP), (read.gate_first,))


def up_first(dtype: str) -> TensorLayout:
    return TensorLayout(dtype, UP_THEN_GATE, (read.up_first,))


def up_first_swizzled(dtype: str) -> TensorLayout:
    return TensorLayout(dtype, Chain(UP_THEN_GATE, SWIZZLE_128X4), (read.swizzled, read.up_first))


def shuffled(dtype: str) -> TensorLayout:
    return TensorLayout(dtype, _SHUFFLED, _READ_SHUFFLED)


def shuffled_swizzled(dtype: str) -> TensorLayout:
    return TensorLayout(dtype, Chain(_SHUFFLED, SWIZZLE_128X4), (read.swizzled, *_READ_SHUFFLED))


TRTLLM_BIAS = TensorLayout("F32", Chain(_SHUFFLED, VECTOR), (read.row_major, *_READ_SHUFFLED))

CUTLASS_BIAS = TensorLayout(
    "BF16",
    Chain(UP_THEN_GATE, VECTOR, Narrow("BF16")),
    (read.bfloat16, read.row_major, read.up_first),
)

PLAIN_BIAS = TensorLayout("F32", Chain(GATE_THEN_UP, VECTOR), (read.gate_first,))

DEEPGEMM_MX_SCALES = TensorLayout(
    "I32",
    Chain(GATE_THEN_UP, PackExponents(repeat=1)),
    (read.packed_exponents, read.gate_first),
    transposed=True,
)
