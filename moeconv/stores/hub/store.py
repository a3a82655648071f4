"""A checkpoint on the Hub: read by range requests, until its files are fetched."""

import re
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from moeconv.checkpoint.files.index import INDEX
from moeconv.errors import Refusal, Unavailable, naming
from moeconv.stores.hub.client import LOG_IN, NoRepository
from moeconv.stores.hub.download import download_to_cache
from moeconv.stores.hub.snapshot import Snapshot
from moeconv.stores.store import files_in, folders_in, read_file_into

_BLOCK = 2**16
_KEPT_BLOCKS = 2048
_HEADERS_AT_ONCE = 16
_MOST_AHEAD = 4 * 2**20  # of one file's header


class HubStore:
    path = None

    def __init__(self, repo: str, revision: str | None = None) -> None:
        try:
            self._snapshot = Snapshot.open(repo, revision)
        except NoRepository:
            raise Refusal(
                f"{repo} is neither a folder nor a repository that the Hub shows.",
                f"Check the name. A private repository needs a token that can read it. {LOG_IN}",
                code="not_found",
            ) from None
        except Unavailable as error:
            raise Unavailable(
                f"{repo} is no folder, so it is taken as a Hub id. {error}", code="hub_unavailable"
            ) from None
        self.label = repo
        self.id: str | None = repo
        self.commit: str | None = self._snapshot.commit
        self._fetched: dict[str, Path] = {}
        self._forget_blocks()

    def _forget_blocks(self) -> None:
        self._lock = threading.Lock()
        self._blocks: dict[tuple[str, int], bytes] = {}  # the latest, by file and number
        self._digests: dict[str, dict[int, int]] = {}  # of every block read, for `fetch` to confirm

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_lock", "_blocks", "_digests")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_blocks()

    def names(self, folder: str = "") -> list[str]:
        return files_in(self._snapshot.files, folder)

    def folders(self, folder: str = "") -> list[str]:
        return folders_in(self._snapshot.files, folder)

    def size(self, name: str) -> int | None:
        file = self._snapshot.files.get(name)
        return file.size if file else None

    def path_of(self, name: str) -> Path:
        return self._fetched[name]

    def version(self, name: str) -> str:
        return self._snapshot.files[name].digest or self._snapshot.commit

    def umask(self, names: Iterable[str]) -> int:
        return 0

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        assert buffer.flags.c_contiguous
        if path := self._fetched.get(name):
            try:
                return read_file_into(path, offset, buffer)
            except FileNotFoundError:
                raise Unavailable(
                    f"{path} was downloaded, but is not there.",
                    "With --ray, set HF_HUB_CACHE to a folder that all nodes share.",
                    code="worker_failed",
                ) from None
        size, stop = self.size(name) or 0, offset + buffer.nbytes
        if stop > size:
            raise Refusal(f"{name} in {self.label} ends before byte {stop:,}.", code="damaged_file")
        if not buffer.size:
            return None
        if buffer.nbytes == size:
            data = self._snapshot.read(name)
        else:
            if name not in self._digests:
                self._read_headers_from(name)
            data = self._read(name, offset, stop)
        buffer.reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8)

    def fetch(self, names: Iterable[str]) -> None:
        snapshot = self._snapshot
        if not (wanted := set(names) - set(self._fetched)):
            return
        paths = download_to_cache(snapshot, wanted, lambda *file: not snapshot.differs(*file))
        for name, path in paths.items():
            self._confirm_blocks(name, path)
        self._fetched |= paths

    def _confirm_blocks(self, name: str, path: Path) -> None:
        """A range has no checksum, and headers and scalars have already been taken from some."""
        with naming(path), open(path, "rb") as file:
            for number, digest in [*self._digests.get(name, {}).items()]:
                file.seek(number * _BLOCK)
                if xxhash.xxh3_64_intdigest(file.read(_BLOCK)) != digest:
                    raise Unavailable(
                        f"Part of {name} from {self.label} was corrupted on its way: it differs "
                        "from the whole file, which matches its checksum.",
                        "Run the same command again.",
                        code="hub_unavailable",
                    )

    def _read(self, name: str, start: int, stop: int) -> bytes:
        """One request at most, for the whole blocks that are not at hand."""
        size = self._snapshot.files[name].size
        numbers = range(start // _BLOCK, -(-min(stop, size) // _BLOCK))
        with self._lock:
            blocks = {n: self._blocks[name, n] for n in numbers if (name, n) in self._blocks}
        if absent := [n for n in numbers if n not in blocks]:
            first, end = absent[0] * _BLOCK, min((absent[-1] + 1) * _BLOCK, size)
            data = self._snapshot.read_range(name, first, end)
            with self._lock:
                for n in absent:
                    block = data[n * _BLOCK - first : (n + 1) * _BLOCK - first]
                    blocks[n] = self._blocks[name, n] = block
                    digest = xxhash.xxh3_64_intdigest(block)
                    if self._digests.setdefault(name, {}).setdefault(n, digest) != digest:
                        raise Unavailable(
                            f"{name} from {self.label} reads differently each time.",
                            code="hub_unavailable",
                        )
                while len(self._blocks) > _KEPT_BLOCKS:
                    del self._blocks[next(iter(self._blocks))]
        skipped = numbers.start * _BLOCK
        return b"".join(blocks[n] for n in numbers)[start - skipped : stop - skipped]

    def _read_headers_from(self, name: str) -> None:
        """Headers are read in order, so ask at once for those of the next files of the set."""
        pattern = re.sub(r"[0-9]+", "", name)
        alike = sorted(n for n in self._snapshot.files if re.sub(r"[0-9]+", "", n) == pattern)
        ahead = [n for n in alike if n >= name and n not in self._digests][:_HEADERS_AT_ONCE]
        # A tensor's entry in a header, with its scalar, is under twice its line in the index.
        likely = max(_BLOCK, min(2 * (self.size(INDEX) or 0) // len(alike), _MOST_AHEAD))
        with ThreadPoolExecutor(_HEADERS_AT_ONCE, thread_name_prefix="moeconv") as pool:
            list(pool.map(partial(self._read_header, likely), ahead))

    def _read_header(self, likely: int, name: str) -> None:
        length = int.from_bytes(self._read(name, 0, likely)[:8], "little")
        if length <= _MOST_AHEAD:
            self._read(name, 0, 8 + length)
