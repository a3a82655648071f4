"""The bit interleave of FP4 codes for Hopper's mixed-input GEMM.

Within 16 rows by 16 bytes, each 32-bit word gathers four bytes, from two rows that are 8 apart
and two columns that are 4 apart, and spreads their bits to where bfloat16 has its sign, exponent
and mantissa after one shift.
"""

import numpy as np

from moeconv.experts import Shape
from moeconv.io.arrays import compiled
from moeconv.layouts.layout import dense


def _spread() -> np.ndarray:
    """[which of the four bytes, its value] -> its bits in the word."""
    positions = np.array([(6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)])
    positions = np.hstack([positions, positions + 16])  # low nibble, then high
    bits = np.arange(256)[:, None] >> np.arange(8) & 1
    return (bits << positions[:, None]).sum(axis=-1).astype(np.uint32)


def _gather(spread: np.ndarray) -> np.ndarray:
    """[which byte of the word, its value] -> its bits in the four source bytes."""
    table = np.zeros((4, 256), np.uint32)
    for source_bit in range(32):
        word = int(spread[source_bit // 8, 1 << source_bit % 8])
        byte, bit = divmod(word.bit_length() - 1, 8)
        table[byte, np.arange(256) >> bit & 1 == 1] |= np.uint32(1 << source_bit)
    return table


_SPREAD = _spread()
_GATHER = _gather(_SPREAD)


# Both loops take codes [tile, 2, 8, group, half, 2, 4] and words [tile, half, 8, group, 4].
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


@compiled
def _separate(codes: np.ndarray, words: np.ndarray, gather: np.ndarray) -> None:
    for tile in range(len(codes)):
        for row in range(8):
            for group in range(codes.shape[3]):
                for half in range(2):
                    for x in range(4):
                        word = words[tile, half, row, group, x]
                        four = gather[0, word & 255] | gather[1, word >> 8 & 255]
                        four |= gather[2, word >> 16 & 255] | gather[3, word >> 24]
                        for n in range(4):
                            codes[tile, n % 2, row, group, half, n // 2, x] = four >> 8 * n & 255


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
        _separate(*_tiled(codes, words), _GATHER)
        return codes
