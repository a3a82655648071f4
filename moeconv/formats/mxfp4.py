"""E2M1 codes, with a power-of-two scale for every 32 of them."""

from moeconv.formats.dtypes import E2M1_PAIRS, E8M0
from moeconv.formats.format import Format, PartFormat, no_e8m0_nan

MXFP4 = Format(
    name="mxfp4",
    parts={
        "codes": PartFormat(("U8", "I8"), (1, 2), E2M1_PAIRS, pad=0),  # DeepSeek-V4 says I8
        # Any finite pad would do, since padded codes are zero. vLLM's is 0.
        "scales": PartFormat(("U8", "F8_E8M0"), (1, 32), E8M0, pad=0, valid=no_e8m0_nan),
    },
    has_global_scale=False,
)
