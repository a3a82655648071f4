"""Integers from -8 to 7, with a float scale for each group of them and no zero point.

A nibble holds its integer plus 8. Eight fill a little-endian word, the first in its lowest bits.
"""

import numpy as np

from moeconv.formats.format import Format, PartFormat, finite

_PAIRS = np.stack(np.divmod(np.arange(256), 16)[::-1], axis=1).astype(np.float32) - 8


def _in_groups(name: str, size: int) -> Format:
    return Format(
        name=name,
        parts={
            "codes": PartFormat(("I32",), (1, 2), _PAIRS, pad=0x88),
            # Some quantizers flip a group's sign, to give its largest weight the code -8.
            "scales": PartFormat(("BF16", "F16", "F32"), (1, size), None, 1.0, finite),
        },
        has_global_scale=False,
    )


INT4 = _in_groups("int4", 32)
EVERY_INT4 = (INT4, *(_in_groups(f"int4_g{size}", size) for size in (16, 64, 128, 256)))
