"""Copies between strided arrays, at the speed of memory."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

import numpy as np
from numpy.lib.stride_tricks import as_strided

# Bytes moved at a time: few enough to stay in cache between copy, hash and write.
CHUNK = 2 * 2**20

UNCHECKED: Final = "wrap"  # the fastest mode of `take`, for indexes that are known to be in range


_TILE_WORDS = 2**15  # transposed at a time
_WORTH_TUNING = 2**16  # bytes
_LEAST_GATHERED, _MOST_GATHERED = 2**9, 2**16  # items in an index


def compiled(function: Callable[..., None]) -> Callable[..., None]:
    """Run a loop through Numba, which is imported only when such a loop is first needed."""

    @functools.cache
    def build() -> Callable[..., None]:
        import numba

        try:
            return numba.njit(nogil=True, cache=True)(function)
        except RuntimeError:  # no folder to cache in is writable
            return numba.njit(nogil=True)(function)

    @functools.wraps(function)
    def run(*arguments: Any) -> None:
        build()(*arguments)

    return run


def chunks(view: np.ndarray, most: int = 0) -> Iterator[np.ndarray]:
    """Consecutive views that cover `view` in C order, of at most CHUNK bytes or `most`."""
    most = most or CHUNK
    if view.nbytes <= most:
        yield view
    elif step := most // (view.nbytes // len(view)):
        step -= step % 64 if step > 64 else 0  # whole cache lines, once transposed
        for start in range(0, len(view), step):
            yield view[start : start + step]
    else:
        for item in view:
            yield from chunks(item, most)


def item_offsets(view: np.ndarray, base: np.ndarray, size: int) -> np.ndarray:
    """Where in `base` each item of this many adjacent bytes of `view` lies, in C order."""
    items = view.view(f"V{size}")
    start = (view.ctypes.data - base.ctypes.data) // size
    return start + _offsets(items.shape, [stride // size for stride in items.strides]).ravel()


def _offsets(shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    axes = np.indices(shape, sparse=True)
    return functools.reduce(np.add, map(np.multiply, axes, strides))


def copy(target: np.ndarray, source: np.ndarray) -> None:
    """`target[...] = source` for arrays of one shape and dtype.

    NumPy's own copy pays for every innermost run, and takes a transposition byte by byte.
    """
    target, source = target.squeeze(), source.squeeze()
    if source.nbytes < _WORTH_TUNING or source.ndim < 2:
        np.copyto(target, source)
    elif target.strides[-1] == source.strides[-1] == source.itemsize:
        run = np.dtype(f"V{source.shape[-1] * source.itemsize}")  # moved as one item
        _copy_items(target.view(run)[..., 0], source.view(run)[..., 0])
    elif source.flags.c_contiguous and target.strides[0] == source.itemsize == 1:
        copy(
            np.moveaxis(target, 0, -1),
            _transposed(source, len(source)).reshape(*source.shape[1:], -1),
        )
    elif target.flags.c_contiguous and source.strides[0] == source.itemsize == 1:
        rows = contiguous(np.moveaxis(source, 0, -1))
        target[...] = _transposed(rows, rows.size // len(source)).reshape(target.shape)
    else:
        _copy_items(target, source)


def copy_span(target: np.ndarray, source: np.ndarray, start: int) -> None:
    """`target[:] = source.ravel()[start:][:len(target)]`, without a copy of all of `source`."""
    if source.ndim == 1:
        target[:] = source[start : start + len(target)]
        return
    item = source.size // len(source)
    while target.size:
        index, within = divmod(start, item)
        if within or len(target) < item:
            count = min(item - within, len(target))
            copy_span(target[:count], source[index], within)
        else:
            whole = source[index : index + len(target) // item]
            copy(target[: (count := whole.size)].reshape(whole.shape), whole)
        target, start = target[count:], start + count


def _copy_items(target: np.ndarray, source: np.ndarray) -> None:
    size = source.itemsize
    gatherable = target.flags.c_contiguous and not any(stride % size for stride in source.strides)
    counts = (math.prod(source.shape[n:]) for n in range(source.ndim + 1))
    outer, count = next(each for each in enumerate(counts) if each[1] <= _MOST_GATHERED)
    if not gatherable or source.shape[-1] > 32 or count < _LEAST_GATHERED:
        np.copyto(target, source)
        return
    # Innermost axes this short make a gather by index several times faster. One index serves
    # every position on the outer axes, so it stays in cache.
    strides = tuple(stride // size for stride in source.strides)
    index, starts, span = _item_index(source.shape, strides, outer)
    lowest = source[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)]
    items = as_strided(lowest, (span,), (size,))
    for start, row in zip(starts, target.reshape(len(starts), -1), strict=True):
        items[start:].take(index, out=row, mode=UNCHECKED)


@functools.lru_cache(16)
def _item_index(
    shape: tuple[int, ...], strides: tuple[int, ...], outer: int
) -> tuple[np.ndarray, list[int], int]:
    """Items' distances from the lowest in memory, along inner and outer axes; and their span."""
    index = _offsets(shape[outer:], strides[outer:]).ravel()
    starts = _offsets((1, *shape[:outer]), (0, *strides[:outer])).ravel()
    index, starts = index - index.min(), starts - starts.min()
    return index, starts.tolist(), int(index.max() + starts.max()) + 1


def _transposed(data: np.ndarray, rows: int) -> np.ndarray:
    """Contiguous bytes, taken as a matrix of this many rows, transposed."""
    matrix = data.reshape(rows, -1)
    if rows % 8 or matrix.shape[1] % 8:
        return matrix.T.copy()
    words = matrix.view(np.uint64).reshape(rows // 8, 8, -1)
    result = np.empty((words.shape[2], 8, rows // 8), np.uint64)
    step = max(1, _TILE_WORDS // (8 * len(words)))
    for start in range(0, len(result), step):
        tile = words[:, :, start : start + step].transpose(1, 0, 2).copy()
        _transpose_8x8(tile.reshape(8, -1))
        result[start : start + step] = tile.transpose(2, 0, 1)
    return result.view(data.dtype).reshape(-1, rows)


def _transpose_8x8(words: np.ndarray) -> None:
    """In place, each column of eight words: by swapping halves, quarters and eighths."""
    for gap, mask in (4, 0x00000000FFFFFFFF), (2, 0x0000FFFF0000FFFF), (1, 0x00FF00FF00FF00FF):
        upper, lower = words.reshape(-1, 2, gap * words.shape[1]).transpose(1, 0, 2)
        swapped = upper >> np.uint64(8 * gap)
        swapped ^= lower
        swapped &= np.uint64(mask)
        lower ^= swapped
        swapped <<= np.uint64(8 * gap)
        upper ^= swapped


def contiguous(view: np.ndarray, scratch: np.ndarray | None = None) -> np.ndarray:
    """`view` in C order; copied only if it must be, into the bytes of `scratch` if given."""
    if view.flags.c_contiguous:
        return view
    room = np.empty(view.nbytes, np.uint8) if scratch is None else scratch[: view.nbytes]
    result = room.view(view.dtype).reshape(view.shape)
    copy(result, view)
    return result
