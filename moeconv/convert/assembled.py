"""Checkpoints that lie nowhere on disk: their bytes are put together as they are read.

Each is a `Store`, like a folder or a Hub repository. So whatever reads a source reads them too, and
one function writes any of them out.
"""

import bisect
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import numpy as np

from moeconv.checkpoint.experts.layer import SourceLayer, TensorGroup
from moeconv.checkpoint.experts.matrices import as_stored
from moeconv.convert.carried import Carried, SmallFile
from moeconv.convert.copies import Copy, read_copy
from moeconv.experts import Gemm, Part
from moeconv.formats.dtypes import from_float32
from moeconv.io.header import Entry, parse_header
from moeconv.layouts.arrays import contiguous, copy_span
from moeconv.stores.store import Store, files_in, folders_in


class AssembledCheckpoint(ABC):
    """A subclass gives the experts' matrices. Every other tensor is one of its `copies`."""

    id: str | None = None
    commit: str | None = None

    def __init__(
        self,
        origin: Store,
        origin_weights: list[str],
        headers: Mapping[str, bytes],
        small_files: Mapping[str, SmallFile],
    ) -> None:
        self.origin, self._origin_weights, self.label = origin, origin_weights, origin.label
        self.path, self.streamed = origin.path, origin.streamed
        self.headers, self.small_files = dict(headers), dict(small_files)
        self.files = {file: parse_header(header, file, None) for file, header in headers.items()}
        self.copies: dict[str, Copy] = {}  # from `origin`
        self.shadowed: dict[Entry, Copy] = {}  # second copies of tensors, which no index chooses
        self.matrices: dict[str, tuple[SourceLayer, TensorGroup, int]] = {}  # and the first expert
        self._recent = threading.local()

    def add_layers(self, layers: Iterable[SourceLayer]) -> None:
        for layer in layers:
            for group in layer.tensor_groups:
                for expert, entry in group.entries.items():
                    self.matrices[entry.name] = layer, group, expert

    @abstractmethod
    def read_expert(self, layer: SourceLayer, gemm: Gemm, part: Part, expert: int) -> np.ndarray:
        """[roles, rows, columns], with or without padding after the last row and column."""

    def names(self, folder: str = "") -> list[str]:
        return files_in((*self.small_files, *self.headers), folder)

    def folders(self, folder: str = "") -> list[str]:
        return folders_in((*self.small_files, *self.headers), folder)

    def size(self, name: str) -> int | None:
        if name in self.small_files:
            return self.small_files[name].nbytes
        if entries := self.files.get(name):
            return entries[-1].offset + entries[-1].nbytes
        return len(self.headers[name]) if name in self.headers else None

    def sizes(self) -> dict[str, int]:
        return {name: self.size(name) or 0 for name in (*self.small_files, *self.headers)}

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        rest = buffer.reshape(-1).view(np.uint8)
        if name in self.small_files:
            return self.small_files[name].read_into(offset, rest)
        head = memoryview(self.headers[name])[offset:][: len(rest)]
        rest[: len(head)] = np.frombuffer(head, np.uint8)
        rest, offset = rest[len(head) :], offset + len(head)
        while rest.size:
            entries = self.files[name]
            entry = entries[bisect.bisect(entries, offset, key=lambda e: e.offset) - 1]
            count = self._read_some(entry, offset - entry.offset, rest)
            rest, offset = rest[count:], offset + count

    def fetch(self, names: Iterable[str]) -> None:  # noqa: B027 (most have nothing to prepare)
        pass

    def path_of(self, name: str) -> None:
        return None

    def version(self, name: str) -> str:
        return self.origin.version(name)

    def umask(self, names: Iterable[str]) -> int:
        small = (self.small_files.get(name) for name in names)
        carried = [file.source for file in small if isinstance(file, Carried)]
        return self.origin.umask([*self._origin_weights, *carried])

    def _read_some(self, entry: Entry, start: int, buffer: np.ndarray) -> int:
        """Up to the end of the tensor, or of one expert in a stack. Returns the byte count."""
        assert start < entry.nbytes, "a read past the end of the file"
        if copy := self.shadowed.get(entry) or self.copies.get(entry.name):
            buffer = buffer[: entry.nbytes - start]
            read_copy(self.origin, copy, start, buffer)
            return len(buffer)
        layer, group, first = self.matrices[entry.name]
        size = entry.nbytes // (layer.experts if group.pattern.stacked else 1)
        index, start = divmod(start, size)
        view = as_stored(layer, group, self._expert(layer, group, first + index))
        if view.dtype == np.float32:
            view = from_float32(contiguous(view), entry.dtype).reshape(-1).view(np.uint8)
        copy_span(buffer := buffer[: size - start], view, start)
        if start + len(buffer) == size and group.pattern.roles[-1] != "gate":
            del vars(self._recent)[group.kind]  # it has been read to its end
        return len(buffer)

    def _expert(self, layer: SourceLayer, group: TensorGroup, expert: int) -> np.ndarray:
        """Each thread keeps the last of each part: it is read in pieces, and gate before up."""
        recent, key = vars(self._recent), (layer.prefix, layer.gemm_of(group), expert)
        if group.kind not in recent or recent[group.kind][0] != key:
            recent.pop(group.kind, None)  # before the next is allocated
            recent[group.kind] = key, self.read_expert(layer, key[1], group.kind, expert)
        return recent[group.kind][1]
