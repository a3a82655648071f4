"""Moving bytes to a device in one pass, on threads.

Each thread has one pinned buffer. It reads a piece of a file into it, copies it to the device and
hashes it, while the other threads do the same. A whole file's checksum takes its pieces in order,
so the threads are given pieces of different files in turn, and seldom wait for each other.

Every call into torch or the system hands the GIL to another thread, which is slow enough to set
the rate. So the work is planned beforehand, and a piece takes three such calls.
"""

import ctypes
import math
import os
import threading
from _thread import LockType
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from moeconv.errors import Refusal
from moeconv.runtime.workers import cpu_quota
from moeconv.serve import stages
from moeconv.serve.file_read import FileCheck, FileRead, ReadInto
from moeconv.serve.held_ranges import REQUESTS
from moeconv.stores.store import read_file_into, read_open_file_into

PIECE_BYTES = 4 * 2**20  # the fastest of 2 to 16 MiB, with 16 threads on an H100's host
LEAST_PIECE_BYTES = 2**21  # of a matrix: a smaller piece is not worth waking a thread for
THREADS_VARIABLE = "MOECONV_LOAD_THREADS"
_MOST_THREADS = 16
_MOST_OPEN_FILES = 128  # a process may have only 1,024, and an engine has many of its own
_THREADS_FOR_A_FILE = 2  # that seldom wait for each other, as hashing is a quarter of their work


def thread_count(ranks_on_node: int = 1, streamed: bool = False) -> int:
    """This rank's share of the node's cores. Threads that wait for a bucket need none."""
    if given := os.environ.get(THREADS_VARIABLE):
        if not given.isdecimal() or not int(given):
            raise Refusal(
                f"{THREADS_VARIABLE} is {given!r}.",
                "Set it to 1 or more, or unset it.",
                code="bad_option",
            )
        return int(given)
    if streamed:
        return REQUESTS
    own = shared = _cores(0)
    # An engine may bind each rank to its NUMA node. The process that started them all is not bound.
    with suppress(OSError):  # it may have ended
        shared = max(own, _cores(os.getpgrp()))
    return min(math.ceil(min(shared, cpu_quota()) / ranks_on_node), own, _MOST_THREADS)


def _cores(process: int) -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(process))
    return os.cpu_count() or 1


class _Buffer:
    """Host memory for one piece."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._memory, self.array = memory, memory.numpy()

    def send(self, start: int, destination: torch.Tensor) -> None:
        """To flat bytes. Returns once they have arrived."""
        size = destination.nbytes
        assert destination.is_contiguous() and start + size <= self.array.size
        if destination.is_cpu:  # torch would start a team of threads under each of ours
            ctypes.memmove(destination.data_ptr(), self._memory.data_ptr() + start, size)
        elif size == self.array.size:
            destination.copy_(self._memory)
        else:
            destination.copy_(self._memory[start : start + size])


_Move = Callable[[_Buffer], None]


class Transport:
    """Its copies join the caller's CUDA stream, so they follow whatever was queued before."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._threads, self._buffers = threads, list[_Buffer]()
        self._make_room(PIECE_BYTES)
        self._pool = ThreadPoolExecutor(threads, "moeconv-load", self._join_stream)
        stages.ended("pinning memory")

    def __enter__(self) -> "Transport":
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown()

    def read(self, files: Sequence[FileRead], hashed: bool) -> list[bool]:
        """Fill the destinations, and return whether each file is sound, as far as was checked."""
        turns = math.ceil(len(files) / _MOST_OPEN_FILES)
        parts = (
            files[len(files) * n // turns : len(files) * (n + 1) // turns] for n in range(turns)
        )
        return [sound for part in parts for sound in self._read_together(part, hashed)]

    def _read_together(self, files: Sequence[FileRead], hashed: bool) -> list[bool]:
        # One checksum takes one call a piece, but a file's pieces must then be hashed in turn.
        spread = len(files) * _THREADS_FOR_A_FILE >= self._threads
        checks = [FileCheck(file, spread) if hashed else None for file in files]
        with ExitStack() as stack:
            pieces = []
            for file, check in zip(files, checks, strict=True):
                if not (source := file.source):
                    descriptor = stack.enter_context(open(file.path, "rb", 0)).fileno()
                    source = partial(read_open_file_into, descriptor, file.path)
                pieces.append([*_pieces(file, source, check)])
            self._make_room(max((piece.size for own in pieces for piece in own), default=0))
            stages.ended("planning the reads")
            self._run(piece.move for turn in zip_longest(*pieces) for piece in turn if piece)
            stages.ended("reading, copying and hashing")
        return [not check or check.passed for check in checks]

    def copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        """Matrices of bytes. The source's rows may lie apart, and each must fit in a piece."""
        size = min(max(source.nbytes // self._threads, LEAST_PIECE_BYTES), PIECE_BYTES)
        step, rows = max(size // source.shape[1], 1), source.numpy()
        self._run(
            partial(_copy_rows, destination[row : row + step].view(-1), rows[row : row + step])
            for row in range(0, len(rows), step)
        )

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """The array on the device. On a CPU it may be the same memory."""
        source = torch.from_numpy(np.ascontiguousarray(array))
        if self.device.type == "cpu":
            return source
        result = torch.empty_like(source, device=self.device)
        self.copy(*(t.view(-1, t.shape[-1]).view(torch.uint8) for t in (result, source)))
        return result

    def read_unchecked(self, path: Path, offset: int, size: int) -> torch.Tensor:
        """These bytes of a file, for a caller that judges them itself."""
        result = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._run(
            partial(_copy_span, result[at : at + PIECE_BYTES], path, offset + at)
            for at in range(0, size, PIECE_BYTES)
        )
        return result

    def _make_room(self, size: int) -> None:
        """A piece is larger than usual if one checksum covers a larger block."""
        if not self._buffers or size > self._buffers[0].array.size:
            shape, pinned = (self._threads, size), bool(self._stream)
            memory = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            self._buffers = [_Buffer(row) for row in memory]

    def _join_stream(self) -> None:
        if self._stream:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)

    def _run(self, moves: Iterable[_Move]) -> None:
        """They start in order. After an error or an interrupt, no more do."""
        waiting = deque(moves)
        workers = [self._pool.submit(_work, waiting, b) for b in self._buffers[: len(waiting)]]
        try:
            wait(workers, return_when=FIRST_EXCEPTION)
        finally:
            waiting.clear()
            wait(workers)
        for worker in workers:
            worker.result()


def _work(waiting: deque[_Move], buffer: _Buffer) -> None:
    with torch.inference_mode():  # it lets a thread write to tensors that an engine made in it
        while True:
            try:
                move = waiting.popleft()
            except IndexError:
                return
            move(buffer)


def _copy_rows(destination: torch.Tensor, rows: np.ndarray, buffer: _Buffer) -> None:
    buffer.array[: rows.size].reshape(rows.shape)[:] = rows
    buffer.send(0, destination)


def _copy_span(destination: torch.Tensor, path: Path, offset: int, buffer: _Buffer) -> None:
    read_file_into(path, offset, buffer.array[: destination.nbytes])
    buffer.send(0, destination)


_Destinations = list[tuple[int, torch.Tensor]]  # each with its offset in a piece


class _Piece(NamedTuple):
    source: ReadInto
    offset: int
    size: int
    destinations: _Destinations
    check: FileCheck | None
    previous: LockType | None  # held until the file's piece before this one is done
    undone: LockType

    def move(self, buffer: _Buffer) -> None:
        try:
            data = buffer.array[: self.size]
            self.source(self.offset, data)
            for start, destination in self.destinations:
                buffer.send(start, destination)
            if self.check:
                self.check.take(self.offset, data.data, self.previous)
        finally:
            self.undone.release()


def _pieces(file: FileRead, source: ReadInto, check: FileCheck | None) -> Iterator[_Piece]:
    """No byte moves until all are planned, so a tensor is cut in one call. Events are too slow."""
    spans = file.pieces(PIECE_BYTES)
    offsets, destinations = [offset for offset, _ in spans], [_Destinations() for _ in spans]
    for start, tensor in file.destinations:
        stop = start + tensor.nbytes
        first, last = bisect_right(offsets, start) - 1, bisect_left(offsets, stop)
        cuts = [start, *offsets[first + 1 : last], stop]
        parts = tensor.split_with_sizes([end - at for at, end in pairwise(cuts)])
        for number, at, part in zip(range(first, last), cuts, parts, strict=False):
            destinations[number].append((at - offsets[number], part))
    previous = None
    for (offset, end), own in zip(spans, destinations, strict=True):
        (undone := threading.Lock()).acquire()
        yield _Piece(source, offset, end - offset, own, check, previous, undone)
        previous = undone
