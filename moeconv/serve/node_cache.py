"""Where a node keeps the files of a bucket that an engine must open for itself.

Each output has a folder, named by its content. A process that uses one holds a shared lock on it
for life, and a new folder displaces all that are not in use. The system frees a killed one's locks.
"""

import fcntl
import functools
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moeconv.errors import Refusal
from moeconv.shards.document import digest
from moeconv.shards.manifest import Manifest

VARIABLE = "MOECONV_CACHE"
_IN_USE = ".in-use"


def folder_of(manifest: Manifest) -> Path:
    """Not under the home folder, which nodes often share. Each user has a cache of their own."""
    key = digest({name: record.xxh3_128 for name, record in manifest.files.items()})
    base = os.environ.get(VARIABLE) or tempfile.gettempdir()
    return Path(base).expanduser().absolute() / f"moeconv-{os.getuid()}" / key


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps the node's other processes waiting meanwhile."""
    _use(folder)
    with _locked(folder):
        yield


@functools.cache
def _use(folder: Path) -> int:
    """Returns the descriptor that holds the lock."""
    _require_private(cache := folder.parent)
    with _locked(cache):
        if not folder.exists():
            for other in [path for path in cache.iterdir() if path.is_dir()]:
                _remove_if_idle(other)
            folder.mkdir()
        descriptor = os.open(folder / _IN_USE, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor


def _require_private(cache: Path) -> None:
    """An engine may run code that lies in it."""
    cache.mkdir(0o700, parents=True, exist_ok=True)
    status = cache.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        raise Refusal(
            f"{cache}, where this node would keep common/, is a link or is another user's.",
            f"Set {VARIABLE} to a folder of your own, on this node's disk.",
            code="unsafe_path",
        )
    cache.chmod(0o700)  # Kubernetes opens a volume to its group at each start


def _remove_if_idle(folder: Path) -> None:
    with suppress(BlockingIOError), open(folder / _IN_USE, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with open(folder / ".lock", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
