"""Writing out the checkpoint that shards were made of."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from moeconv.convert.shard_store import ShardStore
from moeconv.convert.write import write_checkpoint
from moeconv.errors import CheckFailed
from moeconv.io.space import require_space
from moeconv.io.writer import FileRecord, record_of
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.shards.bucket_checkpoint import FILES_AT_ONCE, bucket_checkpoint, finished_checkpoint
from moeconv.shards.bucket_output import identity_of
from moeconv.shards.files import check_files
from moeconv.shards.new_checkpoint import clear_unfinished, new_checkpoint, require_plain_names
from moeconv.shards.output_dir import OutputDir
from moeconv.stores.store import FileDiffers, Folder, file_holds, read_pieces


def write_merged(source: ShardStore, folder: Path, workers: int | None) -> int:
    """Returns the bytes written: none if the folder holds these files, which are then compared."""
    sizes = {name: source.size(name) or 0 for name in (*source.small_files, *source.headers)}
    require_plain_names(list(sizes))
    clear_unfinished(folder)
    if _is_begun(folder, source.headers):
        _compare(source, sizes, folder, workers)
        return 0
    with new_checkpoint(folder, list(sizes)) as output_dir:
        require_space(folder, written := sum(sizes.values()))
        write_checkpoint(source, output_dir, "Merging", workers)
    return written


def merge_to_bucket(source: ShardStore, url: str, workers: int | None) -> int:
    """The same for a prefix. Scratch space holds one file for each worker."""
    sizes = {name: source.size(name) or 0 for name in (*source.small_files, *source.headers)}
    held = finished_checkpoint(url)
    if held and any(held.size(name) == sizes[name] for name in source.headers):
        ours = [Unit(partial(_record, source, name), size) for name, size in sizes.items()]
        records = dict(zip(sizes, run_on_threads("Comparing", ours, workers), strict=True))
        if damage := check_files(held, records, workers):
            raise _not_these(f"{url}/{min(damage)}")
        return 0
    identity = identity_of(source.output.manifest)
    with bucket_checkpoint(url, list(sizes), identity, source) as output_dir:
        write_checkpoint(source, output_dir, "Merging", workers or FILES_AT_ONCE)
    return sum(sizes.values())


def _record(source: ShardStore, name: str, advance: Advance) -> FileRecord:
    def pieces() -> Iterator[bytes]:
        for piece in read_pieces(source, name):
            advance(len(piece))
            yield piece

    return record_of(pieces())


def _is_begun(folder: Path, headers: dict[str, bytes]) -> bool:
    """Whether the folder holds any of these weight files, by its header."""
    return any(
        Folder(folder).size(file) and file_holds(folder / file, 0, np.frombuffer(header, np.uint8))
        for file, header in headers.items()
    )


def _compare(source: ShardStore, sizes: dict[str, int], folder: Path, workers: int | None) -> None:
    try:
        if others := [name for name, size in sizes.items() if Folder(folder).size(name) != size]:
            raise FileDiffers(folder / others[0])
        with TemporaryDirectory() as work:  # the folder may be read-only
            comparer = OutputDir(folder, Path(work), comparing=True)
            write_checkpoint(source, comparer, "Comparing", workers)
    except FileDiffers as error:
        raise _not_these(error.path) from None


def _not_these(file: Path | str) -> CheckFailed:
    return CheckFailed(
        f"{file} is not what these shards give: it is missing, damaged, or another model's.",
        "Give -o a new or empty folder.",
        code="other_conversion",
    )
