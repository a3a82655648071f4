"""Files that are written whole: the configs, and what is carried from beside the weights."""

from dataclasses import dataclass

import numpy as np

from moeconv.io.writer import FileRecord, record_of
from moeconv.runtime.progress import Advance
from moeconv.shards.output_dir import OutputDir
from moeconv.stores.store import Store, read_pieces


@dataclass(frozen=True)
class Written:
    data: bytes

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def record(self) -> FileRecord:
        return record_of([self.data])

    def read_into(self, offset: int, buffer: np.ndarray) -> None:
        buffer[:] = np.frombuffer(self.data, np.uint8)[offset:][: len(buffer)]

    def write(self, name: str, output_dir: OutputDir, advance: Advance) -> FileRecord:
        return output_dir.write_bytes(name, self.data, advance)


@dataclass(frozen=True)
class Carried:
    """It is read when it is needed, in pieces: it may be a draft's weights."""

    store: Store
    source: str

    @property
    def nbytes(self) -> int:
        return self.store.size(self.source) or 0

    def record(self) -> FileRecord:
        return record_of(read_pieces(self.store, self.source))

    def read_into(self, offset: int, buffer: np.ndarray) -> None:
        self.store.read_into(self.source, offset, buffer)

    def write(self, name: str, output_dir: OutputDir, advance: Advance) -> FileRecord:
        private = output_dir.as_private_as(self.store, [self.source])
        return private.copy(self.store, self.source, name, advance)


SmallFile = Written | Carried
