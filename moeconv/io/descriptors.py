"""Files that stay open between one thread's reads. Opening costs more than a small read."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MOST_KEPT = 4  # by a thread: a layer seldom lies in more files


class _Kept(threading.local):
    descriptors: dict[str | Path, int] | None = None


_kept = _Kept()


@contextmanager
def files_kept_open() -> Iterator[None]:
    """Meanwhile this thread may not notice that a file it has read was replaced."""
    descriptors: dict[str | Path, int] = {}
    outer, _kept.descriptors = _kept.descriptors, descriptors
    try:
        yield
    finally:
        _kept.descriptors = outer
        for descriptor in descriptors.values():
            os.close(descriptor)


def acquire(path: str | Path) -> int:
    """A descriptor to read from, until `release`."""
    if (kept := _kept.descriptors) is None:
        return os.open(path, os.O_RDONLY)
    if path not in kept:
        if len(kept) == _MOST_KEPT:
            os.close(kept.pop(next(iter(kept))))
        kept[path] = os.open(path, os.O_RDONLY)
    return kept[path]


def release(descriptor: int) -> None:
    if _kept.descriptors is None:
        os.close(descriptor)
