"""Files against their records: the one check of sizes and checksums."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from moeconv.io.writer import FileRecord, checksum
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.stores.store import FileStore


def check_files(
    store: FileStore, files: Mapping[str, FileRecord], workers: int | None, hashed: bool = True
) -> dict[str, str]:
    """How each damaged file differs from its record. Files are fetched to be hashed."""
    found = {name: _size_damage(store, name, record) for name, record in files.items()}
    if hashed and (whole := [name for name, damage in found.items() if not damage]):
        store.fetch(whole, partial(matches, files))
        units = [Unit(partial(_damage, store, n, files[n]), files[n].bytes) for n in whole]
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
    found = checksum(store.path_of(name), advance, record.blocks.bytes if record.blocks else 0)
    if found != record:
        return f"{name} does not match its checksum."
    if found.blocks != record.blocks:
        return f"{name} is sound, but the manifest's checksums of its blocks are not."
    return None
