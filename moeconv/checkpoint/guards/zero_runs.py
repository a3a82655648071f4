"""Long runs of zeros in weight files, as an interrupted or preallocated download leaves them.

Zeros are also what pads a checkpoint. Padding fills whole rows but never a whole matrix, and lies
at the same place in every expert.
"""

import bisect
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from moeconv.checkpoint.experts.find import prefix_of
from moeconv.checkpoint.experts.layer import SourceLayer, TensorGroup
from moeconv.checkpoint.experts.names import parse, split_projection
from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.errors import naming
from moeconv.errors.problems import Problem
from moeconv.io.header import Entry
from moeconv.layouts.arrays import CHUNK
from moeconv.runtime.progress import Advance
from moeconv.stores.store import Store, read

LEAST = 2**14  # bytes of weights in a run that is reported
_PROBES = 2048  # in a file, at most: a run that is shorter than their spacing can be missed
PROBE = 64  # bytes; fewer zeros than this occur in trained weights
# Other tables, such as DeepSeek-V4's of positions, start at zero.
_OF_WEIGHTS = re.compile(r"weight|scale|_proj|\.experts\.")


_Read = Callable[[int, int], bytes]  # takes a size and an offset


@dataclass(frozen=True)
class ZeroRuns:
    """Knows a model's tensors and layers, or only some of them."""

    store: Store
    tensors: Collection[Entry]
    layers: Mapping[str, SourceLayer]
    scalars: Mapping[str, Scalars]
    files: Collection[str]  # that may be read

    def first_unexplained(self, file: str, runs: list[range]) -> Problem | None:
        """Of the first of a file's runs that no padding explains."""
        entries = self._entries(file) if runs else []
        for run in runs:
            first, last = (
                bisect.bisect(entries, at, key=lambda entry: entry.offset)
                for at in (run.start, run.stop - 1)
            )
            lost = {e: self._unexplained(e, run) for e in entries[max(first - 1, 0) : last]}
            known = (
                range(max(e.offset, run.start), min(e.offset + e.nbytes, run.stop)) for e in lost
            )
            # A loss that runs on into tensors that are not known here counts in full.
            if any(lost.values()) and sum(lost.values()) + len(run) - sum(map(len, known)) >= LEAST:
                name = next(entry.name for entry, count in lost.items() if count)
                return Problem(
                    "zero_run",
                    f"{file} has {len(run):,} zero bytes in a row, from {name} on. No trained "
                    "model does.",
                    "If its download or copy was interrupted, get it again.",
                )
        return None

    def _entries(self, file: str) -> list[Entry]:
        entries = (e for e in self.tensors if e.file == file and e.nbytes)
        return sorted(entries, key=lambda entry: entry.offset)

    def _unexplained(self, entry: Entry, run: range) -> int:
        """How many bytes of a tensor this run covers that should hold weights."""
        start, stop = max(run.start - entry.offset, 0), min(run.stop - entry.offset, entry.nbytes)
        may_be_zero = len(entry.shape) < 2 or "bias" in entry.name or "zero" in entry.name
        if may_be_zero or not _OF_WEIGHTS.search(entry.name):
            return 0
        if stop - start < min(PROBE, entry.nbytes):
            return 0
        if routed := self._routed(entry):
            return self._in_experts(*routed, entry, start, stop)
        if stop - start == entry.nbytes:
            return stop - start
        row = entry.nbytes // int(np.prod(entry.shape[:-1]))
        head, tail = -start % row, stop % row
        whole_rows = tail < PROBE and (
            head < PROBE or (start >= row and self._is_zero(entry, start - row, head))
        )
        return 0 if whole_rows else stop - start

    def _routed(self, entry: Entry) -> tuple[SourceLayer, TensorGroup, int] | None:
        module, rest = split_projection(entry.name) or ("", "")
        expert = parsed[1] if (parsed := parse(rest)) else 0
        if not (layer := self.layers.get(prefix_of(module))):
            return None
        for group in layer.tensor_groups:
            if group.entries.get(expert) == entry:
                return layer, group, expert
        return None

    def _in_experts(
        self,
        layer: SourceLayer,
        group: TensorGroup,
        first: int,
        entry: Entry,
        start: int,
        stop: int,
    ) -> int:
        if group.kind not in layer.format.parts:
            return 0
        size = entry.nbytes // (layer.experts if group.pattern.stacked else 1)
        gemm, count = layer.gemm_of(group), 0
        declared_zero = self.scalars[layer.prefix].all_zero[gemm][:, group.roles_in(gemm)]
        for index in range(start // size, -(-stop // size)):
            expert = first + index
            begin, end = max(start - index * size, 0), min(stop - index * size, size)
            if declared_zero[expert].any():
                continue
            if end - begin == size or not self._is_padding(layer, group, expert, begin, end):
                count += end - begin
        return count

    def _is_padding(
        self, layer: SourceLayer, group: TensorGroup, expert: int, begin: int, end: int
    ) -> bool:
        """Whether another expert has the same zeros. The ends of a run may be zeros by chance."""
        for step in range(1, layer.experts):
            other, offset = group.locate((expert + step) % layer.experts)
            if other.file in self.files:
                start = offset - other.offset + begin + PROBE
                return self._is_zero(other, start, min(end - begin - 2 * PROBE, LEAST))
        return True

    def _is_zero(self, entry: Entry, start: int, size: int) -> bool:
        data = read(self.store, entry.file, entry.offset + start, max(size, 0))
        return data.count(0) == len(data)


def middles(entries: Iterable[Entry]) -> dict[str, list[int]]:
    """By file: a probe for each of these tensors that could be a run by itself."""
    found: dict[str, list[int]] = {}
    for entry in entries:
        if entry.nbytes >= LEAST:
            found.setdefault(entry.file, []).append(entry.offset + entry.nbytes // 2)
    return found


def find_zero_runs(
    path: Path, start: int, advance: Advance, more_probes: Iterable[int] = ()
) -> list[range]:
    """Those after `start`, of LEAST bytes or more, that hold a probe or the file's first hole."""
    runs = []
    with naming(path), open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        for run in _zero_runs(file.fileno(), start, size, more_probes):
            runs.append(run)
            advance(0)
    advance(size)
    return runs


def find_zero_runs_in(store: Store, file: str, start: int, probes: Iterable[int]) -> list[range]:
    """The same for a file that is not on this machine, and some of its `probes_of`."""
    size = store.size(file) or 0
    return [*_runs_at(probes, lambda n, at: read(store, file, at, min(n, size - at)), start, size)]


def probes_of(start: int, size: int) -> list[int]:
    return [*range(start, size - PROBE, max(LEAST - PROBE, size // _PROBES)), size - PROBE]


def _zero_runs(descriptor: int, start: int, size: int, more: Iterable[int]) -> Iterator[range]:
    probes = [*probes_of(start, size), *more]
    with suppress(OSError, AttributeError):  # so that a disk works on many at once
        for probe in probes:
            os.posix_fadvise(descriptor, probe, PROBE, os.POSIX_FADV_WILLNEED)
    with suppress(OSError, AttributeError):
        probes.append(os.lseek(descriptor, start, os.SEEK_HOLE))
    return _runs_at(probes, partial(os.pread, descriptor), start, size)


def _runs_at(probes: Iterable[int], pread: _Read, start: int, size: int) -> Iterator[range]:
    nothing, done = bytes(PROBE), start
    for probe in sorted(probes):
        if probe >= done and pread(PROBE, probe) == nothing:
            run = range(_edge(pread, probe, done), done := _edge(pread, probe, size))
            if len(run) >= LEAST:
                yield run


def _edge(pread: _Read, position: int, limit: int) -> int:
    """Where the zeros at `position` end, on the way to `limit`."""
    step = 4096
    while position != limit:
        reach = min(max(limit, position - step), position + step)
        data = pread(abs(reach - position), min(position, reach))
        if data != bytes(len(data)):
            rest = len(data.lstrip(b"\0") if reach > position else data.rstrip(b"\0"))
            return reach - rest if reach > position else reach + rest
        position, step = reach, min(4 * step, CHUNK)
    return limit
