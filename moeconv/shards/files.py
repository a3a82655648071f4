"""Files against their records: the one check of sizes and checksums."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import xxhash

from moeconv.errors import CheckFailed
from moeconv.io.writer import FileRecord, checksum, record_of
from moeconv.runtime.progress import Advance, ignore
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.stores.store import TRANSFERS, FileStore, Folder, read_pieces


def check_files(
    store: FileStore, files: Mapping[str, FileRecord], workers: int | None, hashed: bool = True
) -> dict[str, str]:
    """How each damaged file differs from its record. Files are fetched to be hashed."""
    found = {name: _size_damage(store, name, record) for name, record in files.items()}
    if hashed and (whole := [name for name, damage in found.items() if not damage]):
        store.fetch(whole, partial(matches, files))
        units = [Unit(partial(_damage, store, n, files[n]), files[n].bytes) for n in whole]
        workers = workers or (TRANSFERS if store.streamed else None)
        found |= zip(whole, run_on_threads("Checksums", units, workers), strict=True)
    return {name: damage for name, damage in found.items() if damage}


def matches(files: Mapping[str, FileRecord], name: str, path: Path, advance: Advance) -> bool:
    return checksum(path, advance) == files[name]


def _size_damage(store: FileStore, name: str, record: FileRecord) -> str | None:
    size = store.size(name)
    if size is None:
        return f"{name} is missing."
    if size != record.bytes:
        return f"{name} has {size:,} bytes; {record.bytes:,} were written."
    return None


def _damage(store: FileStore, name: str, record: FileRecord, advance: Advance) -> str | None:
    block = record.blocks.bytes if record.blocks else 0
    if path := store.path_of(name):
        found = checksum(path, advance, block)
    else:
        found = record_of(read_pieces(store, name), advance, block)
    if found != record:
        return f"{name} does not match its checksum."
    if found.blocks != record.blocks:
        return f"{name} is sound, but the manifest's checksums of its blocks are not."
    return None


def checked(pieces: Iterable[bytes], name: str, record: FileRecord) -> Iterator[bytes]:
    """The same pieces, which end with an error unless they are that file."""
    digest, size = xxhash.xxh3_128(), 0
    for piece in pieces:
        digest.update(piece)
        size += len(piece)
        yield piece
    if FileRecord(size, digest.hexdigest()) != record:
        raise CheckFailed(
            f"The shards are damaged: {name} does not match its checksum.",
            "Get or make them again.",
            code="damaged_output",
        )


@contextmanager
def passing(store: FileStore, name: str, record: FileRecord) -> Iterator[FileStore]:
    """A store from which to read one whole file, which does not stay on this machine."""
    if store.path or store.streamed:
        yield store
        return
    with TemporaryDirectory(prefix="moeconv-") as scratch:
        copy = store.download(name, Path(scratch), partial(matches, {name: record}), ignore)
        yield Folder(copy.parents[name.count("/")])
