"""Writing out the checkpoint that shards were made of."""

from functools import partial
from pathlib import Path

from moeconv.convert.shard_store import ShardStore
from moeconv.convert.write import write_checkpoint
from moeconv.errors import CheckFailed
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.shards.bucket_checkpoint import FILES_AT_ONCE
from moeconv.shards.bucket_output import identity_of
from moeconv.shards.new_checkpoint import (
    clear_unfinished,
    files_at,
    new_checkpoint,
    require_plain_names,
)
from moeconv.stores.store import TRANSFERS, Store, read, read_pieces


def write_merged(source: ShardStore, place: Path | str, workers: int | None) -> int:
    """Returns the bytes written: none if these files are there, which are then compared."""
    sizes = source.sizes()
    require_plain_names(list(sizes))
    clear_unfinished(place)
    readers = workers or (TRANSFERS if source.streamed else None)
    held = files_at(place)
    if held and any(_starts_with(held, name, header) for name, header in source.headers.items()):
        if others := [name for name, size in sizes.items() if held.size(name) != size]:
            raise _not_these(held, others[0])
        units = [Unit(partial(_compare, source, held, name), size) for name, size in sizes.items()]
        run_on_threads("Comparing", units, readers)
        return 0
    writers = readers if isinstance(place, Path) else workers or FILES_AT_ONCE
    with new_checkpoint(place, sizes, identity_of(source.output.manifest), source) as output_dir:
        write_checkpoint(source, output_dir, "Merging", writers)
    return sum(sizes.values())


def _starts_with(store: Store, name: str, header: bytes) -> bool:
    return (store.size(name) or 0) >= len(header) and read(store, name, 0, len(header)) == header


def _compare(source: Store, held: Store, name: str, advance: Advance) -> None:
    offset = 0
    for piece in read_pieces(held, name):
        if piece != read(source, name, offset, len(piece)):
            raise _not_these(held, name)
        offset += len(piece)
        advance(len(piece))


def _not_these(held: Store, name: str) -> CheckFailed:
    return CheckFailed(
        f"{held.label}/{name} is not what these shards give: it is missing, damaged, or another "
        "model's.",
        "Give -o a new or empty folder.",
        code="other_conversion",
    )
