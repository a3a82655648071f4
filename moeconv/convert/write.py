"""The files that every rank has, or those of a whole checkpoint, and writing them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import attrgetter

import numpy as np

from moeconv.convert.assembled import AssembledCheckpoint
from moeconv.convert.copies import Copy, joined, stream, without_nans
from moeconv.convert.draft import Plan
from moeconv.formats.dtypes import BITS
from moeconv.io.blocks import BlockHasher, block_size
from moeconv.io.header import Entries, Entry, Inventory, build_header, file_size
from moeconv.io.writer import FileRecord, pack
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.shards.manifest import (
    COMMON,
    ORIGIN,
    ORIGIN_HEADERS,
)
from moeconv.shards.origin import shadow_name
from moeconv.shards.output_dir import OutputDir
from moeconv.stores.store import Store

_COMMON_FILE_BYTES = 2 * 10**9  # small enough to be written side by side
_DATA = "data"  # the one section of a file whose tensors come in order


@dataclass(frozen=True)
class SharedFile:
    """A tensor file that every rank has."""

    nbytes: int
    write: Callable[[Store, OutputDir, Advance], object]
    sources: frozenset[str]  # the source's files that it is made from
    copied: list[Entry]


def shared_files(plan: Plan) -> dict[str, SharedFile]:
    model = plan.model
    grown = {copy.entry.name: copy for copy in plan.common if copy.resized}
    shadowed = [entry._replace(name=shadow_name(entry)) for entry in model.weights.shadowed]
    files: dict[str, SharedFile] = {}
    for stem, tensors in (
        (f"{COMMON}/{model.config.weights_stem}", model.common),
        (f"{ORIGIN}/scalars", model.small_expert_tensors),
        (f"{ORIGIN}/shadowed", shadowed),
    ):
        for name, entries, size in _packed(stem, tensors, grown):
            sources = frozenset(entry.file for entry in entries)
            write = partial(_write_entries, grown, name, entries)
            files[name] = SharedFile(size, write, sources, entries)
    headers = model.weights.headers
    files[ORIGIN_HEADERS] = SharedFile(
        file_size(_blob_inventory(headers)),
        partial(_write_headers, headers),
        frozenset(headers),
        [],
    )
    return files


def _packed(
    stem: str, entries: list[Entry], grown: dict[str, Copy]
) -> Iterator[tuple[str, Entries, int]]:
    """Each file's name, tensors and size. Wide dtypes come first, so that all are aligned."""
    ordered = sorted(sorted(entries, key=attrgetter("name")), key=lambda e: -BITS[e.dtype])
    inventory = ((e.name, (e.dtype, grown.get(e.name, e).shape)) for e in ordered)
    rest = iter(ordered)
    for number, tensors in enumerate(pack(inventory, _COMMON_FILE_BYTES), 1):
        own = Entries(islice(rest, len(tensors)))
        yield f"{stem}-{number:05}.safetensors", own, file_size(tensors)


def _blob_inventory(blobs: dict[str, bytes]) -> Inventory:
    return {key: ("U8", (len(blob),)) for key, blob in blobs.items()}


def write_checkpoint(
    checkpoint: AssembledCheckpoint, output_dir: OutputDir, description: str, workers: int | None
) -> dict[str, FileRecord]:
    output_dir = output_dir.as_private_as(checkpoint, checkpoint.headers)
    units = {
        name: Unit(partial(file.write, name, output_dir), file.nbytes)
        for name, file in checkpoint.small_files.items()
    }
    for name, entries in checkpoint.files.items():
        copies, header = [Copy(entry, entry.shape) for entry in entries], checkpoint.headers[name]
        write = partial(_write_copies, name, checkpoint, copies, output_dir, header=header)
        units[name] = Unit(write, checkpoint.size(name) or 0)
    records = run_on_threads(description, list(units.values()), workers)
    return dict(sorted(zip(units, records, strict=True)))


def _write_entries(
    grown: dict[str, Copy],
    name: str,
    entries: list[Entry],
    store: Store,
    output_dir: OutputDir,
    advance: Advance,
) -> FileRecord:
    copies = [grown.get(entry.name) or Copy(entry, entry.shape) for entry in entries]
    return _write_copies(name, store, copies, output_dir, advance)


def _write_copies(
    name: str,
    store: Store,
    copies: list[Copy],
    output_dir: OutputDir,
    advance: Advance,
    header: bytes | None = None,
) -> FileRecord:
    header = header or build_header({c.entry.name: (c.entry.dtype, c.shape) for c in copies})
    data = {_DATA: ("U8", (sum(copy.nbytes for copy in copies),))}
    with output_dir.writer(name, data, advance, header) as writer:
        if name.startswith(f"{COMMON}/"):  # a node's ranks each check a share of it
            writer.blocks = BlockHasher(block_size(len(header) + data[_DATA][1][0], 1))
        for piece in joined(piece for _, piece in without_nans(stream(store, copies))):
            writer.append_bytes(_DATA, piece.data)
        return output_dir.commit(writer, name)


def _write_headers(
    headers: dict[str, bytes], store: Store, output_dir: OutputDir, advance: Advance
) -> None:
    with output_dir.writer(ORIGIN_HEADERS, _blob_inventory(headers), advance) as writer:
        for file, header in headers.items():
            writer.append(file, np.frombuffer(header, np.uint8))
        output_dir.commit(writer, ORIGIN_HEADERS)
