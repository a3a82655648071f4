"""How kernels address their tensors, as closed formulas that share nothing with `layouts`.

Each takes one expert's array and its logical shape [roles, rows, columns]. A reading starts from
the stored array, passes through [roles * rows, columns], and ends at the logical shape.
"""

import functools
from collections.abc import Callable

import numpy as np

from moeconv.experts import Shape
from moeconv.formats.dtypes import to_float32

Formula = Callable[[np.ndarray, Shape], np.ndarray]


def _grid(shape: Shape) -> tuple[np.ndarray, np.ndarray, int, int]:
    roles, rows, columns = shape
    return np.arange(roles * rows)[:, None], np.arange(columns)[None], roles * rows, columns


def row_major(stored: np.ndarray, shape: Shape) -> np.ndarray:
    return stored.reshape(-1, shape[-1])


def bfloat16(stored: np.ndarray, shape: Shape) -> np.ndarray:
    return to_float32(stored, "BF16")


def exponents(stored: np.ndarray, shape: Shape) -> np.ndarray:
    return np.ldexp(np.float32(1), stored.astype(np.int32) - 127)


def signed_nibbles(stored: np.ndarray, shape: Shape) -> np.ndarray:
    low, high = (stored << 4).view(np.int8) >> 4, stored.view(np.int8) >> 4
    return (low + 8).astype(np.uint8) | (high + 8).astype(np.uint8) << 4


def swizzled(stored: np.ndarray, shape: Shape) -> np.ndarray:
    return _by_fours(stored, _tile_offsets(shape, 128))


def folded(stored: np.ndarray, shape: Shape) -> np.ndarray:
    return _by_fours(stored, _tile_offsets(shape, 64))


@functools.lru_cache(8)
def _tile_offsets(shape: Shape, tile: int) -> np.ndarray:
    """Where columns c to c + 3 of row r lie, in tiles of `tile` rows by 4 columns. In fours."""
    r, c, _, columns = _grid(shape)
    down = r // tile * tile * columns + r % (tile // 4) * 16 + r % tile // (tile // 4) * 4
    return (down + c[:, ::4] * tile) // 4


def _by_fours(stored: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return stored.reshape(-1).view(f"V{4 * stored.itemsize}").take(offsets).view(stored.dtype)


def block_major_k(stored: np.ndarray, shape: Shape) -> np.ndarray:
    return np.concatenate(list(stored), axis=1)  # stored[k / 128, r, k % 128]


def packed_exponents(stored: np.ndarray, shape: Shape) -> np.ndarray:
    """Byte c % 4 of word [c / 4, n], for the first weight row n of each row of scales."""
    r, c, rows, _ = _grid(shape)
    return (stored[c // 4, r * (stored.shape[1] // rows)] >> c % 4 * 8 & 255).astype(np.uint8)


def bit_interleaved(stored: np.ndarray, shape: Shape) -> np.ndarray:
    """Word x of row r holds the bytes [p, q], [p + 8, q], [p, q + 4] and [p + 8, q + 4]."""
    halves = stored.view("<u2")  # low nibbles, then high nibbles
    r, x = np.arange(len(stored))[:, None], np.arange(stored.shape[1] // 4)[None]
    p, q = r // 16 * 16 + r % 8, x // 4 * 16 + r % 16 // 8 * 8 + x % 4
    codes = np.empty_like(stored)
    for n, bits in enumerate([(6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)]):
        nibbles = _nibble_at(bits)[halves]
        codes[p + n % 2 * 8, q + n // 2 * 4] = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    return codes


@functools.cache
def _nibble_at(bits: tuple[int, ...]) -> np.ndarray:
    picked = np.arange(2**16)[:, None] >> np.array(bits) & 1
    return (picked << np.arange(4)).sum(axis=1).astype(np.uint8)


def _unshuffle(stored: np.ndarray, tile: int) -> np.ndarray:
    d = np.arange(len(stored))
    j = d % tile
    rows = np.empty_like(stored)
    rows[d - j + tile // 8 * (j % 8) + j // 8] = stored
    return rows


def shuffled_32(stored: np.ndarray, shape: Shape) -> np.ndarray:
    return _unshuffle(stored, 32)


def shuffled_16(stored: np.ndarray, shape: Shape) -> np.ndarray:
    return _unshuffle(stored, 16)


def gate_first(stored: np.ndarray, shape: Shape) -> np.ndarray:
    return stored.reshape(shape)


def up_first(stored: np.ndarray, shape: Shape) -> np.ndarray:
    half = len(stored) // 2
    return np.stack([stored[half:], stored[:half]]) if shape[0] == 2 else stored[None]


def up_in_even_rows(stored: np.ndarray, shape: Shape) -> np.ndarray:
    return np.stack([stored[1::2], stored[0::2]]) if shape[0] == 2 else stored[None]


# These move whole rows, so a column of row numbers shows all that they do.
ROW_MOVES = (shuffled_32, shuffled_16, gate_first, up_first, up_in_even_rows)


@functools.lru_cache(64)
def row_numbers(moves: tuple[Formula, ...], shape: Shape) -> np.ndarray:
    roles, rows, _ = shape
    numbers = np.arange(roles * rows)[:, None]
    for move in moves:
        numbers = move(numbers, (roles, rows, 1))
    return numbers.reshape(roles, rows)
