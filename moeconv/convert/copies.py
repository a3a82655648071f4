"""Tensors that are copied, as they are or with padding added or taken off."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from moeconv.checkpoint.files.weights import read_small
from moeconv.errors import Refusal
from moeconv.experts import Shape
from moeconv.formats.dtypes import E4M3, FLOATS, nbytes, storage_dtype, to_float32
from moeconv.formats.format import no_e4m3_nan
from moeconv.io.header import Entry
from moeconv.layouts.arrays import CHUNK
from moeconv.stores.store import Store

SMALL = 1024  # bytes of a tensor that is read together with its neighbours


@dataclass(frozen=True, slots=True)
class Copy:
    """`entry` becomes `shape`: each of its equal `segments` of bytes is extended or trimmed."""

    entry: Entry
    shape: Shape
    segments: int = 1
    fill: bytes = b"\0"  # one element
    data: bytes | None = None  # what it holds instead of the entry's bytes

    @property
    def resized(self) -> bool:
        return self.shape != self.entry.shape

    @property
    def nbytes(self) -> int:
        return nbytes(self.entry.dtype, self.shape)


def stream(store: Store, copies: list[Copy]) -> Iterator[tuple[Copy, np.ndarray]]:
    """Each copy's bytes, in order, in pieces that last until the next."""
    small = read_small(store, (c.entry for c in copies if c.entry.nbytes <= SMALL))
    buffer = np.empty(CHUNK, np.uint8)
    for copy in copies:
        if (data := small.get(copy.entry.name)) is not None and not copy.resized and not copy.data:
            yield copy, np.frombuffer(data, np.uint8)
        else:
            for start in range(0, copy.nbytes, CHUNK):
                read_copy(store, copy, start, piece := buffer[: copy.nbytes - start])
                yield copy, piece


def without_nans(pieces: Iterator[tuple[Copy, np.ndarray]]) -> Iterator[tuple[Copy, np.ndarray]]:
    """The same pieces, unless FP8 codes or a weight's scale, say a shared expert's, hold a NaN."""
    name, done = "", 0
    for copy, piece in pieces:
        entry = copy.entry
        name, done = entry.name, done if name == entry.name else 0
        values = None
        if entry.dtype == "F8_E4M3" and piece.size and not no_e4m3_nan(piece):
            values = E4M3[piece]
        elif "weight_scale" in name and entry.dtype in (*FLOATS, "U8", "F8_E8M0"):
            values = to_float32(piece.view(storage_dtype(entry.dtype)), entry.dtype)
        if values is not None and np.count_nonzero(nans := np.isnan(values)):
            flat = done // storage_dtype(entry.dtype).itemsize + nans.argmax()
            position = [int(index) for index in np.unravel_index(flat, copy.shape)]
            raise Refusal(
                f"{name} in {entry.file} holds NaN at {position}, which would spoil the output.",
                "Export the checkpoint again, with a current release of its quantizer.",
                code="bad_values",
            )
        done += len(piece)
        yield copy, piece


def joined(pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The same bytes, with small pieces put together. They last until the next are asked for."""
    held = bytearray()
    for piece in pieces:
        small = len(piece) <= SMALL
        if held and (not small or len(held) >= CHUNK):
            yield np.frombuffer(held, np.uint8)
            held = bytearray()
        if small:
            held += piece.data
        else:
            yield piece
    yield np.frombuffer(held, np.uint8)


def read_copy(store: Store, copy: Copy, start: int, buffer: np.ndarray) -> None:
    """Fill `buffer` with the copy's bytes from `start` on."""
    entry = copy.entry
    if copy.data:
        buffer[:] = np.frombuffer(copy.data, np.uint8)[start:][: len(buffer)]
        return None
    if not copy.resized:
        return store.read_into(entry.file, entry.offset + start, buffer)
    old, new = entry.nbytes // copy.segments, copy.nbytes // copy.segments
    while buffer.size:
        segment, within = divmod(start, new)
        offset = entry.offset + segment * old + within
        if not within and (whole := min(len(buffer) // new, CHUNK // old)):  # many in one read
            rows, raw = buffer[: whole * new].reshape(whole, new), np.empty((whole, old), np.uint8)
            store.read_into(entry.file, offset, raw)
        else:
            rows = buffer[None, : new - within]
            raw = rows[:, : max(old - within, 0)]
            store.read_into(entry.file, offset, raw[0])
        kept = min(raw.shape[1], rows.shape[1])
        rows[:, :kept] = raw[:, :kept]
        positions = np.arange(within + kept, within + rows.shape[1])
        rows[:, kept:] = np.frombuffer(copy.fill, np.uint8)[positions % len(copy.fill)]
        buffer, start = buffer[rows.size :], start + rows.size
