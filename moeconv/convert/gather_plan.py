"""Where each run of a rank's codes lies in the source, in bands that fit in cache.

The plan comes from the target's own layout chain. Applied to an array that is never filled, the
chain gives a strided view, and its strides say where each run of the output lies in the source.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moeconv.checkpoint.experts.matrices import window_of
from moeconv.convert.slicing import LayerSharder
from moeconv.experts import DOWN, Gemm, Shape
from moeconv.layouts.arrays import chunks, item_offsets

BAND_BYTES = 640 * 2**10  # with its gathered copy, it fits in a core's own cache
LEAST_BYTES = 2**17  # of an expert on a rank: smaller ones are quicker in batches
_SHORTEST_RUN = 16  # bytes
_MOST_RUNS = 2**20  # in an expert: bounds the plan's memory
_PADDING = -1


class _View(NamedTuple):
    """Of one expert's [roles, rows, bytes], padded for all ranks together."""

    shape: Shape
    offset: int
    strides: Shape


class _Geometry(NamedTuple):
    """All that a plan depends on. Most layers of a model have the same."""

    gemm: Gemm
    source: Shape  # [rows, bytes] of a role
    padded: Shape  # the same, for all ranks together
    views: tuple[tuple[int, _View], ...]  # by rank
    tensors: tuple[tuple[range, Shape], ...]  # the roles in each source tensor, and its axes' order
    run: int
    piece_bytes: int
    band_bytes: int


@dataclass(frozen=True)
class Band:
    reads: list[tuple[int, int, slice]]  # of this tensor, from this offset, to there in the buffer
    takes: list[tuple[int, np.ndarray]]  # for this rank, these runs of the buffer


@dataclass(frozen=True)
class GatherPlan:
    run: int  # bytes; the buffer's first run is padding
    bands: list[Band]
    spans: list[range]  # the bytes that they read of each tensor


@dataclass(frozen=True)
class _Piece:
    """Consecutive runs of a rank's file, and where each lies in the source."""

    rank: int
    tensor: np.ndarray  # its number, or _PADDING
    row: np.ndarray
    column: np.ndarray  # in runs


def plan_gather(sharder: LayerSharder, gemm: Gemm, ranks: Sequence[int]) -> GatherPlan | None:
    """None unless the layout only moves long runs of the source's rows."""
    spec, parallel, codes = sharder.spec, sharder.parallel, sharder.source.format.codes
    shape = sharder.tensors.logical_shape(gemm, "codes")
    source = codes.shape(*gemm.size(spec.hidden, spec.intermediate))
    padded = codes.shape(*gemm.size(spec.padded_hidden, parallel.moe_tp * spec.rank_intermediate))
    expert, views = np.empty((1, len(gemm.roles), *padded), np.uint8), []
    for rank in ranks:
        window = window_of(gemm, codes, parallel.window(rank, spec))
        view = sharder.tensors.stored("codes").layout.apply(expert[window], shape)
        if not np.may_share_memory(view, expert) or view.strides[-1] != 1:
            return None
        views.append((rank, _View(view.shape, view.ctypes.data - expert.ctypes.data, view.strides)))
    run = math.gcd(view.shape[-1], shape[-1], source[1])
    if run < _SHORTEST_RUN or len(ranks) * view.nbytes > run * _MOST_RUNS:
        return None
    roles, groups = range(len(gemm.roles)), sharder.source.find(gemm, "codes")
    tensors = tuple((roles[group.roles_in(gemm)], group.order) for group in groups)
    # Ranks share the rows of down, so each takes its piece of a band before the next is read.
    piece = max(BAND_BYTES // (parallel.moe_tp if gemm == DOWN else 1), LEAST_BYTES)
    return _plan(_Geometry(gemm, source, padded, tuple(views), tensors, run, piece, BAND_BYTES))


@functools.lru_cache(4)
def _plan(geometry: _Geometry) -> GatherPlan:
    gemm, run, row_bytes = geometry.gemm, geometry.run, geometry.source[1]
    expert = np.empty((len(gemm.roles), *geometry.padded), np.uint8)
    cut = [
        (n, rank, piece)
        for rank, (shape, offset, strides) in geometry.views
        for view in [np.ndarray(shape, np.uint8, expert.data, offset, strides)]
        for n, piece in enumerate(chunks(view, geometry.piece_bytes))
    ]
    places, pieces = _places(geometry), []
    if gemm == DOWN:
        cut.sort(key=lambda each: each[0])
    for _, rank, view in cut:
        row, column = np.divmod(item_offsets(view, expert, run), expert.shape[-1] // run)
        tensor = np.where(column < row_bytes // run, places[0, row], _PADDING)
        pieces.append(_Piece(rank, tensor, places[1, row], column))
    banded = [*_banded(pieces, len(geometry.tensors), geometry.band_bytes // row_bytes)]
    of_tensors = zip(*(spans for spans, _ in banded), strict=True)
    rows = (functools.reduce(_covering, spans) for spans in of_tensors)
    return GatherPlan(
        run,
        [_band(spans, own, run, row_bytes) for spans, own in banded],
        [range(each.start * row_bytes, each.stop * row_bytes) for each in rows],
    )


def _places(geometry: _Geometry) -> np.ndarray:
    """[2, roles * padded rows]: which tensor holds each row, and as which of its own rows."""
    places = np.full((2, len(geometry.gemm.roles), geometry.padded[0]), _PADDING)
    for number, (roles, order) in enumerate(geometry.tensors):
        held = places[:, roles.start : roles.stop, : geometry.source[0]]
        tensor, row = (each.transpose(order[:2]) for each in held)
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


def _band(spans: Sequence[range], pieces: Sequence[_Piece], run: int, row_bytes: int) -> Band:
    """The tensors' rows lie one after another in the buffer, after its run of padding."""
    band = Band([], [(piece.rank, np.zeros_like(piece.row)) for piece in pieces])
    start = run
    for number, span in enumerate(spans):
        for piece, (_, index) in zip(pieces, band.takes, strict=True):
            offsets = (start + (piece.row - span.start) * row_bytes) // run + piece.column
            np.copyto(index, offsets, where=piece.tensor == number)
        if size := len(span) * row_bytes:
            band.reads.append((number, span.start * row_bytes, slice(start, start + size)))
            start += size
    return band
