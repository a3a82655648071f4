"""Reading a store in which every read is a request: many ranges at once, and then views of them.

A view reads from the store whatever it does not hold. So a range that was not foreseen costs time,
and never gives wrong bytes.
"""

import bisect
import mmap
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from moeconv.errors import naming
from moeconv.runtime.progress import Advance, ignore
from moeconv.stores.store import Store, read_open_file_into

Span = tuple[str, int, int]  # a file, a start and a stop

_GAP = 4096  # bytes between two ranges that are fetched with them, to save a request
_REQUEST_BYTES = 2**23
_MOST_REQUESTS = 64  # at once
IN_FLIGHT = 2**27  # bytes of those requests
_ORDINARY = 0x3C  # repeated, it is near 0.01 or 1 in every type of float


def merged(spans: Iterable[Span]) -> list[Span]:
    """Sorted, and joined where they are close."""
    found: list[Span] = []
    for file, start, stop in sorted(span for span in spans if span[1] < span[2]):
        if found and found[-1][0] == file and start <= found[-1][2] + _GAP:
            found[-1] = file, found[-1][1], max(found[-1][2], stop)
        else:
            found.append((file, start, stop))
    return found


def bytes_in(spans: Iterable[Span]) -> int:
    return sum(stop - start for _, start, stop in spans)


def holder(spans: list[Span], span: Span) -> Span | None:
    """The one of these merged spans in which a span lies."""
    file, start, stop = span
    index = bisect.bisect(spans, (file, start + 1))
    found = spans[index - 1] if index else None
    return found if found and found[0] == file and stop <= found[2] else None


def read_spans(store: Store, spans: Iterable[Span]) -> dict[Span, bytes]:
    """Small ones, into memory."""
    whole = merged(wanted := set(spans))
    data = {span: np.empty(span[2] - span[1], np.uint8) for span in whole}

    def part(span: Span) -> np.ndarray:
        around = holder(whole, span)
        return data[around][span[1] - around[1] : span[2] - around[1]] if around else np.empty(0)

    _request(lambda span: store.read_into(*span[:2], part(span)), whole, ignore)
    return {span: part(span).tobytes() for span in wanted}


def _request(get: Callable[[Span], None], spans: list[Span], advance: Advance) -> None:
    """`advance` is given the bytes of each request that ends."""
    pieces = [
        (file, at, min(at + _REQUEST_BYTES, stop))
        for file, start, stop in spans
        for at in range(start, stop, _REQUEST_BYTES)
    ]
    largest = max((stop - start for _, start, stop in pieces), default=1)
    pool = ThreadPoolExecutor(min(IN_FLIGHT // largest, _MOST_REQUESTS), "moeconv")
    try:
        sizes = {pool.submit(get, piece): piece[2] - piece[1] for piece in pieces}
        for future in as_completed(sizes):
            future.result()
            advance(sizes[future])
    finally:
        pool.shutdown(cancel_futures=True)


class View:
    """A store that is read only through `read_into`, so its files need not be fetched."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def __reduce__(self) -> Any:
        """What it holds stays in this process."""
        return itemgetter(0), ([self._store],)

    def path_of(self, name: str) -> None:
        return None


class Recorder(View):
    """Reads nothing. It notes each range, and gives bytes that no check objects to."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.spans: set[Span] = set()

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        self.spans.add((name, offset, offset + buffer.nbytes))
        buffer.reshape(-1).view(np.uint8).fill(_ORDINARY)


class Sampled(View):
    """Holds some small ranges in memory."""

    def __init__(self, store: Store, spans: Iterable[Span], known: Mapping[Span, bytes]) -> None:
        super().__init__(store)
        self._held = {**known, **read_spans(store, (s for s in spans if s not in known))}

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        if (data := self._held.get((name, offset, offset + buffer.nbytes))) is None:
            return self._store.read_into(name, offset, buffer)
        buffer.reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8)


class Staged(View):
    """Holds ranges in a folder: its files have the store's names and sizes, and holes elsewhere."""

    def __init__(self, store: Store, folder: Path) -> None:
        super().__init__(store)
        self.folder, self.spans = folder, list[Span]()
        self._descriptors: dict[str, int] = {}

    def stage(self, spans: Iterable[Span], advance: Advance) -> None:
        wanted = merged(spans)
        for name in {file for file, _, _ in wanted}:
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._descriptors[name] = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            os.truncate(path, self._store.size(name) or 0)
        _request(self._copy, wanted, advance)
        self.spans = wanted

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        if not holder(self.spans, (name, offset, offset + buffer.nbytes)):
            return self._store.read_into(name, offset, buffer)
        read_open_file_into(self._descriptors[name], name, offset, buffer)

    def _copy(self, span: Span) -> None:
        name, offset, stop = span
        # Not from malloc, which would keep what is freed in an arena for each thread.
        data = np.frombuffer(mmap.mmap(-1, stop - offset, mmap.MAP_PRIVATE), np.uint8)
        self._store.read_into(name, offset, data)
        with naming(self.folder / name):
            while data.size:
                done = os.pwrite(self._descriptors[name], data.data, offset)
                data, offset = data[done:], offset + done
