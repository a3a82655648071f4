"""Checking the files that the engine reads for itself, once for each node.

A node's ranks need not talk: each works out its share of the large files from the manifest, and an
error in any rank stops the start.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from moeconv.errors import CheckFailed, system_errors
from moeconv.experts import ceil_div
from moeconv.serve.file_read import FileRead
from moeconv.serve.load import fetch_remedy
from moeconv.serve.transport import Transport
from moeconv.shards import shared_files
from moeconv.shards.manifest import COMMON
from moeconv.shards.reading import Shards
from moeconv.stores.store import Folder


@system_errors()
def fetch_shared(output: Shards) -> None:
    """The small files and common/. A store is listed only if it must be asked for a file anyway."""
    names = shared_files.shared_files(output.manifest)
    if not all((output.path / name).exists() for name in names):
        remedy = "To keep it, add it to the source."
        shared_files.refuse_unlisted(output.store, output.manifest.files, lambda _: remedy)
    output.fetch(names)


@dataclass(frozen=True)
class Share:
    """A rank's place among those that surely load the same files on its node."""

    index: int = 0
    count: int = 1

    def of(self, output: Shards, names: Iterable[str]) -> list[FileRead]:
        """A run of each file's blocks. A file that has only one checksum goes to one rank."""
        files, reads, loads = output.manifest.files, [], [0] * self.count
        for name in sorted(names, key=lambda name: (-files[name].bytes, name)):
            record = files[name]
            if record.blocks:
                step = record.blocks.bytes
                blocks = ceil_div(record.bytes, step)
                start, stop = (blocks * n // self.count for n in (self.index, self.index + 1))
                reads.append(FileRead(output.path / name, record, [(start * step, stop * step)]))
                continue
            loads[least := loads.index(min(loads))] += record.bytes
            if least == self.index:
                reads.append(FileRead(output.path / name, record))
        return reads


@dataclass(frozen=True)
class SharedCheck:
    output: Shards
    overrides: str  # the engine's flags that do what an edit of a small file would

    def require_sound_small_files(self) -> None:
        """And that the large ones are there. An engine notices no lost file, and no extra one."""
        output, (small, large) = self.output, self._by_size()
        if damage := output.check(large, hashed=False) or output.check(small, workers=1):
            raise self._failure(*min(damage.items()))
        shared_files.refuse_unlisted(
            Folder(output.path), output.manifest.files, self._how_to_change
        )

    @contextmanager
    def hashing_large_files(self, share: Share, threads: int) -> Iterator[None]:
        """Meanwhile. Damage may look like any other fault, so it takes an error's place."""
        with ThreadPoolExecutor(1, "moeconv-check") as pool:
            hashing = pool.submit(self._hash, share.of(self.output, self._by_size()[1]), threads)
            try:
                yield
            finally:
                hashing.result()

    def _hash(self, reads: list[FileRead], threads: int) -> None:
        with Transport(torch.device("cpu"), threads) as transport:
            for read, sound in zip(reads, transport.read(reads, hashed=True), strict=True):
                if not sound:
                    name = str(read.path.relative_to(self.output.path))
                    raise self._failure(name, f"{name} does not match its checksum.")

    def _by_size(self) -> tuple[list[str], list[str]]:
        manifest = self.output.manifest
        read = [n for n in shared_files.shared_files(manifest) if not shared_files.is_for_people(n)]
        small = [name for name in read if manifest.files[name].bytes <= shared_files.SMALL_BYTES]
        return small, [name for name in read if name not in small]

    def _failure(self, name: str, damage: str) -> CheckFailed:
        if self.output.store.streamed:  # it was sound when it was fetched
            (self.output.path / name).unlink(missing_ok=True)
            return CheckFailed(
                f"{self.output.path}: {damage}",
                "Start again, to fetch it anew.",
                code="damaged_output",
            )
        remedy = f"{fetch_remedy(self.output, name)} {self._how_to_change(name)}"
        return CheckFailed(f"{self.output.label}: {damage}", remedy.rstrip(), code="damaged_output")

    def _how_to_change(self, name: str) -> str:
        if name.startswith(f"{COMMON}/") or name.endswith(".safetensors"):
            return ""
        return (
            f"To change a setting, use {self.overrides}; or make the change in the source, and run "
            "`moeconv shard` again."
        )
