"""What is wanted of a file: the bytes that must be read to check it, and that check."""

from _thread import LockType
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import xxhash

from moeconv.io.writer import FileRecord

ReadInto = Callable[[int, np.ndarray], None]  # fills an array from an offset


@dataclass
class FileRead:
    path: Path
    record: FileRecord
    spans: list[tuple[int, int]] = field(default_factory=list)  # the bytes that are needed
    destinations: list[tuple[int, torch.Tensor]] = field(default_factory=list)  # flat, by offset
    source: ReadInto | None = None  # of its bytes, if they do not lie at `path`

    @cached_property
    def blocks(self) -> dict[int, bytes] | None:
        """By offset, the digests of the blocks to read. None if it is the whole file."""
        blocks, size = self.record.blocks, self.record.bytes
        if not blocks or not (digests := blocks.digests(size)):
            return None
        step = blocks.bytes
        needed = {n for start, stop in self.spans for n in range(start // step, -(-stop // step))}
        return {n * step: digests[n] for n in sorted(needed)}

    @cached_property
    def nbytes(self) -> int:
        """What is read: all that the checksums of the needed bytes cover."""
        return sum(stop - start for start, stop in self.pieces(self.record.bytes))

    def pieces(self, most: int) -> list[tuple[int, int]]:
        """Of at most this many bytes, or of one block."""
        blocks, size = self.record.blocks, self.record.bytes
        step = blocks.bytes if blocks and self.blocks is not None else max(most, 1)
        pieces: list[tuple[int, int]] = []
        for start in range(0, size, step) if self.blocks is None else self.blocks:
            stop = min(start + step, size)
            if pieces and pieces[-1][1] == start and stop - pieces[-1][0] <= most:
                start = pieces.pop()[0]
            pieces.append((start, stop))
        return pieces


class FileCheck:
    """Of a file by its blocks, in any order; or else by its one checksum, in order."""

    def __init__(self, file: FileRead, rather_whole: bool) -> None:
        self._file, self._digest, self._sound = file, xxhash.xxh3_128(), True
        all_read = file.nbytes == file.record.bytes
        self._digests = None if rather_whole and all_read else file.blocks

    def take(self, offset: int, data: memoryview, previous: LockType | None) -> None:
        if (digests := self._digests) is None or not (blocks := self._file.record.blocks):
            if previous:  # it started earlier, so it has a thread
                previous.acquire()
            self._digest.update(data)
            return
        for start in range(0, len(data), blocks.bytes):
            # Unlike `xxh3_64_digest`, `update` lets go of the GIL.
            (digest := xxhash.xxh3_64()).update(data[start : start + blocks.bytes])
            if digest.digest() != digests[offset + start]:
                self._sound = False

    @property
    def passed(self) -> bool:
        whole = self._digests is None
        return self._digest.hexdigest() == self._file.record.xxh3_128 if whole else self._sound
