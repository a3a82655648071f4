"""What the bytes of a quantized matrix mean. One file a format."""

import copyreg

from moeconv.formats.format import Format, PartFormat
from moeconv.formats.fp8_block import FP8_BLOCK
from moeconv.formats.fp8_channel import FP8_CHANNEL
from moeconv.formats.fp8_tensor import FP8_TENSOR
from moeconv.formats.int4 import EVERY_INT4, INT4
from moeconv.formats.mxfp4 import MXFP4
from moeconv.formats.mxfp8 import MXFP8
from moeconv.formats.nvfp4 import NVFP4

_ALL = (NVFP4, MXFP4, MXFP8, FP8_BLOCK, FP8_TENSOR, FP8_CHANNEL, *EVERY_INT4)
FORMATS = {format.name: format for format in _ALL}

__all__ = [
    "FORMATS",
    "FP8_BLOCK",
    "FP8_CHANNEL",
    "FP8_TENSOR",
    "INT4",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "Format",
    "PartFormat",
]


def _named(name: str) -> Format:
    return FORMATS[name]


# Workers in other processes look a format up, since its functions cannot be pickled.
copyreg.pickle(Format, lambda format: (_named, (format.name,)))
