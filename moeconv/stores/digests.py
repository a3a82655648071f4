"""The Hub's digests of files, and those that a download leaves beside a folder's files."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from moeconv.errors import naming
from moeconv.layouts.arrays import CHUNK
from moeconv.runtime.progress import Advance, ignore
from moeconv.stores.store import Store, local_file

DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

_LARGEST_IN_GIT = 64 * 2**20  # the Hub keeps any file over 10 MB in LFS or Xet


def hub_digests(pieces: Iterable[bytes], size: int, advance: Advance = ignore) -> set[str]:
    """What the Hub may list for these bytes: their SHA-256, or their id as a Git blob."""
    hashes = [hashlib.sha256()]
    if size <= _LARGEST_IN_GIT:
        hashes += [hashlib.new(kind, b"blob %d\0" % size) for kind in ("sha1", "sha256")]
    for piece in pieces:
        for digest in hashes:
            digest.update(piece)
        advance(len(piece))
    return {digest.hexdigest() for digest in hashes}


def file_digests(path: Path, advance: Advance = ignore) -> set[str]:
    with naming(path), open(path, "rb") as file:
        return hub_digests(iter(lambda: file.read(CHUNK), b""), path.stat().st_size, advance)


def noted_digest(store: Store, name: str) -> str | None:
    """The digest that the Hub's client noted for a file of a folder, if it still applies."""
    if not (store.path and (path := local_file(store, name))):
        return None  # the Hub's own files are checked as they are downloaded
    digest = _blob_name(path) or _download_note(store.path, name) or ""
    too_large = len(digest) == 40 and path.stat().st_size > _LARGEST_IN_GIT  # a mirror's own tag
    return digest if DIGEST.fullmatch(digest) and not too_large else None


def _blob_name(path: Path) -> str | None:
    """In the cache, a file is a link to `blobs/<digest>`, which may itself be a link."""
    for _ in range(8):
        if not path.is_symlink():
            break
        path = path.parent / os.readlink(path)
        if path.parent.name == "blobs":
            in_repository = Path(os.path.realpath(path.parent)).parent.name.startswith("models--")
            return path.name if in_repository else None
    return None


def _download_note(folder: Path, name: str) -> str | None:
    """`hf download --local-dir` notes the commit, the digest and the time, a line each."""
    with suppress(OSError, ValueError):
        with open(folder / ".cache/huggingface/download" / f"{name}.metadata") as file:
            _, digest, time = file.read(1024).split()
        # The client's own rule: a file that was written later is the user's.
        if (folder / name).stat().st_mtime - 1 <= float(time):
            return digest
    return None


def fails_its_digest(store: Store, name: str, advance: Advance = ignore) -> bool:
    digest = noted_digest(store, name)
    return bool(
        digest and (path := store.path_of(name)) and digest not in file_digests(path, advance)
    )
