"""Changing E4M3 bytes block by block, through tables, and measuring what that costs."""

import numpy as np

from moeconv.formats.dtypes import E4M3
from moeconv.layouts.arrays import compiled
from moeconv.transforms.transform import Loss

MAGNITUDES = E4M3[:127]  # of the bytes 0 to 126; 127 is NaN, and never gets this far


@compiled
def _count(codes: np.ndarray, counts: np.ndarray) -> None:
    height, width = codes.shape[0] // counts.shape[0], codes.shape[1] // counts.shape[1]
    for row in range(codes.shape[0]):
        for block in range(counts.shape[1]):
            bins, run = counts[row // height, block], codes[row, block * width :]
            for column in range(width):
                bins[run[column] & 127] += 1


@compiled
def _look_up(codes: np.ndarray, tables: np.ndarray) -> None:
    height, width = codes.shape[0] // tables.shape[0], codes.shape[1] // tables.shape[1]
    for row in range(codes.shape[0]):
        for block in range(tables.shape[1]):
            table, run = tables[row // height, block], codes[row, block * width :]
            for column in range(width):
                run[column] = table[run[column] & 127] | run[column] & 128


def count_magnitudes(codes: np.ndarray, blocks: tuple[int, ...]) -> np.ndarray:
    """[*blocks, 127]: how often each magnitude occurs in each block of a matrix."""
    counts = np.zeros((*blocks, len(MAGNITUDES)), np.uint32)
    _count(codes, counts)
    return counts


def recode(codes: np.ndarray, tables: np.ndarray) -> None:
    """Replace each magnitude by its entry in its block's table [..., 127]. Signs stay."""
    _look_up(codes, tables)


def loss(counts: np.ndarray, before: np.ndarray, after: np.ndarray) -> Loss:
    """The loss when values `before`, occurring `counts` times, become `after`."""
    before = before.astype(np.float64)
    return Loss(float((counts * (after - before) ** 2).sum()), float((counts * before**2).sum()))
