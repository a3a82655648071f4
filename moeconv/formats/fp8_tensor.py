"""E4M3 codes, with one scale for the matrix."""

from moeconv.formats.dtypes import E4M3
from moeconv.formats.format import Format, PartFormat, no_e4m3_nan

FP8_TENSOR = Format(
    name="fp8_tensor",
    parts={
        "codes": PartFormat(("F8_E4M3",), (1, 1), E4M3, pad=0, valid=no_e4m3_nan),
    },
    has_global_scale=True,
)
