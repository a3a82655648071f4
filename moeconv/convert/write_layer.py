"""The ranks' files of each layer, and the units of work that write them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import numpy as np

from moeconv.convert.gather import plan_gathers
from moeconv.convert.resume.source_digest import DigestingStore
from moeconv.convert.slicing import LayerSharder, RankSlice
from moeconv.errors import Refusal
from moeconv.experts import Gemm, ceil_div
from moeconv.io.blocks import BlockHasher, block_size
from moeconv.io.header import Inventory, file_size
from moeconv.io.writer import LARGEST_FILE, pack
from moeconv.layouts.arrays import CHUNK
from moeconv.runtime.progress import Advance
from moeconv.shards.changes import Ledger
from moeconv.shards.layer_files import file_names, file_numbers
from moeconv.shards.manifest import Manifest
from moeconv.shards.output_dir import OutputDir
from moeconv.stores.store import Store
from moeconv.targets.target import stored_name
from moeconv.transforms.transform import Loss
from moeconv.transforms.zero_matrix import ZERO_MATRIX

_RANKS_AT_ONCE = 32  # in one unit, which keeps a file open for each

RankFiles = dict[int, dict[str, Inventory]]  # by rank: each file's tensors, for one layer


def rank_files(manifest: Manifest, ranks: list[int]) -> Iterator[tuple[str, RankFiles]]:
    """Each layer's files: one on each rank, or more if that would be too large."""
    for prefix, number in file_numbers(manifest).items():
        tensors = manifest.rank_tensors(prefix)
        counts = {rank: len(manifest.parallel.experts(rank, tensors.spec)) for rank in ranks}
        parts = {
            count: pack(
                ((f"{prefix}.{n}", t) for n, t in tensors.inventory(count).items()), LARGEST_FILE
            )
            for count in set(counts.values())
        }
        files = {
            rank: dict(zip(file_names(rank, number), parts[count], strict=False))
            for rank, count in counts.items()
        }
        yield prefix, files


def balanced(runs: list[tuple[str, list[int]]], workers: int) -> Iterator[tuple[str, list[int]]]:
    """Layers' runs of ranks, as units. A last round that would leave workers idle is split.

    The others stay whole, as each unit reads all of down.
    """
    left_over = len(runs) % workers
    for number, (prefix, ranks) in enumerate(runs):
        pieces = workers // left_over if number >= len(runs) - left_over else 1
        size = min(ceil_div(len(ranks), pieces), _RANKS_AT_ONCE)
        for start in range(0, len(ranks), size):
            yield prefix, ranks[start : start + size]


def write_batches(
    sharder: LayerSharder,
    batches: list[RankFiles],
    forbidden: dict[str, str],
    store: Store,
    output_dir: OutputDir,
    advance: Advance,
) -> None:
    """One layer, from this view of its source, for several runs of neighbouring ranks."""
    for batch in batches:
        write_layer(replace(sharder, store=store), batch, forbidden, output_dir, advance)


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
    source = DigestingStore(sharder, experts)
    sharder = replace(sharder, store=source)
    ledger, scratch = Ledger(prefix, sharder.source.format), np.empty(CHUNK, np.uint8)
    with closing(source), ExitStack() as stack:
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
        global_scales: dict[tuple[int, Gemm], list[np.ndarray]] = defaultdict(list)
        for rank_slice in sharder.rank_slices(ranks, experts, codes=not gathers):
            rank, gemm = rank_slice.rank, rank_slice.gemm
            if not gathers:
                _transform(sharder, rank_slice, forbidden, ledger)
            with _naming_matrices(prefix, gemm):
                laid_out = sharder.tensors.lay_out_parts(gemm, rank_slice.matrices)
            append(rank, laid_out)
            global_scales[rank, gemm].append(rank_slice.matrices.global_scale)
            del rank_slice, laid_out  # they hold the last GEMM's arrays while the next is read
        for (rank, gemm), batches in global_scales.items():
            with _naming_matrices(prefix, gemm):
                scalars = sharder.tensors.expert_scalars(gemm, np.concatenate(batches))
            append(rank, scalars)
        made_from = source.finish()
        for rank in ranks:
            append(rank, sharder.tensors.layer_scalars())
            for number, name in enumerate(files[rank]):
                changes = [] if number else ledger.changes(rank)
                output_dir.commit(writers[name], name, changes, made_from)


def _transform(
    sharder: LayerSharder, rank_slice: RankSlice, forbidden: dict[str, str], ledger: Ledger
) -> None:
    """Change the values that the target cannot take, and record each change."""
    rank, roles, experts = rank_slice.rank, rank_slice.gemm.roles, rank_slice.experts
    for index, role in np.argwhere(sharder.scalars.all_zero[rank_slice.gemm][experts]).tolist():
        ledger.add(rank, ZERO_MATRIX, roles[role], experts[index], Loss())
    for step, index, role, loss in sharder.adjust(rank_slice):
        if step.name in forbidden:
            prefix = sharder.source.prefix
            raise Refusal(
                f"{prefix}, expert {experts[index]}: {forbidden[step.name]}", code="needs_lossy"
            )
        ledger.add(rank, step, roles[role], experts[index], loss)


@contextmanager
def _naming_matrices(prefix: str, gemm: Gemm) -> Iterator[None]:
    """A layout's or an epilogue's refusal knows no names."""
    try:
        yield
    except Refusal as error:
        raise Refusal(
            f"{prefix}, {' and '.join(gemm.roles)}: {error.cause}", error.remedy, code=error.code
        ) from None
