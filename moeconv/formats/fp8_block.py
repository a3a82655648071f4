"""E4M3 codes, with a scale for every 128 x 128 block."""

from moeconv.formats.dtypes import E4M3, FLOATS
from moeconv.formats.format import Format, PartFormat, finite_and_unsigned, no_e4m3_nan

FP8_BLOCK = Format(
    name="fp8_block",
    parts={
        "codes": PartFormat(("F8_E4M3",), (1, 1), E4M3, pad=0, valid=no_e4m3_nan),
        "scales": PartFormat(
            (*FLOATS, "F8_E8M0", "U8"), (128, 128), None, 1.0, finite_and_unsigned
        ),
    },
    has_global_scale=False,
)
