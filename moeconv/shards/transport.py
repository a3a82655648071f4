"""Moving bytes to a device in one pass, on threads.

Each thread has one pinned buffer. It reads a piece of a file into it, queues the copy to the
device, and hashes the piece while that copy runs. A checksum takes a file's pieces in order, so
the threads are given pieces of different files in turn, and seldom wait for each other.
"""

import math
import os
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from moeconv.errors import Refusal
from moeconv.io.store import read_file_into
from moeconv.runtime.workers import cpu_quota

PIECE_BYTES = 4 * 2**20
THREADS_VARIABLE = "MOECONV_LOAD_THREADS"
_MOST_THREADS = 16


def thread_count(ranks_on_node: int = 1) -> int:
    """This rank's share of the node's cores."""
    if given := os.environ.get(THREADS_VARIABLE):
        if not given.isdecimal() or not int(given):
            raise Refusal(f"{THREADS_VARIABLE} is {given!r}. Set it to 1 or more, or unset it.")
        return int(given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(math.ceil(min(cores or 1, cpu_quota()) / ranks_on_node), _MOST_THREADS)


@dataclass(frozen=True)
class FileRead:
    path: Path
    size: int
    destinations: dict[int, torch.Tensor]  # flat bytes, by their offset in the file


class _Buffer:
    """Host memory for one piece, which knows when the device has finished reading it."""

    def __init__(self, memory: torch.Tensor, stream: torch.cuda.Stream | None) -> None:
        self.memory, self.array, self._stream = memory, memory.numpy(), stream
        self._sent = torch.cuda.Event() if stream else None

    def send(self, start: int, destination: torch.Tensor) -> None:
        stop = start + len(destination)
        if destination.is_cpu:  # torch would start a team of threads under each of ours
            destination.numpy()[:] = self.array[start:stop]
            return
        destination.copy_(self.memory[start:stop], non_blocking=bool(self._sent))
        if self._sent:
            self._sent.record(self._stream)

    def wait(self) -> None:
        if self._sent:
            self._sent.synchronize()


class Transport:
    """Its copies join the caller's CUDA stream, so they follow whatever was queued before."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self.threads = threads
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        memory = torch.empty(
            (threads, PIECE_BYTES), dtype=torch.uint8, device="cpu", pin_memory=bool(self._stream)
        )
        self._free: queue.SimpleQueue[_Buffer] = queue.SimpleQueue()
        for row in memory:
            self._free.put(_Buffer(row, self._stream))
        self._pool = ThreadPoolExecutor(threads, "moeconv-load", self._join_stream)

    def __enter__(self) -> "Transport":
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._stream:
            self._stream.synchronize()

    def read(self, files: Sequence[FileRead], hashed: bool) -> list[str | None]:
        """Fill the destinations, and return each file's checksum."""
        digests = [xxhash.xxh3_128() if hashed else None for _ in files]
        latest: dict[int, Future[None]] = {}
        pieces = []
        for offset in range(0, max((file.size for file in files), default=0), PIECE_BYTES):
            for n, file in enumerate(files):
                if offset < file.size:
                    latest[n] = self._submit(_read_piece, file, offset, digests[n], latest.get(n))
                    pieces.append(latest[n])
        for piece in pieces:
            piece.result()
        return [digest.hexdigest() if digest else None for digest in digests]

    def copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        """Matrices of bytes. The source's rows may lie apart, and each must fit in a piece."""
        step, rows = PIECE_BYTES // source.shape[1], source.numpy()
        pieces = [
            self._submit(_copy_piece, destination[row : row + step], rows[row : row + step])
            for row in range(0, len(rows), step)
        ]
        for piece in pieces:
            piece.result()

    def _join_stream(self) -> None:
        if self._stream:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)

    def _submit(self, move: Callable[..., None], *arguments: Any) -> Future[None]:
        def run() -> None:
            # The mode lets a thread write to tensors that an engine made in it.
            with self._buffer() as buffer, torch.inference_mode():
                move(buffer, *arguments)

        return self._pool.submit(run)

    @contextmanager
    def _buffer(self) -> Iterator[_Buffer]:
        buffer = self._free.get()
        try:
            buffer.wait()
            yield buffer
        finally:
            self._free.put(buffer)


def _read_piece(
    buffer: _Buffer,
    file: FileRead,
    offset: int,
    digest: xxhash.xxh3_128 | None,
    previous: Future[None] | None,
) -> None:
    piece = buffer.array[: file.size - offset]
    read_file_into(file.path, offset, piece)
    for start, destination in file.destinations.items():
        first, stop = max(start, offset), min(start + len(destination), offset + len(piece))
        if first < stop:
            buffer.send(first - offset, destination[first - start : stop - start])
    if digest:
        if previous:  # it was submitted earlier, so it has a thread already
            previous.result()
        digest.update(piece.data)


def _copy_piece(buffer: _Buffer, destination: torch.Tensor, rows: np.ndarray) -> None:
    buffer.array[: rows.size].reshape(rows.shape)[:] = rows
    buffer.send(0, destination.view(-1))
