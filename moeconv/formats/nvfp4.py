"""E2M1 codes, an E4M3 scale for every 16 of them, and a float32 scale for the matrix."""

from moeconv.formats.dtypes import E2M1_PAIRS, E4M3
from moeconv.formats.format import Format, PartFormat

NVFP4 = Format(
    name="nvfp4",
    parts={
        "codes": PartFormat(("U8",), (1, 2), E2M1_PAIRS, pad=0),
        # Tensor cores read these scales as unsigned, so a negative one is as wrong as a NaN.
        "scales": PartFormat(("F8_E4M3",), (1, 16), E4M3, pad=0, valid=lambda s: s.max() < 0x7F),
    },
    has_global_scale=True,
)
