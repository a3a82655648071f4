"""E4M3 codes, with a power-of-two scale for every 32 of them."""

from moeconv.formats.dtypes import E4M3, E8M0
from moeconv.formats.format import Format, PartFormat, no_e4m3_nan, no_e8m0_nan

MXFP8 = Format(
    name="mxfp8",
    parts={
        "codes": PartFormat(("F8_E4M3",), (1, 1), E4M3, pad=0, valid=no_e4m3_nan),
        # 127 means 1.0, and is vLLM's pad.
        "scales": PartFormat(("U8", "F8_E8M0"), (1, 32), E8M0, pad=127, valid=no_e8m0_nan),
    },
    has_global_scale=False,
)
