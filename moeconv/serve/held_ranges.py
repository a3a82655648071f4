"""Small reads of a distant store, asked for all at once so that they share one round trip."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from moeconv.stores.store import Store

REQUESTS = 32  # at once, for one process: they wait for the network, not for a core
_MOST_BYTES = 2**22  # of one request


class Range(NamedTuple):
    file: str
    start: int
    stop: int


class HeldRanges:
    """A view of a store. Reads take what is held from memory, so no byte is fetched twice."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._held: dict[str, dict[Range, Future[np.ndarray]]] = defaultdict(dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def hold(self, ranges: Iterable[Range], gap: int = 0) -> None:
        """It returns at once. Ranges that are no more than `gap` apart share a request."""
        pool = ThreadPoolExecutor(2 * REQUESTS, "moeconv-hold")
        for wanted in _joined(ranges, gap):
            for (file, start, stop), held in self._split(wanted):
                for at in () if held else range(start, stop, _MOST_BYTES):
                    piece = Range(file, at, min(at + _MOST_BYTES, stop))
                    self._held[file][piece] = pool.submit(self._fetch, piece)
        pool.shutdown(wait=False)

    def release(self) -> None:
        self._held.clear()

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        flat = buffer.reshape(-1).view(np.uint8)
        parts = self._split(Range(name, offset, offset + flat.size))

        def fill(part: Range, held: Range | None) -> None:
            data = flat[part.start - offset : part.stop - offset]
            if held:
                data[:] = self._held[name][held].result()[part.start - held.start :][: data.size]
            else:
                self._store.read_into(name, part.start, data)

        if sum(not held for _, held in parts) > 1:
            with ThreadPoolExecutor(REQUESTS, "moeconv-hold") as pool:
                list(pool.map(lambda each: fill(*each), parts))
        else:
            for each in parts:
                fill(*each)

    def _split(self, wanted: Range) -> list[tuple[Range, Range | None]]:
        """Its parts in order, each with the held range that it lies in, if there is one."""
        (file, at, stop), parts = wanted, list[tuple[Range, Range | None]]()
        for held in sorted(h for h in self._held.get(file, ()) if h.start < stop and at < h.stop):
            start, end = max(held.start, at), min(held.stop, stop)
            parts += [(Range(file, at, start), None), (Range(file, start, end), held)]
            at = end
        parts.append((Range(file, at, stop), None))
        return [(part, held) for part, held in parts if part.start < part.stop]

    def _fetch(self, wanted: Range) -> np.ndarray:
        data = np.empty(wanted.stop - wanted.start, np.uint8)
        self._store.read_into(wanted.file, wanted.start, data)
        return data


def _joined(ranges: Iterable[Range], gap: int) -> list[Range]:
    joined: list[Range] = []
    for each in sorted(ranges):
        if joined and joined[-1].file == each.file and each.start <= joined[-1].stop + gap:
            last = joined.pop()
            each = last._replace(stop=max(last.stop, each.stop))
        joined.append(each)
    return joined
