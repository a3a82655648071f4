"""Many small reads of a store's files. On a network mount, opening one costs as much as a read."""

import os
from contextlib import suppress
from io import FileIO

import numpy as np

from moeconv.stores.store import Store, read_open_file_into

_ANNOUNCED_BYTES = 2**20  # at a time: Linux cuts a longer request down to one read of the disk


class OpenFiles:
    """Keeps each file that it has read open, until it is closed. It is for one thread."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._files: dict[str, FileIO | None] = {}  # None if its bytes are made as they are read

    def close(self) -> None:
        for file in filter(None, self._files.values()):
            file.close()

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        if file := self._file(name):
            read_open_file_into(file.fileno(), str(file.name), offset, buffer)
        else:
            self._store.read_into(name, offset, buffer)

    def read_ahead(self, name: str, offset: int, size: int) -> None:
        """Have the disk start on bytes that will soon be read."""
        with suppress(OSError, AttributeError):  # the read itself reports any fault
            if file := self._file(name):
                for done in range(0, size, _ANNOUNCED_BYTES):
                    step = min(size - done, _ANNOUNCED_BYTES)
                    os.posix_fadvise(file.fileno(), offset + done, step, os.POSIX_FADV_WILLNEED)

    def _file(self, name: str) -> FileIO | None:
        if name not in self._files:
            path = self._store.path_of(name)
            self._files[name] = FileIO(str(path)) if path else None
        return self._files[name]
