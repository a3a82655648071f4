"""The codes of a GEMM, from the source to the ranks' files a band at a time, in cache.

The plan comes from the target's own layout chain. Applied to an array that is never filled, the
chain gives a strided view, and its strides say where each run of the output lies in the source.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from moeconv.checkpoint.layer import TensorGroup
from moeconv.checkpoint.matrices import window_of
from moeconv.convert.slicing import LayerSharder
from moeconv.experts import DOWN, Gemm
from moeconv.io.arrays import chunks, item_offsets
from moeconv.io.store import read_ahead

BAND_BYTES = 2**21
LEAST_BYTES = 2**17  # of an expert on a rank: smaller ones are quicker in batches
_SHORTEST_RUN = 16  # bytes
_MOST_RUNS = 2**20  # in an expert: bounds the plan's memory
_PADDING = -1


@dataclass(frozen=True)
class _Piece:
    """Consecutive runs of a rank's file, and where each lies in the source."""

    rank: int
    tensor: np.ndarray  # the number of its tensor group, or _PADDING
    row: np.ndarray
    column: np.ndarray  # in runs


@dataclass(frozen=True)
class _Band:
    reads: list[tuple[TensorGroup, int, np.ndarray]]  # from this offset in an expert, into there
    takes: list[tuple[int, np.ndarray]]  # for this rank, these runs


@dataclass(frozen=True)
class Gather:
    sharder: LayerSharder
    gemm: Gemm
    bands: list[_Band]
    runs: np.ndarray  # the band in hand; its first run is padding
    room: np.ndarray

    def pieces(self, experts: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Each rank's bytes of these experts, in order. They last until the next are asked for."""
        room = self.room.view(np.uint8)
        for expert, following in zip_longest(experts, experts[1:]):
            for band in self.bands:
                self._read(band, expert, following)
                for rank, index in band.takes:
                    taken = self.runs.take(index, out=self.room[: len(index)], mode="clip")
                    yield rank, room[: taken.nbytes]

    def _read(self, band: _Band, expert: int, following: int | None) -> None:
        sharder, valid = self.sharder, self.sharder.source.format.codes.valid
        for group, offset, into in band.reads:
            if following is not None:  # these reads skip about, so the system foresees none
                entry, start = group.locate(following)
                read_ahead(sharder.store, entry.file, start + offset, into.nbytes)
            entry, start = group.locate(expert)
            sharder.store.read_into(entry.file, start + offset, into)
            if valid and not valid(into):  # the plain reader says where
                sharder.reader(self.gemm, 1).read([expert], range(sharder.spec.intermediate))


def plan_gathers(sharder: LayerSharder, ranks: Sequence[int], experts: list[int]) -> list[Gather]:
    """One for each GEMM of neighbouring ranks, or none."""
    suited = all(_is_large_and_in_rows(sharder, gemm) for gemm in sharder.spec.gemms)
    if not suited or not sharder.keeps_codes(ranks, experts):
        return []
    gathers = [found for gemm in sharder.spec.gemms if (found := _plan(sharder, gemm, ranks))]
    return gathers if len(gathers) == len(sharder.spec.gemms) else []


def _is_large_and_in_rows(sharder: LayerSharder, gemm: Gemm) -> bool:
    large = math.prod(sharder.tensors.logical_shape(gemm, "codes")) >= LEAST_BYTES
    return large and all(group.order[2] == 2 for group in sharder.source.find(gemm, "codes"))


def _plan(sharder: LayerSharder, gemm: Gemm, ranks: Sequence[int]) -> Gather | None:
    """None unless the layout only moves long runs of the source's rows."""
    spec, parallel, codes = sharder.spec, sharder.parallel, sharder.source.format.codes
    groups = sharder.source.find(gemm, "codes")
    shape = sharder.tensors.logical_shape(gemm, "codes")
    rows, row_bytes = codes.shape(*gemm.size(spec.hidden, spec.intermediate))
    whole = gemm.size(spec.padded_hidden, parallel.moe_tp * spec.rank_intermediate)
    padded = np.zeros((1, len(gemm.roles), *codes.shape(*whole)), np.uint8)
    layout = sharder.tensors.stored("codes").layout
    windows = {rank: window_of(gemm, codes, parallel.window(rank, spec)) for rank in ranks}
    views = {rank: layout.apply(padded[window], shape) for rank, window in windows.items()}
    first = views[ranks[0]]
    if not np.may_share_memory(first, padded) or first.strides[-1] != 1:
        return None
    run = math.gcd(first.shape[-1], shape[-1], row_bytes)
    if run < _SHORTEST_RUN or len(ranks) * first.nbytes > run * _MOST_RUNS:
        return None

    # Ranks share the rows of down, so each takes its piece of a band before the next is read.
    size = max(BAND_BYTES // (parallel.moe_tp if gemm == DOWN else 2), LEAST_BYTES)
    cut = [(n, rank, view) for rank in ranks for n, view in enumerate(chunks(views[rank], size))]
    places, pieces = _places(groups, gemm, rows, padded.shape[2]), []
    for _, rank, view in sorted(cut, key=lambda each: each[0] * (gemm == DOWN)):
        row, column = np.divmod(item_offsets(view, padded, run), padded.shape[-1] // run)
        tensor = np.where(column < row_bytes // run, places[0, row], _PADDING)
        pieces.append(_Piece(rank, tensor, places[1, row], column))

    banded = list(_banded(pieces, len(groups), BAND_BYTES // row_bytes))
    height = max(sum(map(len, spans)) for spans, _ in banded)
    buffer = np.full(run + height * row_bytes, codes.pad, np.uint8)
    bands = [_band(groups, spans, own, buffer, run, row_bytes) for spans, own in banded]
    room = np.empty(max(len(piece.row) for piece in pieces), f"V{run}")
    return Gather(sharder, gemm, bands, buffer.view(room.dtype), room)


def _places(groups: Sequence[TensorGroup], gemm: Gemm, rows: int, padded_rows: int) -> np.ndarray:
    """[2, roles * padded rows]: which tensor holds each row, and as which of its own rows."""
    places = np.full((2, len(gemm.roles), padded_rows), _PADDING)
    for number, group in enumerate(groups):
        tensor, row = (p[group.roles_in(gemm), :rows].transpose(group.order[:2]) for p in places)
        tensor[...], row[...] = number, np.arange(row.size).reshape(row.shape)
    return places.reshape(2, -1)


def _banded(
    pieces: Iterable[_Piece], tensors: int, most_rows: int
) -> Iterator[tuple[list[range], list[_Piece]]]:
    """Consecutive pieces that one band serves, with the rows of each tensor that it holds."""
    spans, held = [range(0)] * tensors, list[_Piece]()
    for piece in pieces:
        rows = (piece.row[piece.tensor == number] for number in range(tensors))
        own = [range(each.min(), each.max() + 1) if each.size else range(0) for each in rows]
        joined = [*map(_covering, spans, own)]
        if held and sum(map(len, joined)) > max(most_rows, sum(map(len, spans))):
            yield spans, held
            joined, held = own, []
        spans, held = joined, [*held, piece]
    yield spans, held


def _covering(a: range, b: range) -> range:
    return range(min(a.start, b.start), max(a.stop, b.stop)) if a and b else a or b


def _band(
    groups: Sequence[TensorGroup],
    spans: Sequence[range],
    pieces: Sequence[_Piece],
    buffer: np.ndarray,
    run: int,
    row_bytes: int,
) -> _Band:
    """The tensors' rows lie one after another in `buffer`, after its run of padding."""
    band = _Band([], [(piece.rank, np.zeros_like(piece.row)) for piece in pieces])
    start = run
    for number, (group, span) in enumerate(zip(groups, spans, strict=True)):
        for piece, (_, index) in zip(pieces, band.takes, strict=True):
            offsets = (start + (piece.row - span.start) * row_bytes) // run + piece.column
            np.copyto(index, offsets, where=piece.tensor == number)
        if size := len(span) * row_bytes:
            band.reads.append((group, span.start * row_bytes, buffer[start : start + size]))
            start += size
    return band
