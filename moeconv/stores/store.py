"""Where the files of a checkpoint, or of shards, are read from."""

import errno
import os
import posixpath
import re
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Protocol, Self

import numpy as np

from moeconv.errors import CheckFailed, Refusal, name_file, naming
from moeconv.runtime.progress import Advance
from moeconv.stores.paths import UNREADABLE, Location, real_path, user_path

MANIFEST = "moeconv.json"  # by which a store is known to hold shards
TRANSFERS = 8  # at once, by default: they wait for the network or a disk, not for a core
READERS = 32  # of a streamed store, where each waits for one small request at a time

_PIECE_BYTES = 2**23
_PIECES_AHEAD = 3

Check = Callable[[str, Path, Advance], bool]  # whether this copy of the named file is sound


class Store(Protocol):
    """A folder, a Hub repository or shards. Only read, from any thread; it can be pickled."""

    label: str  # for messages
    id: str | None  # on the Hub, if known
    commit: str | None
    streamed: bool  # its ranges are read in place by requests, and no file is ever fetched

    @property
    def path(self) -> Path | None:
        """Its folder, if it is on this machine."""

    def names(self, folder: str = "") -> list[str]:
        """The paths of the files directly in a folder, sorted. By default it is the top one."""

    def folders(self, folder: str = "") -> list[str]:
        """The same for its subfolders."""

    def size(self, name: str) -> int | None:
        """In bytes; None if there is no such file."""

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        """Fill a contiguous array from this offset."""

    def fetch(self, names: Iterable[str]) -> None:
        """Prepare to read most of these files."""

    def path_of(self, name: str) -> Path | None:
        """Where a file that has been fetched lies; None if its bytes are made as they are read."""

    def version(self, name: str) -> str:
        """Text that changes whenever a file's bytes do, and perhaps at other times."""

    def umask(self, names: Iterable[str]) -> int:
        """What keeps a copy of these files from whoever cannot read them here."""


class FileStore(Store, Protocol):
    """A store that a location names. Its files are really there, and so it may hold shards."""

    root: Path  # under which its files lie on this machine, once they are fetched

    @classmethod
    def open(cls, location: Location, revision: str | None, *, in_engine: bool = False) -> Self:
        """`in_engine`: the engine has accepted the same arguments and environment."""

    @staticmethod
    def shows_manifest(location: str, revision: str | None, download_dir: str | None) -> bool:
        """An engine asks this of every model, so it neither raises nor retries."""

    def fetch(self, names: Iterable[str], sound: Check | None = None) -> None:
        """Put these files under `root`.

        A caller with checksums of its own gives `sound`, which then judges each download. It must
        still check what it reads: a file that was fetched earlier is not read again.
        """

    def download(self, name: str, folder: Path, sound: Check, advance: Advance) -> Path:
        """Make a sound copy of one file in a scratch folder, and nowhere else."""


def local_file(store: Store, name: str) -> Path | None:
    """A file of a folder on this machine; not one that is fetched, or made as it is read."""
    return store.path_of(name) if store.path else None


def read(store: Store, name: str, offset: int, size: int) -> bytes:
    buffer = np.empty(size, np.uint8)
    store.read_into(name, offset, buffer)
    return buffer.tobytes()


def read_large(store: Store, name: str) -> bytearray:
    """A whole file, with no second copy of it."""
    data = bytearray(store.size(name) or 0)
    store.read_into(name, 0, np.frombuffer(data, np.uint8))
    return data


def read_whole(store: Store, name: str) -> bytes:
    return read(store, name, 0, store.size(name) or 0)


def read_pieces(store: Store, name: str) -> Iterator[bytes]:
    """A whole file of any size."""
    size = store.size(name) or 0
    if size > _PIECE_BYTES:
        store.fetch([name])
    spans = [(at, min(size - at, _PIECE_BYTES)) for at in range(0, size, _PIECE_BYTES)]
    if len(spans) < 2 or not store.streamed:
        yield from (read(store, name, *span) for span in spans)
        return
    with ThreadPoolExecutor(_PIECES_AHEAD, thread_name_prefix="moeconv") as pool:
        asked = (pool.submit(read, store, name, *span) for span in spans)
        ahead = deque(islice(asked, _PIECES_AHEAD))
        while ahead:
            piece = ahead.popleft().result()
            ahead.extend(islice(asked, 1))
            yield piece


def copy_checked(
    store: Store, name: str, folder: Path, sound: Check, advance: Advance, mode: int = 0o666
) -> Path:
    """A new copy of the file under `folder`, which must be sound."""
    (copy := folder / name).parent.mkdir(parents=True, exist_ok=True)
    with naming(copy), open(copy, "xb", opener=partial(os.open, mode=mode)) as file:
        for piece in read_pieces(store, name):
            advance(file.write(piece))
    if not sound(name, copy, lambda _: advance(0)):
        raise CheckFailed(
            f"{store.label} is damaged: {name} does not match its checksum.",
            "Get or make it again.",
            code="damaged_output",
        )
    return copy


def files_in(paths: Iterable[str], folder: str) -> list[str]:
    """`Store.names`, for a store that has a list of all its files."""
    return sorted(path for path in paths if posixpath.dirname(path) == folder)


def folders_in(paths: Iterable[str], folder: str) -> list[str]:
    parents = {str(up) for path in paths if "/" in path for up in PurePosixPath(path).parents[:-1]}
    return files_in(parents, folder)


def is_inner_path(name: str) -> bool:
    """Whether a name from an index or a manifest stays inside its folder."""
    parts = name.split("/")
    plain = all(
        part not in ("", ".", "..") and len(part.encode(errors="replace")) < 256 for part in parts
    )
    return plain and len(parts) <= 8 and name.isprintable() and "\\" not in name


class Folder:
    streamed = False

    def __init__(self, path: Path) -> None:
        self.root, self.path = path, real_path(path)
        self.label, self._prefix = str(path), os.path.join(self.path, "")  # a Path is slow to join
        cached = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})$", str(self.path))
        self.id = f"{cached[1]}/{cached[2]}" if cached else None
        self.commit = cached[3] if cached else None

    @classmethod
    def open(cls, location: Location, revision: str | None, *, in_engine: bool = False) -> Self:
        path = user_path(location)
        if not path.is_dir():
            kind = f"{UNREADABLE.get(path.suffix.lower(), '')} file".lstrip()
            found = f"is a {kind}" if path.exists() else "does not exist"
            folder = "a folder of safetensors files" if path.exists() else "a folder"
            raise Refusal(
                f"{path} {found}.",
                f"Give {folder}, a Hub id, or a bucket's URL.",
                code="not_found",
            )
        if revision and not in_engine:
            raise Refusal(
                f"--revision is for a Hub id, but {path} is a folder.",
                "Leave it out.",
                code="bad_option",
            )
        return cls(path)

    @staticmethod
    def shows_manifest(location: str, revision: str | None, download_dir: str | None) -> bool:
        return os.path.isfile(os.path.join(location, MANIFEST))

    def names(self, folder: str = "") -> list[str]:
        return [name for name in self._listing(folder) if not os.path.isdir(self._prefix + name)]

    def folders(self, folder: str = "") -> list[str]:
        return [name for name in self._listing(folder) if os.path.isdir(self._prefix + name)]

    def _listing(self, folder: str) -> list[str]:
        return sorted(posixpath.join(folder, name) for name in os.listdir(self.path / folder))

    def size(self, name: str) -> int | None:
        try:
            status = os.stat(self.path / name)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
                return None
            raise
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        read_file_into(f"{self._prefix}{name}", offset, buffer)

    def fetch(self, names: Iterable[str], sound: Check | None = None) -> None:
        pass

    def download(self, name: str, folder: Path, sound: Check, advance: Advance) -> Path:
        """As with `cp`, the copy has the file's mode. It is also as private as its folders."""
        mode = self.path_of(name).stat().st_mode & 0o777 & ~self.umask([name])
        return copy_checked(self, name, folder, sound, advance, mode)

    def path_of(self, name: str) -> Path:
        return self.path / name

    def version(self, name: str) -> str:
        try:
            status = os.stat(self.path / name)
        except FileNotFoundError:
            return "absent"
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def umask(self, names: Iterable[str]) -> int:
        paths = {self.path / up for name in names for up in (Path(name), *Path(name).parents)}
        modes = [path.stat().st_mode for path in paths if path.exists()]
        # A folder need only be searchable.
        readable = [mode << 2 if stat.S_ISDIR(mode) else mode for mode in modes]
        classes = {stat.S_IRGRP: stat.S_IRWXG, stat.S_IROTH: stat.S_IRWXO}
        return sum(bits for read, bits in classes.items() if not all(m & read for m in readable))


def leads_elsewhere(store: Store, name: str) -> bool:
    """Whether a file is a link to an unrelated one, such as a secret that would be published.

    The Hub cache's blobs are related, and so is another checkpoint's file of the same name.
    """
    if not (store.path and (path := local_file(store, name))):
        return False
    real = real_path(path)
    if real.is_relative_to(store.path) or "blobs" in real.parts[-3:-1]:
        return False
    return not (real.name == Path(name).name and any(real.parent.glob("*.safetensors")))


def read_file_into(path: str | Path, offset: int, buffer: np.ndarray) -> None:
    with open(path, "rb", buffering=0) as file:
        read_open_file_into(file.fileno(), path, offset, buffer)


def read_open_file_into(descriptor: int, path: str | Path, offset: int, buffer: np.ndarray) -> None:
    """`path` only names the file in errors."""
    assert buffer.flags.c_contiguous
    try:
        while (count := os.preadv(descriptor, [buffer.data], offset)) < buffer.nbytes:
            if not count:
                raise Refusal(
                    f"{path} ended while it was being read.",
                    "Get the file again.",
                    code="damaged_file",
                )
            buffer, offset = buffer.reshape(-1).view(np.uint8)[count:], offset + count
    except OSError as error:
        name_file(error, path)
        raise


class FileDiffers(CheckFailed):
    """A file lacks the bytes that were about to be written to it."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} does not hold what it should.")
        self.path = path

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self.path,)


def file_holds(path: Path, offset: int, data: np.ndarray | memoryview) -> bool:
    """Whether a file has these contiguous bytes at this offset."""
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(data.nbytes) == data.tobytes()
