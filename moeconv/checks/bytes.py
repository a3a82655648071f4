"""Undoing the layout gives the source's bytes, and the padding is what it should be."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import xxhash

from moeconv.checkpoint.model import Model
from moeconv.checkpoint.small_files import is_read_by_engines
from moeconv.checks.report import Failure
from moeconv.checks.scope import ExpertGroup
from moeconv.convert.copies import Copy, stream
from moeconv.convert.slicing import RankSlice
from moeconv.errors import CheckFailed
from moeconv.io.arrays import contiguous
from moeconv.io.dtypes import from_float32
from moeconv.io.header import Entry
from moeconv.io.store import Store, read_whole
from moeconv.runtime.processes import run_in_parallel
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit
from moeconv.shards.manifest import COMMON, ORIGIN, ORIGIN_FILES
from moeconv.shards.output import Output, StoredLayer
from moeconv.targets.rank_tensors import RankTensors
from moeconv.targets.target import stored_name


def compare_bytes(
    output: Output, groups: list[ExpertGroup], model: Model | None, workers: int | None
) -> list[Failure]:
    """These experts; and, given the model, every tensor that was only copied."""
    units = (copied_units(output, model) if model else []) + expert_units(output, groups)
    return [failure for found in run_in_parallel("Bytes", units, workers) for failure in found]


def expert_units(output: Output, groups: list[ExpertGroup]) -> list[Unit[list[Failure]]]:
    """Each holds only its own layers: a unit is pickled, and an output's tables are long."""
    return [
        Unit(partial(_check_group, {r: output.layer(r, g.prefix) for r in g.ranks}, g), g.nbytes)
        for g in groups
    ]


def _check_group(
    stored: dict[int, StoredLayer], group: ExpertGroup, advance: Advance
) -> list[Failure]:
    sharder = group.sharder
    failures: dict[tuple[int, str], Failure] = {}

    def fail(rank: int, name: str, expert: int | None = None) -> None:
        message = f"{name} differs from what the source gives."
        failures.setdefault((rank, name), Failure("bytes", message, group.prefix, rank, expert))

    for rank, layer in stored.items():
        if layer.tensors.input_scales != sharder.tensors.input_scales:
            fail(rank, "The manifest's input_scales")
        for name, value in sharder.tensors.layer_scalars().items():
            if layer.read(group.experts, [name])[name] != value:
                fail(rank, name)
    for ranks in sharder.parallel.adjacent_ranks(group.ranks):
        for rank_slice in sharder.rank_slices(ranks, group.experts):
            for _ in sharder.adjust(rank_slice):
                pass
            for name, index in _differences(
                sharder.tensors, stored[rank_slice.rank], rank_slice, advance
            ):
                fail(rank_slice.rank, name, rank_slice.experts[index])
    return list(failures.values())


def _differences(
    tensors: RankTensors, layer: StoredLayer, rank_slice: RankSlice, advance: Advance
) -> list[tuple[str, int]]:
    """Each tensor that differs, with the first expert of the batch in which it does."""
    gemm = rank_slice.gemm
    wanted = tensors.expert_scalars(gemm, rank_slice.matrices.global_scale)
    pairs = [
        (name, found, wanted[name])
        for name, found in layer.read(rank_slice.experts, wanted).items()
    ]
    for part, source in tensors.in_kernel_units(gemm, rank_slice.matrices).items():
        name = stored_name(gemm, part)
        found = layer.read(rank_slice.experts, [name])[name]
        pairs.append((name, tensors.undo(gemm, part, found), source))
        if found.nbytes != source.nbytes:  # the layout adds or repeats bytes, which undoing drops
            laid_out = tensors.stored(part).layout.apply(source, source.shape[1:])
            pairs.append((name, found, contiguous(laid_out).reshape(found.shape)))
        advance(found.nbytes)
    return [
        (name, next(i for i in range(len(found)) if not _same(found[i, None], source[i, None])))
        for name, found, source in pairs
        if not _same(found, source)
    ]


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    """Bit for bit, eight bytes at a time where the rows allow."""
    rows = all(x.strides[-1] == x.itemsize and x.shape[-1] * x.itemsize % 8 == 0 for x in (a, b))
    word = "u8" if rows else f"u{a.itemsize}"
    return np.array_equal(a.view(word), b.view(word))


def copied_units(output: Output, model: Model) -> list[Unit[list[Failure]]]:
    """Checks of common/, and of the scalars and biases that origin/ keeps."""
    units = []
    for folder, entries in ((COMMON, model.common), (ORIGIN, model.small_expert_tensors)):
        try:
            held = output.entries(folder)
        except CheckFailed as error:
            units.append(Unit(partial(_fail, str(error)), 0))
            continue
        copies = [_as_recorded(output, entry, held.get(entry.name)) for entry in entries]
        check = partial(_check_copies, model.store, copies, output.store, held, folder)
        units.append(Unit(check, sum(copy.nbytes for copy in copies)))
    return units


def _as_recorded(output: Output, entry: Entry, held: Entry | None) -> Copy:
    """The source's tensor, with the padding that the manifest says it was given."""
    runs = output.manifest.widened.get(entry.name)
    if not (runs and held and entry.nbytes and held.nbytes % runs == entry.nbytes % runs == 0):
        return Copy(entry, entry.shape)
    is_scale = "scale" in entry.name.rpartition(".")[2] and entry.dtype != "F8_E4M3"
    fill = from_float32(np.ones(1, np.float32), entry.dtype).tobytes() if is_scale else b"\0"
    if entry.dtype == "I32" and entry.name.endswith("weight_packed"):
        fill = b"\x88"  # two INT4 zeros
    return Copy(entry, held.shape if held.nbytes >= entry.nbytes else entry.shape, runs, fill)


def _fail(message: str, advance: Advance) -> list[Failure]:
    return [Failure("bytes", message)]


def _check_copies(
    source: Store,
    copies: list[Copy],
    store: Store,
    held: Mapping[str, Entry],
    folder: str,
    advance: Advance,
) -> list[Failure]:
    wrong = differing_copies(source, copies, store, held, advance)
    if folder == COMMON:
        wrong |= set(held) - {copy.entry.name for copy in copies}
    return [
        Failure("bytes", f"{name} in {folder}/ differs from the source.") for name in sorted(wrong)
    ]


def differing_copies(
    source: Store, copies: list[Copy], store: Store, held: Mapping[str, Entry], advance: Advance
) -> set[str]:
    """The copies from `source` that the tensors `held` in `store` are not."""
    wrong = set()
    for copy in copies:
        entry = held.get(copy.entry.name)
        if (
            entry is None
            or (entry.dtype, entry.nbytes) != (copy.entry.dtype, copy.nbytes)
            or (entry.shape != copy.shape and entry.nbytes > 4)
        ):
            wrong.add(copy.entry.name)
    comparable = [copy for copy in copies if copy.entry.name not in wrong]
    offsets = {name: entry.offset for name, entry in held.items()}
    for copy, piece in stream(source, comparable):
        name, found = copy.entry.name, np.empty_like(piece)
        store.read_into(held[name].file, offsets[name], found)
        offsets[name] += len(piece)
        if not _same(found, piece):
            wrong.add(name)
        advance(len(piece))
    return wrong


def other_small_files(output: Output, model: Model) -> list[str]:
    """The files that an engine reads, of which the output and the source have not the same."""
    kept = {name: file for name, file in output.manifest.files.items() if "/" not in name}
    for name, file in output.manifest.files.items():
        if name.startswith(f"{ORIGIN_FILES}/"):
            kept.pop(name.rpartition("/")[2].lower(), None)  # the output's own form of a config
            kept[name.rpartition("/")[2]] = file
    ours = {name: file.xxh3_128 for name, file in kept.items() if is_read_by_engines(name)}
    theirs = {
        name: xxhash.xxh3_128_hexdigest(read_whole(model.store, name))
        for name in filter(is_read_by_engines, model.small_files)
    }
    return [name for name in theirs | ours if theirs.get(name) != ours.get(name)]
