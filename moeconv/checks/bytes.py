"""Undoing the layout gives the source's bytes, and the padding is what it should be."""

from functools import partial

import numpy as np
import xxhash

from moeconv.arrays import contiguous
from moeconv.checkpoint.config import CONFIG, INTERMEDIATE_KEYS, Config
from moeconv.checkpoint.copies import Copy, stream
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.store import Store, read_whole
from moeconv.checkpoint.widening import widen
from moeconv.checks.report import Failure
from moeconv.checks.subject import Group
from moeconv.cutting import Share
from moeconv.errors import CheckFailed
from moeconv.kernels.target import stored_name
from moeconv.kernels.tensors import RankTensors
from moeconv.progress import Advance
from moeconv.shards.manifest import COMMON, ORIGIN, ORIGIN_FILES
from moeconv.shards.output import Output, StoredLayer
from moeconv.workers import Unit


def expert_units(output: Output, groups: list[Group]) -> list[Unit[list[Failure]]]:
    return [Unit(partial(_check_group, output, group), group.nbytes) for group in groups]


def _check_group(output: Output, group: Group, advance: Advance) -> list[Failure]:
    cut = group.cut
    failures: dict[tuple[int, str], Failure] = {}

    def fail(rank: int, name: str, expert: int | None = None) -> None:
        message = f"{name} differs from what the source gives."
        failures.setdefault((rank, name), Failure("bytes", message, group.prefix, rank, expert))

    stored = {rank: output.layer(rank, group.prefix) for rank in group.ranks}
    for rank, layer in stored.items():
        if layer.tensors != cut.tensors:
            fail(rank, "The manifest's input_scales")
        for name, value in cut.tensors.layer_scalars().items():
            if layer.read(group.experts, [name])[name] != value:
                fail(rank, name)
    for ranks in cut.degree.neighbours(group.ranks):
        for share in cut.shares(ranks, group.experts):
            for _ in cut.adjust(share):
                pass
            for name, index in _differences(cut.tensors, stored[share.rank], share, advance):
                fail(share.rank, name, share.experts[index])
    return list(failures.values())


def _differences(
    tensors: RankTensors, layer: StoredLayer, share: Share, advance: Advance
) -> list[tuple[str, int]]:
    """Each tensor that differs, with the first expert of the batch in which it does."""
    gemm = share.gemm
    wanted = tensors.expert_scalars(gemm, share.matrices.global_scale)
    pairs = [
        (name, found, wanted[name]) for name, found in layer.read(share.experts, wanted).items()
    ]
    for part, source in tensors.in_kernel_units(gemm, share.matrices).items():
        name = stored_name(gemm, part)
        found = layer.read(share.experts, [name])[name]
        pairs.append((name, tensors.undo(gemm, part, found), source))
        if found.nbytes != source.nbytes:  # the layout adds or repeats bytes, which undoing drops
            laid_out = tensors.target.stored(part).layout.apply(source, source.shape[1:])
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
    size = next(iter(model.layers.values())).intermediate
    if output.manifest.widened and CONFIG in output.manifest.files:
        size = Config.read(output.store).integer(*INTERMEDIATE_KEYS) or size
    kept = [Copy(entry, entry.shape) for entry in model.small_expert_tensors]
    batches = {COMMON: widen(model, model.common, size), ORIGIN: kept}
    return [
        Unit(
            partial(_check_copies, output, model.store, folder, copies),
            sum(c.nbytes for c in copies),
        )
        for folder, copies in batches.items()
    ]


def _check_copies(
    output: Output, store: Store, folder: str, copies: list[Copy], advance: Advance
) -> list[Failure]:
    try:
        held = output.entries(folder)
    except CheckFailed as error:
        return [Failure("bytes", str(error))]
    wrong = set(held) - {copy.entry.name for copy in copies} if folder == COMMON else set()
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
    for copy, piece in stream(store, comparable):
        name, found = copy.entry.name, np.empty_like(piece)
        output.store.read_into(held[name].file, offsets[name], found)
        offsets[name] += len(piece)
        if not _same(found, piece):
            wrong.add(name)
        advance(len(piece))
    return [
        Failure("bytes", f"{name} in {folder}/ differs from the source.") for name in sorted(wrong)
    ]


def other_small_files(output: Output, model: Model) -> list[str]:
    """The source's configs and other small files of which the output has no true copy."""
    files, other = output.manifest.files, []
    for name in (*model.small_files, *filter(None, [model.weights.index])):
        kept = files.get(f"{ORIGIN_FILES}/{name}") or files.get(name)
        data = read_whole(model.store, name)
        if not kept or kept.xxh3_128 != xxhash.xxh3_128_hexdigest(data):
            other.append(name)
    return other
