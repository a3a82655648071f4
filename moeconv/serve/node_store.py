"""Shards in a bucket, as a server reads them: ranks' files in place, the rest from its disk."""

import shutil
import uuid
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch

from moeconv.errors import CheckFailed, naming, system_errors
from moeconv.io.writer import checksum
from moeconv.serve import node_cache
from moeconv.serve.file_read import FileRead
from moeconv.serve.held_ranges import REQUESTS, HeldRanges, Range
from moeconv.serve.transport import Transport
from moeconv.shards import shared_files
from moeconv.shards.manifest import MANIFEST, is_tensor_file
from moeconv.shards.reading import Shards
from moeconv.stores.store import Check, FileStore, read_file_into


class NodeStore(HeldRanges):
    def __init__(self, output: Shards) -> None:
        super().__init__(output.store)
        self._files, self._fetched = output.manifest.files, set[str]()
        self.root = node_cache.folder_of(output.manifest)

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        if name in self._fetched:
            read_file_into(self.root / name, offset, buffer)
        else:
            super().read_into(name, offset, buffer)

    def path_of(self, name: str) -> Path | None:
        return self.root / name if name in self._fetched else None

    def fetch(self, names: Iterable[str], sound: Check | None = None) -> None:
        """The node's first process to ask does it for all. The manifest judges each download."""
        if wanted := sorted(set(names) - self._fetched):
            with node_cache.writing(self.root):
                self._download([name for name in wanted if not self._is_cached(name)])
                (self.root / MANIFEST).touch()  # by which an engine's hooks know the folder
            self._fetched.update(wanted)

    def _is_cached(self, name: str) -> bool:
        """A large file is hashed as it is loaded."""
        path, record = self.root / name, self._files[name]
        whole = path.exists() and path.stat().st_size == record.bytes
        return whole and (record.bytes > shared_files.SMALL_BYTES or checksum(path) == record)

    def _download(self, names: list[str]) -> None:
        """A large file at a time, so that a killed start loses little. The small ones go along."""
        large = [name for name in names if self._files[name].bytes > shared_files.SMALL_BYTES]
        batches = [[name for name in names if name not in large[1:]], *([n] for n in large[1:])]
        with Transport(torch.device("cpu"), REQUESTS) as transport:
            for batch in batches:
                reads = [self._start(name) for name in batch]
                for name, read, sound in zip(
                    batch, reads, transport.read(reads, True), strict=True
                ):
                    if not sound:
                        raise CheckFailed(
                            f"{self.label} is damaged: {name} does not match its checksum.",
                            "Make or push it again.",
                            code="damaged_output",
                        )
                    read.path.replace(self.root / name)

    def _start(self, name: str) -> FileRead:
        path, record = self.root / name, self._files[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        (part := path.with_name(f".{path.name}")).write_bytes(b"")
        return FileRead(part, record, [(0, record.bytes)], source=partial(self._copy, name, part))

    def _copy(self, name: str, part: Path, offset: int, buffer: np.ndarray) -> None:
        super().read_into(name, offset, buffer)
        with naming(part), open(part, "r+b") as file:
            file.seek(offset)
            file.write(buffer.data)


def for_node(output: Shards) -> Shards:
    if not output.store.streamed:
        return output
    store = NodeStore(output)
    return Shards(store.root, output.manifest, cast(FileStore, store))


def hold(output: Shards, ranges: Iterable[Range]) -> None:
    """Of a bucket, ask now for what will be read in small pieces. Else it does nothing."""
    if isinstance(output.store, HeldRanges):
        output.store.hold(ranges)


def release(output: Shards) -> None:
    if isinstance(output.store, HeldRanges):
        output.store.release()


@system_errors()
def copy_small_files(output: Shards, folder: Path) -> None:
    """Make a folder hold just the configs, the tokenizer and the like. Others may be reading it."""
    names = [
        name for name in shared_files.shared_files(output.manifest) if not is_tensor_file(name)
    ]
    output.fetch(names)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(output.path / name, copy := folder / f".{uuid.uuid4().hex}")
        copy.replace(folder / name)
    for path in folder.rglob("[!.]*"):
        if path.is_file() and str(path.relative_to(folder)) not in names:
            path.unlink(missing_ok=True)
