"""E4M3 codes, with a scale for each row."""

from moeconv.formats.dtypes import E4M3, FLOATS
from moeconv.formats.format import WHOLE_ROW, Format, PartFormat, finite_and_unsigned, no_e4m3_nan

FP8_CHANNEL = Format(
    name="fp8_channel",
    parts={
        "codes": PartFormat(("F8_E4M3",), (1, 1), E4M3, pad=0, valid=no_e4m3_nan),
        "scales": PartFormat(FLOATS, (1, WHOLE_ROW), None, 1.0, finite_and_unsigned),
    },
    has_global_scale=False,
)
