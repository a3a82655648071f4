"""A prefix of a bucket, as it was first listed. Ranges are read in place, and nothing is kept."""

import posixpath
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np

from moeconv.errors import MoeconvError, Refusal
from moeconv.runtime.progress import Advance
from moeconv.stores.bucket.client import Bucket, Object
from moeconv.stores.paths import Location
from moeconv.stores.store import MANIFEST, Check, copy_checked, files_in, folders_in

_START = 64  # bytes: the first read of a file, which shows the length of its header
_HEADERS_AT_ONCE = 32
_MOST_AHEAD = 4 * 2**20  # of one file's header


class BucketStore:
    id: str | None = None
    commit: str | None = None
    path = None
    streamed = True
    root = Path("/dev/null/bucket")  # which nothing can create

    def __init__(
        self, bucket: Bucket, objects: dict[str, Object] | None = None, reads_ahead: bool = True
    ) -> None:
        self.bucket, self.label, self._reads_ahead = bucket, bucket.url, reads_ahead
        self.objects = bucket.listing() if objects is None else objects
        self._lock = threading.Lock()
        self._headers: dict[str, np.ndarray] = {}  # the latest
        self._asked: set[str] = set()

    def __reduce__(self) -> tuple[type, tuple[Bucket, dict[str, Object], bool]]:
        return type(self), (self.bucket, self.objects, False)

    @classmethod
    def open(cls, location: Location, revision: str | None, *, in_engine: bool = False) -> Self:
        bucket = Bucket(location)
        if revision and not in_engine:
            raise Refusal(
                f"--revision is for a Hub id, but {bucket.url} is in a bucket.",
                "Leave it out.",
                code="bad_option",
            )
        if not (objects := bucket.listing()):
            raise Refusal(
                f"{bucket.url} does not exist: no object lies under that prefix.",
                "Give the prefix that holds the model's files.",
                code="not_found",
            )
        return cls(bucket, objects, reads_ahead=not in_engine)

    @staticmethod
    def shows_manifest(location: str, revision: str | None, download_dir: str | None) -> bool:
        try:
            return bool(Bucket(location, retries=0).head(MANIFEST))
        except MoeconvError:
            return False

    def relisted(self) -> Self:
        return type(self)(self.bucket, reads_ahead=self._reads_ahead)

    def names(self, folder: str = "") -> list[str]:
        return files_in(self.objects, folder)

    def folders(self, folder: str = "") -> list[str]:
        return folders_in(self.objects, folder)

    def size(self, name: str) -> int | None:
        return self.objects[name].size if name in self.objects else None

    def version(self, name: str) -> str:
        return self.objects[name].version if name in self.objects else "absent"

    def umask(self, names: Iterable[str]) -> int:
        return 0

    def fetch(self, names: Iterable[str], sound: Check | None = None) -> None:
        pass

    def path_of(self, name: str) -> None:
        return None

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        if name not in self.objects:
            raise Refusal(f"{self.label} has no {name}.", code="not_found")
        if (stop := offset + buffer.nbytes) > self.objects[name].size:
            raise Refusal(f"{name} in {self.label} ends before byte {stop:,}.", code="damaged_file")
        if self._reads_ahead and not offset and stop <= _START and name.endswith(".safetensors"):
            self._read_headers_from(name)
        if stop <= len(header := self._headers.get(name, np.empty(0, np.uint8))):
            buffer.reshape(-1).view(np.uint8)[:] = header[offset:stop]
        elif buffer.size:
            self.bucket.read_into(name, self.objects[name], offset, buffer)

    def download(self, name: str, folder: Path, sound: Check, advance: Advance) -> Path:
        return copy_checked(self, name, folder, sound, advance)

    def _read_headers_from(self, name: str) -> None:
        """Headers are read in order, so ask at once for those of the folder's next files."""
        with self._lock:
            if name in self._asked:
                return
            alike = (n for n in self.names(posixpath.dirname(name)) if n.endswith(".safetensors"))
            ahead = [n for n in alike if n >= name and n not in self._asked][:_HEADERS_AT_ONCE]
            with ThreadPoolExecutor(_HEADERS_AT_ONCE, thread_name_prefix="moeconv") as pool:
                self._headers = dict(zip(ahead, pool.map(self._header, ahead), strict=True))
            self._asked.update(ahead)

    def _header(self, name: str) -> np.ndarray:
        found = self.objects[name]
        if len(start := np.empty(min(_START, found.size), np.uint8)):
            self.bucket.read_into(name, found, 0, start)
        end = 8 + int.from_bytes(start[:8].tobytes(), "little")
        if not _START < end <= min(_MOST_AHEAD, found.size):
            return start
        self.bucket.read_into(name, found, _START, rest := np.empty(end - _START, np.uint8))
        return np.concatenate([start, rest])
