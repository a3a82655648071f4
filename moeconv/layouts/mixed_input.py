"""The bit interleave of FP4 codes for Hopper's mixed-input GEMM.

Within 16 rows by 16 bytes, each 32-bit word gathers four bytes, from two rows that are 8 apart
and two columns that are 4 apart, and spreads their bits to where bfloat16 has its sign, exponent
and mantissa after one shift.
"""

from collections import defaultdict
from functools import reduce
from operator import or_

import numpy as np

from moeconv.experts import Shape
from moeconv.layouts.arrays import compiled
from moeconv.layouts.layout import dense

# Where each of a word's four bytes has the bits of its low nibble. The high one's are 16 further.
_POSITIONS = (6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)
_BAND_WORDS = 2**15  # separated at a time, in cache


def _spread() -> np.ndarray:
    """[which of the four bytes, its value] -> its bits in the word."""
    positions = np.hstack([_POSITIONS, np.add(_POSITIONS, 16)])
    bits = np.arange(256)[:, None] >> np.arange(8) & 1
    return (bits << positions[:, None]).sum(axis=-1).astype(np.uint32)


_SPREAD = _spread()


# Both directions take codes [tile, 2, 8, group, half, 2, 4] and words [tile, half, 8, group, 4].
@compiled
def _interleave(codes: np.ndarray, words: np.ndarray, spread: np.ndarray) -> None:
    for tile in range(len(codes)):
        for row in range(8):
            for group in range(codes.shape[3]):
                for half in range(2):
                    for x in range(4):
                        words[tile, half, row, group, x] = (
                            spread[0, codes[tile, 0, row, group, half, 0, x]]
                            | spread[1, codes[tile, 1, row, group, half, 0, x]]
                            | spread[2, codes[tile, 0, row, group, half, 1, x]]
                            | spread[3, codes[tile, 1, row, group, half, 1, x]]
                        )


def _separate(codes: np.ndarray, words: np.ndarray) -> None:
    """Without Numba: a rank does this to one expert as it starts, and would wait for a compile."""
    step = max(1, _BAND_WORDS // words[0].size)
    for start in range(0, len(words), step):
        band, fours = words[start : start + step], codes[start : start + step].view("<u4")[..., 0]
        for n, positions in enumerate(_POSITIONS):
            moves = defaultdict[int, int](int)  # bits that move equally far go together
            for bit, position in enumerate(positions):
                moves[position - bit] |= 0x10001 << bit
            nibbles = reduce(or_, (band >> far & mask for far, mask in moves.items()))
            joined = (nibbles | nibbles >> 12).astype(np.uint8).view("<u4")[..., 0]
            for half in range(2):
                fours[:, n % 2, ..., half, n // 2] = joined[:, half]


def _tiled(codes: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    groups = codes.shape[-1] // 16
    return codes.reshape(-1, 2, 8, groups, 2, 2, 4), words.view("<u4").reshape(-1, 2, 8, groups, 4)


class InterleaveBits:
    def shape(self, shape: Shape) -> Shape:
        return shape

    def apply(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        codes = dense(batch, shape)
        words = np.empty_like(codes)
        _interleave(*_tiled(codes, words), _SPREAD)
        return words

    def undo(self, batch: np.ndarray, shape: Shape) -> np.ndarray:
        words = dense(batch, shape)
        codes = np.empty_like(words)
        _separate(*_tiled(codes, words))
        return codes
