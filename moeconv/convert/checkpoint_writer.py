"""Writing an ordinary checkpoint: its files are laid out first, and then filled in any order."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.matrices import byte_ranges
from moeconv.convert.copies import Copy, stream, without_nans
from moeconv.experts import Gemm, Part
from moeconv.io.arrays import CHUNK, chunks, contiguous
from moeconv.io.dtypes import from_float32, storage_dtype
from moeconv.io.header import Entry, parse_header
from moeconv.io.store import FileDiffers, Folder, Store, file_holds
from moeconv.runtime.progress import Advance


class CheckpointWriter:
    def __init__(self, folder: Path, headers: Mapping[str, bytes]) -> None:
        self.folder, self._headers = folder, headers
        self.tensors: dict[str, Entry] = {}
        self.sizes: dict[str, int] = {}
        for file, header in headers.items():
            entries = parse_header(header, file, None)
            self.tensors |= {entry.name: entry for entry in entries}
            self.sizes[file] = len(header) + sum(entry.nbytes for entry in entries)

    def create(self, small_files: Mapping[str, bytes]) -> None:
        for name, data in {**small_files, **self._headers}.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(self.folder / name, "wb") as file:
                file.write(data)
                file.truncate(self.sizes.get(name, len(data)))

    def write(self, file: str, offset: int, data: np.ndarray) -> None:
        rest = data.reshape(-1).view(np.uint8)
        descriptor = os.open(self.folder / file, os.O_WRONLY)
        try:
            while rest.size:
                count = os.pwrite(descriptor, rest.data, offset)
                rest, offset = rest[count:], offset + count
        finally:
            os.close(descriptor)

    def write_copies(self, store: Store, copies: list[Copy], advance: Advance) -> None:
        done = dict.fromkeys((copy.entry.name for copy in copies), 0)
        for copy, piece in without_nans(stream(store, copies)):
            entry = self.tensors[copy.entry.name]
            self.write(entry.file, entry.offset + done[entry.name], piece)
            done[entry.name] += len(piece)
            advance(len(piece))

    def write_experts(
        self,
        layer: SourceLayer,
        gemm: Gemm,
        experts: range,
        parts: Mapping[Part, np.ndarray],
        advance: Advance,
    ) -> None:
        """Put back what `MatrixReader` would read. `layer` describes this checkpoint."""
        scratch = np.empty(CHUNK, np.uint8)
        for part, array in parts.items():
            for expert, padded in zip(experts, array, strict=True):
                for byte_range in byte_ranges(
                    layer, gemm, part, expert, padded, range(layer.intermediate)
                ):
                    entry, offset = byte_range.entry, byte_range.offset
                    for piece in chunks(byte_range.view):
                        raw = contiguous(piece, scratch)
                        if raw.dtype != storage_dtype(entry.dtype):
                            raw = from_float32(raw, entry.dtype)
                        self.write(entry.file, offset, raw)
                        offset += raw.nbytes
                        advance(raw.nbytes)

    def sync(self) -> None:
        for path in self.folder.rglob("*"):
            if path.is_file():
                with open(path, "rb") as file:
                    os.fsync(file.fileno())


class CheckpointComparer(CheckpointWriter):
    """Writes nothing: raises `FileDiffers` unless the folder already holds what it is given."""

    def create(self, small_files: Mapping[str, bytes]) -> None:
        store = Folder(self.folder)
        for name, data in {**small_files, **self._headers}.items():
            if store.size(name) != self.sizes.get(name, len(data)):
                raise FileDiffers(str(self.folder / name))
            self.write(name, 0, np.frombuffer(data, np.uint8))

    def write(self, file: str, offset: int, data: np.ndarray) -> None:
        if not file_holds(self.folder / file, offset, data):
            raise FileDiffers(str(self.folder / file))

    def sync(self) -> None:
        pass

    def is_begun(self) -> bool:
        """Whether the folder holds any of these weight files, by its header."""
        store = Folder(self.folder)
        return any(
            store.size(file) and file_holds(self.folder / file, 0, np.frombuffer(header, np.uint8))
            for file, header in self._headers.items()
        )
