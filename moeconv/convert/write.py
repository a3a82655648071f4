"""The files of an output, and the units of work that write them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import attrgetter

import numpy as np

from moeconv.convert.assembled import AssembledCheckpoint
from moeconv.convert.copies import Copy, joined, stream, without_nans
from moeconv.convert.gather import plan_gathers
from moeconv.convert.planning import Plan
from moeconv.convert.slicing import LayerSharder
from moeconv.errors import Refusal
from moeconv.experts import ceil_div
from moeconv.io.arrays import CHUNK
from moeconv.io.blocks import BlockHasher, block_size
from moeconv.io.descriptors import files_kept_open
from moeconv.io.dtypes import BITS
from moeconv.io.header import Entry, Inventory, build_header, file_size
from moeconv.io.jsonfile import dump
from moeconv.io.store import Store, read_whole
from moeconv.io.writer import LARGEST_FILE, FileRecord, pack
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.shards.changes import Ledger
from moeconv.shards.layer_files import file_names, file_numbers
from moeconv.shards.manifest import (
    COMMON,
    ORIGIN,
    ORIGIN_FILES,
    ORIGIN_HEADERS,
    Manifest,
    is_output_file,
)
from moeconv.shards.output_dir import OutputDir
from moeconv.targets.target import stored_name
from moeconv.transforms.transform import Loss
from moeconv.transforms.zero_matrix import ZERO_MATRIX

_COMMON_FILE_BYTES = 2 * 10**9  # small enough to be written side by side
_DATA = "data"  # the one section of a file whose tensors come in order
_RANKS_AT_ONCE = 32  # in one unit, which keeps a file open for each


@dataclass(frozen=True)
class SharedFile:
    """A file that every rank has."""

    nbytes: int
    write: Callable[[OutputDir, Advance], object]


def shared_files(plan: Plan) -> dict[str, SharedFile]:
    model, store = plan.model, plan.model.store
    files: dict[str, SharedFile] = {}
    for name, config in plan.config.files.items():
        data = dump(config)
        files[name] = SharedFile(len(data), partial(_write_bytes, name, data))
    for name, source in _verbatim_files(plan).items():
        files[name] = SharedFile(store.size(source) or 0, partial(_write_file, name, store, source))
    grown = {copy.entry.name: copy for copy in plan.common if copy.resized}

    for stem, entries in (
        (f"{COMMON}/{model.config.weights_stem}", model.common),
        (f"{ORIGIN}/scalars", model.small_expert_tensors),
    ):
        # Wide dtypes first, so that every tensor is aligned.
        ordered = sorted(sorted(entries, key=attrgetter("name")), key=lambda e: -BITS[e.dtype])
        inventory = ((e.name, (e.dtype, grown.get(e.name, e).shape)) for e in ordered)
        rest = iter(ordered)
        for number, tensors in enumerate(pack(inventory, _COMMON_FILE_BYTES), 1):
            name = f"{stem}-{number:05}.safetensors"
            write = partial(_write_entries, name, store, [*islice(rest, len(tensors))], grown)
            files[name] = SharedFile(file_size(tensors), write)
    headers = model.weights.headers
    files[ORIGIN_HEADERS] = SharedFile(
        file_size(_blob_inventory(headers)), partial(_write_headers, headers)
    )
    return files


def _verbatim_files(plan: Plan) -> dict[str, str]:
    """The source's small files, by their names in the output."""
    model, files = plan.model, {}
    for name in (*model.small_files, *filter(None, [model.weights.index])):
        # These describe the source, not the shards: an engine or a reader would be misled.
        aside = name.lower() in (*plan.config.files, "readme.md") or name == model.weights.index
        files[f"{ORIGIN_FILES}/{name}" if aside or not is_output_file(name) else name] = name
    return files


def _blob_inventory(blobs: dict[str, bytes]) -> Inventory:
    return {key: ("U8", (len(blob),)) for key, blob in blobs.items()}


def write_checkpoint(
    checkpoint: AssembledCheckpoint, output_dir: OutputDir, description: str, workers: int | None
) -> dict[str, FileRecord]:
    """Write out a checkpoint's files, or compare them with those that are there."""
    units = {
        name: Unit(partial(output_dir.write_bytes, name, data), len(data))
        for name, data in checkpoint.small_files.items()
    }
    for name, entries in checkpoint.files.items():
        copies, header = [Copy(entry, entry.shape) for entry in entries], checkpoint.headers[name]
        write = partial(_write_copies, name, checkpoint, copies, output_dir, header=header)
        units[name] = Unit(write, checkpoint.size(name) or 0)
    records = run_on_threads(description, list(units.values()), workers)
    return dict(sorted(zip(units, records, strict=True)))


def _write_bytes(name: str, data: bytes, output_dir: OutputDir, advance: Advance) -> FileRecord:
    return output_dir.write_bytes(name, data, advance)


def _write_file(
    name: str, store: Store, source: str, output_dir: OutputDir, advance: Advance
) -> FileRecord:
    return output_dir.write_bytes(name, read_whole(store, source), advance)


def _write_entries(
    name: str,
    store: Store,
    entries: list[Entry],
    grown: dict[str, Copy],
    output_dir: OutputDir,
    advance: Advance,
) -> FileRecord:
    copies = [grown.get(entry.name) or Copy(entry, entry.shape) for entry in entries]
    return _write_copies(name, store, copies, output_dir, advance)


@files_kept_open()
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
        for piece in joined(piece for _, piece in without_nans(stream(store, copies))):
            writer.append_bytes(_DATA, piece)
        return output_dir.commit(writer, name)


def _write_headers(headers: dict[str, bytes], output_dir: OutputDir, advance: Advance) -> None:
    with output_dir.writer(ORIGIN_HEADERS, _blob_inventory(headers), advance) as writer:
        for file, header in headers.items():
            writer.append(file, np.frombuffer(header, np.uint8))
        output_dir.commit(writer, ORIGIN_HEADERS)


RankFiles = dict[int, dict[str, Inventory]]  # by rank: each file's tensors, for one layer


def rank_files(manifest: Manifest, ranks: list[int]) -> Iterator[tuple[str, RankFiles]]:
    """Each layer's files: one on each rank, or more if that would be too large."""
    for prefix, number in file_numbers(manifest).items():
        spec, files = manifest.layers[prefix], {}
        for rank in ranks:
            inventory = manifest.rank_tensors(prefix).inventory(
                len(manifest.parallel.experts(rank, spec))
            )
            parts = pack(
                ((f"{prefix}.{name}", tensor) for name, tensor in inventory.items()), LARGEST_FILE
            )
            files[rank] = dict(zip(file_names(rank, number), parts, strict=False))
        yield prefix, files


def balanced(runs: list[tuple[str, list[int]]], workers: int) -> Iterator[tuple[str, list[int]]]:
    """Layers' runs of ranks, as units. A last round that would leave workers idle is split.

    The others stay whole, as each unit reads all of down.
    """
    left_over = len(runs) % workers
    for number, (prefix, ranks) in enumerate(runs):
        pieces = workers // left_over if number >= len(runs) - left_over else 1
        size = min(ceil_div(len(ranks), pieces), _RANKS_AT_ONCE)
        yield from ((prefix, ranks[start : start + size]) for start in range(0, len(ranks), size))


@files_kept_open()
def write_layer(
    sharder: LayerSharder,
    files: RankFiles,
    forbidden: dict[str, str],
    output_dir: OutputDir,
    advance: Advance,
) -> None:
    """One layer for neighbouring ranks. `forbidden` has the refusal for each lossy transform."""
    prefix, ranks = sharder.source.prefix, list(files)
    experts = sharder.parallel.experts(ranks[0], sharder.spec)
    ledger, scratch = Ledger(prefix, sharder.source.format), np.empty(CHUNK, np.uint8)
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(output_dir.writer(name, tensors, advance))
            for rank in ranks
            for name, tensors in files[rank].items()
        }
        if sharder.parallel.moe_tp == 1 or sharder.parallel.ep > 1:  # it may serve another EP size
            for name, tensors in (item for rank in ranks for item in files[rank].items()):
                writers[name].blocks = BlockHasher(block_size(file_size(tensors), len(experts)))

        holders = {
            (rank, tensor): writers[name]
            for rank in ranks
            for name, tensors in files[rank].items()
            for tensor in tensors
        }

        def append(rank: int, arrays: dict[str, np.ndarray]) -> None:
            for name, view in arrays.items():
                holders[rank, f"{prefix}.{name}"].append(f"{prefix}.{name}", view, scratch)

        gathers = plan_gathers(sharder, ranks, experts)
        for gather in gathers:
            tensor = f"{prefix}.{stored_name(gather.gemm, 'codes')}"
            writes = {rank: holders[rank, tensor].append_bytes for rank in ranks}
            for rank, piece in gather.pieces(experts):
                writes[rank](tensor, piece)
        for rank_slice in sharder.rank_slices(ranks, experts, codes=not gathers):
            roles = rank_slice.gemm.roles
            all_zero = sharder.scalars.all_zero[rank_slice.gemm][rank_slice.experts]
            for index, role in np.argwhere(all_zero).tolist():
                ledger.add(
                    rank_slice.rank, ZERO_MATRIX, roles[role], rank_slice.experts[index], Loss()
                )
            for step, index, role, loss in sharder.adjust(rank_slice):
                if step.name in forbidden:
                    raise Refusal(
                        f"{prefix}, expert {rank_slice.experts[index]}: {forbidden[step.name]}"
                    )
                ledger.add(rank_slice.rank, step, roles[role], rank_slice.experts[index], loss)
            try:
                laid_out = sharder.tensors.lay_out(rank_slice.gemm, rank_slice.matrices)
            except Refusal as error:  # which knows no names
                raise Refusal(f"{prefix}, {' and '.join(roles)}: {error}") from None
            append(rank_slice.rank, laid_out)
            del rank_slice, laid_out  # they hold the last GEMM's arrays while the next is read
        for rank in ranks:
            append(rank, sharder.tensors.layer_scalars())
            for number, name in enumerate(files[rank]):
                output_dir.commit(writers[name], name, [] if number else ledger.changes(rank))
