"""Copies between strided arrays, at the speed of memory."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

# Bytes moved at a time: few enough to stay in cache between copy, hash and write.
CHUNK = 2 * 2**20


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


def chunks(view: np.ndarray) -> Iterator[np.ndarray]:
    """Consecutive views of at most CHUNK bytes that cover `view` in C order."""
    if view.nbytes <= CHUNK:
        yield view
    elif step := CHUNK // (view.nbytes // len(view)):
        for start in range(0, len(view), step):
            yield view[start : start + step]
    else:
        for item in view:
            yield from chunks(item)


def copy(target: np.ndarray, source: np.ndarray) -> None:
    """`target[...] = source` for arrays of one shape and dtype."""
    target, source = target.squeeze(), source.squeeze()
    if target.ndim and target.strides[-1] == source.strides[-1] == source.itemsize:
        # NumPy pays for every innermost run, so move a short one as a single item.
        run = target.shape[-1] * target.itemsize
        if 0 < run <= 512:
            target, source = target.view(f"V{run}"), source.view(f"V{run}")
    np.copyto(target, source)


def contiguous(view: np.ndarray, scratch: np.ndarray | None = None) -> np.ndarray:
    """`view` in C order; copied only if it must be, into the bytes of `scratch` if given."""
    if view.flags.c_contiguous:
        return view
    room = np.empty(view.nbytes, np.uint8) if scratch is None else scratch[: view.nbytes]
    result = room.view(view.dtype).reshape(view.shape)
    copy(result, view)
    return result
