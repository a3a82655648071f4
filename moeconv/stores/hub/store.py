"""A repository on the Hub, at one commit: read by range requests, until its files are fetched."""

import re
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from huggingface_hub import constants

from moeconv.errors import Refusal, Unavailable, naming
from moeconv.runtime.progress import Advance, ignore
from moeconv.stores.hub.cache import (
    cached,
    is_as_downloaded,
    is_hash,
    matches_its_name,
    snapshot_folder,
)
from moeconv.stores.hub.client import NoRepository, connect, refuse_empty_variable
from moeconv.stores.hub.download import download, download_to_cache
from moeconv.stores.hub.probe import shows_manifest
from moeconv.stores.hub.snapshot import Snapshot
from moeconv.stores.paths import Location
from moeconv.stores.store import MANIFEST, TRANSFERS, Check, files_in, folders_in, read_file_into

_BLOCK = 2**16
_KEPT_BLOCKS = 2048
_HEADERS_AT_ONCE = 16
_MOST_AHEAD = 4 * 2**20  # of one file's header


class HubStore:
    path = None
    streamed = False
    shows_manifest = staticmethod(shows_manifest)

    def __init__(self, repo: str, revision: str | None = None) -> None:
        """Shards that the cache has, at a commit or offline, need no request until a file lacks."""
        connect(repo)
        self.label, self._revision = repo, revision
        self._listing: Snapshot | None = None
        known = cached(repo, MANIFEST, revision)
        if known and (constants.HF_HUB_OFFLINE or is_hash(revision)):
            self._revision = commit = known.parent.name
        else:
            commit = self._resolve(known)
        self.id: str | None = repo
        self.commit: str | None = commit
        self.root = snapshot_folder(repo, commit)
        self._fetched: set[str] = set()
        self._forget_blocks()

    @classmethod
    def open(cls, location: Location, revision: str | None, *, in_engine: bool = False) -> Self:
        if in_engine:
            return cls(str(location), revision)
        # The client would put its cache, and so the whole model, in the current folder.
        refuse_empty_variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME")
        try:
            return cls(str(location), revision)
        except NoRepository as error:
            raise Refusal(
                f"{location} is neither a folder nor a repository. {error.cause}",
                error.remedy,
                code="not_found",
            ) from None
        except Unavailable as error:
            raise Unavailable(
                f"{location} is no folder, so it is taken as a Hub id. {error.cause}",
                error.remedy,
                code="hub_unavailable",
            ) from None

    def _resolve(self, known: Path | None) -> str:
        try:
            return self._snapshot.commit
        except Unavailable as error:
            if not known:
                raise
            # The branch may have moved, and other nodes may hold another of its commits.
            remedy = f"To start from the Hub cache, give --revision {known.parent.name}."
            raise Unavailable(error.cause, remedy, code="hub_unavailable") from None

    @property
    def _snapshot(self) -> Snapshot:
        self._listing = self._listing or Snapshot.open(self.label, self._revision)
        return self._listing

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
        if name in self._fetched and not self._listing:
            return self.path_of(name).stat().st_size
        file = self._snapshot.files.get(name)
        return file.size if file else None

    def path_of(self, name: str) -> Path:
        return self.root / name

    def version(self, name: str) -> str:
        return self._snapshot.files[name].digest or self._snapshot.commit

    def umask(self, names: Iterable[str]) -> int:
        return 0

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        assert buffer.flags.c_contiguous
        if name in self._fetched:
            path = self.path_of(name)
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

    def fetch(self, names: Iterable[str], sound: Check | None = None) -> None:
        """Only files that the cache lacks, or holds damaged, need the Hub."""
        if not (wanted := sorted(set(names) - self._fetched)):
            return
        if lacking := self._lacking(wanted, sound):
            try:
                snapshot = self._snapshot
            except Unavailable as error:
                found = "damaged" if self.path_of(lacking[0]).exists() else "missing"
                cause = f"In the Hub cache, {lacking[0]} is {found}. {error.cause}"
                raise Unavailable(cause, error.remedy, code="hub_unavailable") from None
            # A file that the repository lacks is the caller's to report: it has no size.
            wanted = [name for name in wanted if name in snapshot.files]
            download_to_cache(snapshot, snapshot.files.keys() & lacking, sound or snapshot.matches)
        for name in wanted:
            self._confirm_blocks(name, self.path_of(name))
        self._fetched.update(wanted)

    def download(self, name: str, folder: Path, sound: Check, advance: Advance) -> Path:
        return download(self._snapshot, name, folder, sound, advance)

    def _lacking(self, names: list[str], sound: Check | None) -> list[str]:
        """Those that the cache alone does not show to be sound."""
        if self._listing and not sound:
            return names  # for the Hub's digests to judge

        def is_kept(name: str) -> bool:
            path = self.path_of(name)
            if sound and is_as_downloaded(path):
                return True
            return path.exists() and (sound or matches_its_name)(name, path, ignore)

        with ThreadPoolExecutor(TRANSFERS, thread_name_prefix="moeconv") as pool:
            return [n for n, kept in zip(names, pool.map(is_kept, names), strict=True) if not kept]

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
        index = self.size("model.safetensors.index.json") or 0
        likely = max(_BLOCK, min(2 * index // len(alike), _MOST_AHEAD))
        with ThreadPoolExecutor(_HEADERS_AT_ONCE, thread_name_prefix="moeconv") as pool:
            list(pool.map(partial(self._read_header, likely), ahead))

    def _read_header(self, likely: int, name: str) -> None:
        length = int.from_bytes(self._read(name, 0, likely)[:8], "little")
        if length <= _MOST_AHEAD:
            self._read(name, 0, 8 + length)
