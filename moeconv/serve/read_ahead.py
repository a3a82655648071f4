"""Keeping the disk busy while the engine builds its model and has nowhere to put the weights."""

import contextlib
import os
import threading
from collections import deque

from moeconv.serve.matching import own_layers
from moeconv.shards.layer_files import files_holding
from moeconv.shards.manifest import COMMON
from moeconv.shards.reading import Shards

_THREADS = 4
_STEP = 32 * 2**20  # bytes


class ReadAhead:
    """Brings common/, and then a rank's files, into the page cache until it is stopped.

    It is only a hint: the load itself reports any file that is missing or damaged.
    """

    def __init__(self, output: Shards, rank: int | None) -> None:
        manifest = output.manifest
        names = [name for name in manifest.files if name.startswith(f"{COMMON}/")]
        if rank is not None and not output.store.streamed:
            names += files_holding(manifest, ((rank, prefix) for prefix in own_layers(manifest)))
        self._steps = deque(
            (output.path / name, offset)
            for name in names
            for offset in range(0, manifest.files[name].bytes, _STEP)
        )
        self.threads = [threading.Thread(target=self._read, daemon=True) for _ in range(_THREADS)]
        for thread in self.threads:
            thread.start()

    def stop(self) -> None:
        self._steps.clear()

    def _read(self) -> None:
        with contextlib.suppress(IndexError, OSError), open(os.devnull, "wb", 0) as nowhere:
            while True:
                path, offset = self._steps.popleft()
                with open(path, "rb", 0) as file:  # no byte is copied, and the GIL stays free
                    os.sendfile(nowhere.fileno(), file.fileno(), offset, _STEP)
