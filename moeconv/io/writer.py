"""Writing a file piece by piece, with its checksum taken on the way."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from moeconv.errors import Refusal, name_file, naming
from moeconv.experts import Shape
from moeconv.formats.dtypes import nbytes
from moeconv.io.blocks import BlockHasher, Blocks
from moeconv.io.header import Inventory
from moeconv.layouts.arrays import CHUNK, chunks, contiguous
from moeconv.runtime.progress import Advance, ignore
from moeconv.stores.store import FileDiffers, file_holds, read_file_into

LARGEST_FILE = 20 * 10**9
_MOST_TENSORS = 100_000  # in a file: keeps its header well under the limit
_WRITEBACK_BYTES = 4 * 2**20
_REPORTED_BYTES = 2 * 2**20  # of progress at a time


@dataclass(frozen=True)
class FileRecord:
    bytes: int
    xxh3_128: str
    blocks: Blocks | None = field(default=None, compare=False)  # if it may be read in parts
    # Of the source's bytes, for a rank's file. Any other is a copy, and its checksum says the same.
    made_from: str | None = field(default=None, compare=False)


def pack(tensors: Iterable[tuple[str, tuple[str, Shape]]], limit: int) -> list[Inventory]:
    """Tensors, in order, in files of at most `limit` bytes; a larger one gets a file to itself."""
    files: list[dict] = []
    used = 0
    for name, tensor in tensors:
        size = nbytes(*tensor) + len(name) + 200  # with its line in the header
        if size + 4096 > LARGEST_FILE:
            raise Refusal(
                f"{name} would fill {size:,} bytes; no file may pass {LARGEST_FILE:,}.",
                "Use more ranks.",
                code="over_limit",
            )
        if not files or used + size > limit or len(files[-1]) == _MOST_TENSORS:
            files.append({})
            used = 4096
        files[-1][name] = tensor
        used += size
    return [*files]


def record_of(
    pieces: Iterable[bytes | memoryview], advance: Advance = ignore, block: int = 0
) -> FileRecord:
    """With the checksums of its blocks too, if `block` gives their size."""
    digest, size = xxhash.xxh3_128(), 0
    blocks = BlockHasher(block) if block else None
    for piece in pieces:
        digest.update(piece)
        if blocks:
            blocks.update(memoryview(piece))
        advance(len(piece))
        size += len(piece)
    return FileRecord(size, digest.hexdigest(), blocks.finish() if blocks else None)


def checksum(path: Path, advance: Advance = ignore, block: int = 0) -> FileRecord:
    buffer = memoryview(bytearray(CHUNK // 2))
    with naming(path), open(path, "rb", buffering=0) as file:
        counts = iter(partial(file.readinto, buffer), 0)
        return record_of((buffer[:count] for count in counts), advance, block)


class FileWriter:
    """A header, then sections of known sizes. Each is appended to, and they may take turns.

    Bytes that arrive in the order of the file are hashed while they are in cache. Only those
    that arrive early are read back.
    """

    _MODE = "xb"
    _DURABLE = True

    def __init__(
        self,
        path: Path,
        header: bytes,
        sections: Mapping[str, int],
        advance: Advance,
        umask: int = 0,
    ) -> None:
        self.path, self._advance, self._unreported = path, advance, 0
        self._next, self._end, self._size = {}, {}, len(header)
        for name, size in sections.items():
            self._next[name], self._end[name] = self._size, self._size + size
            self._size += size
        self._digest, self._hashed, self._flushed = xxhash.xxh3_128(), 0, 0
        opener = partial(os.open, mode=0o666 & ~umask)
        self._file = open(path, self._MODE, 0, opener=opener)  # noqa: SIM115 (closed on exit)
        self._header = header
        self.blocks: BlockHasher | None = None  # to be set before the first write

    def __enter__(self) -> "FileWriter":
        return self

    def __exit__(self, *error: object) -> None:
        """Whatever has not been moved away by now is unfinished."""
        with suppress(OSError):  # NFS may report a failed write again
            self._file.close()
        self.path.unlink(missing_ok=True)

    def append(self, section: str, view: np.ndarray, scratch: np.ndarray | None = None) -> None:
        """Write `view` in C order. A strided one passes through `scratch`, of CHUNK bytes."""
        for piece in chunks(view):
            self.append_bytes(section, contiguous(piece, scratch).reshape(-1).view(np.uint8).data)

    def append_bytes(self, section: str, data: memoryview) -> None:
        if not self._hashed:
            self._write_header()
        self._write(offset := self._next[section], data)
        self._next[section] = offset + len(data)

    def finish(self) -> FileRecord:
        """Complete the checksum, and wait until the file is on disk."""
        if not self._hashed:
            self._write_header()
        assert self._next == self._end, "a section was not filled exactly"
        self._report()
        buffer = np.empty(min(CHUNK, self._size - self._hashed), np.uint8)
        while rest := self._size - self._hashed:
            read_file_into(self.path, self._hashed, buffer[:rest])
            self._hash(buffer[:rest].data)
        with naming(self.path):
            if self._DURABLE:
                os.fsync(self._file.fileno())
            self._file.close()
        blocks = self.blocks.finish() if self.blocks else None
        return FileRecord(self._size, self._digest.hexdigest(), blocks)

    def _write_header(self) -> None:
        self._write(0, memoryview(self._header))

    def _write(self, offset: int, data: memoryview) -> None:
        try:
            self._put(offset, data)
        except OSError as error:
            name_file(error, self.path)
            raise
        if offset == self._hashed:
            self._hash(data)
        self._unreported += len(data)
        if self._unreported >= _REPORTED_BYTES:
            self._report()

    def _report(self) -> None:
        self._advance(self._unreported)
        self._unreported = 0

    def _put(self, offset: int, data: memoryview) -> None:
        while (done := os.pwrite(self._file.fileno(), data, offset)) < len(data):
            data, offset = data[done:], offset + done

    def _hash(self, data: memoryview) -> None:
        self._digest.update(data)
        if self.blocks:
            self.blocks.update(data)
        self._hashed += len(data)
        due = self._DURABLE and self._hashed - self._flushed >= _WRITEBACK_BYTES
        if due and hasattr(os, "posix_fadvise"):
            # This starts the disk now, instead of at the final sync. It also frees the pages that
            # are already on it, which cost less to use again than fresh ones.
            self._flushed = self._hashed
            os.posix_fadvise(self._file.fileno(), 0, self._hashed, os.POSIX_FADV_DONTNEED)


class ScratchWriter(FileWriter):
    """For a file that is sent on and deleted: it need never reach the disk."""

    _DURABLE = False


class FileComparer(FileWriter):
    """Writes nothing: raises `FileDiffers` unless the file already holds what it is given."""

    _MODE = "rb"

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def _put(self, offset: int, data: memoryview) -> None:
        if not file_holds(self.path, offset, data):
            raise FileDiffers(self.path)

    def finish(self) -> FileRecord:
        if os.fstat(self._file.fileno()).st_size != self._size:
            raise FileDiffers(self.path)
        return super().finish()
