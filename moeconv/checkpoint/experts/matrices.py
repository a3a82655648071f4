"""Reading experts from the source into padded arrays, and checking every value on the way."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from moeconv.checkpoint.experts.layer import SourceLayer, TensorGroup
from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.errors import Refusal
from moeconv.experts import Gemm, Matrices, Part, ceil_div
from moeconv.formats import PartFormat
from moeconv.formats.dtypes import storage_dtype, to_float32
from moeconv.io.header import Entry
from moeconv.layouts.arrays import CHUNK, chunks, copy
from moeconv.stores.store import Store


class ByteRange(NamedTuple):
    """Consecutive bytes of a source tensor, and their place in a padded array."""

    entry: Entry
    offset: int  # in the file
    view: np.ndarray  # in the order of the file


def window_of(gemm: Gemm, part_format: PartFormat, window: range) -> tuple[Any, ...]:
    """The index into a part that covers these intermediate columns."""
    step = part_format.block[gemm.split_axis]
    span = slice(window.start // step, ceil_div(window.stop, step))
    return (..., span, slice(None)) if gemm.split_axis == -2 else (..., span)


def padded_part(
    layer: SourceLayer, gemm: Gemm, part: Part, experts: int, hidden: int, intermediate: int
) -> np.ndarray:
    """An array that is all padding. Gate and up each have theirs after their own last row."""
    part_format = layer.format.part_formats(biased=True)[part]
    shape = (experts, len(gemm.roles), *part_format.shape(*gemm.size(hidden, intermediate)))
    array = np.zeros(shape, part_format.dtype)  # pages that are never touched cost nothing
    if part_format.pad:
        array.fill(part_format.pad)
    return array


def padded_parts(
    layer: SourceLayer, gemm: Gemm, experts: int, hidden: int, intermediate: int
) -> dict[Part, np.ndarray]:
    parts = layer.format.part_formats(layer.has("bias"))
    return {part: padded_part(layer, gemm, part, experts, hidden, intermediate) for part in parts}


def as_stored(layer: SourceLayer, group: TensorGroup, padded: np.ndarray) -> np.ndarray:
    """The view of [..., roles, rows, columns] that a tensor holds, in the file's order."""
    gemm, part_format = layer.gemm_of(group), layer.format.part_formats(biased=True)[group.kind]
    rows, columns = part_format.shape(*gemm.size(layer.hidden, layer.intermediate))
    held, outer = padded[..., group.roles_in(gemm), :rows, :columns], padded.ndim - 3
    return held.transpose(*range(outer), *(outer + axis for axis in group.order))


def _as_read(entry: Entry, part_format: PartFormat) -> np.dtype:
    """Codes are read as bytes, whatever words they are packed in."""
    return storage_dtype(entry.dtype) if part_format.values is None else part_format.dtype


def byte_ranges(
    layer: SourceLayer,
    gemm: Gemm,
    part: Part,
    experts: Sequence[int],
    padded: np.ndarray,
    window: range,
) -> Iterator[ByteRange]:
    """Where the source holds [experts, roles, rows, columns], or at least their `window`."""
    part_format, places = layer.format.part_formats(biased=True)[part], []
    for group in layer.find(gemm, part):
        views, skipped = as_stored(layer, group, padded), 0
        axis = 1 + group.order.index(gemm.split_axis % 3)
        if set(views.shape[1:axis]) <= {1}:  # then the window's bytes are adjacent
            views = views.squeeze(tuple(range(1, axis)))
            step = part_format.block[gemm.split_axis]
            skipped = window.start // step * views[0, 0].size
            views = views[:, window.start // step : ceil_div(window.stop, step)]
        if views.size:
            places.append((group, views, skipped))
    for number, expert in enumerate(experts):
        for group, views, skipped in places:
            entry, offset = group.locate(expert)
            offset += skipped and skipped * _as_read(entry, part_format).itemsize
            yield ByteRange(entry, offset, views[number])


class MatrixReader:
    """Reads batches of experts into one set of arrays, which each read overwrites."""

    def __init__(
        self,
        store: Store,
        layer: SourceLayer,
        scalars: Scalars,
        gemm: Gemm,
        parts: dict[Part, np.ndarray],
    ) -> None:
        self._store, self._layer, self._scalars, self._gemm = store, layer, scalars, gemm
        self._parts = parts
        self._part_formats = layer.format.part_formats(layer.has("bias"))
        self._scratch = np.empty(CHUNK, np.uint8)

    def read(self, experts: Sequence[int], window: range) -> Matrices:
        """These experts, of which only the intermediate columns in `window` need be right."""
        gemm, chosen = self._gemm, list(experts)
        parts = {part: array[: len(experts)] for part, array in self._parts.items()}
        all_zero = self._scalars.all_zero[gemm][chosen]
        for part, array in parts.items():
            part_format = self._part_formats[part]
            found = list(byte_ranges(self._layer, gemm, part, experts, array, window))
            for byte_range in found:
                self._fill(byte_range, part_format)
            if part != "bias":
                array[all_zero] = part_format.pad
            # Whole rows are checked where they were read anyway: one long run is faster.
            checked = (
                array[window_of(gemm, part_format, window)] if gemm.split_axis == -2 else array
            )
            if part_format.valid and not part_format.valid(checked):
                _refuse_first_invalid(found, part_format)
        return Matrices(parts, self._scalars.global_scale[gemm][chosen])

    def as_stored(self, part: Part, expert: int) -> np.ndarray:
        """[roles, rows, columns] of one expert, neither checked nor repaired."""
        array, whole = self._parts[part], range(self._layer.intermediate)
        for byte_range in byte_ranges(self._layer, self._gemm, part, [expert], array, whole):
            self._fill(byte_range, self._part_formats[part])
        return array[0]

    def _fill(self, byte_range: ByteRange, part_format: PartFormat) -> None:
        entry, offset = byte_range.entry, byte_range.offset
        stored = _as_read(entry, part_format)
        if byte_range.view.flags.c_contiguous and stored == part_format.dtype:
            self._store.read_into(entry.file, offset, byte_range.view)
            return
        for piece in chunks(byte_range.view):
            raw = self._scratch[: piece.size * stored.itemsize].view(stored).reshape(piece.shape)
            self._store.read_into(entry.file, offset, raw)
            copy(piece, raw if stored == part_format.dtype else to_float32(raw, entry.dtype))
            offset += raw.nbytes


def _refuse_first_invalid(found: list[ByteRange], part_format: PartFormat) -> None:
    assert part_format.valid
    for byte_range in found:
        values = byte_range.view.reshape(-1)
        if part_format.valid(values):
            continue
        start, stop = 0, len(values)
        while stop - start > 1:
            middle = (start + stop) // 2
            start, stop = (
                (middle, stop) if part_format.valid(values[start:middle]) else (start, middle)
            )
        entry = byte_range.entry
        flat = (byte_range.offset - entry.offset) // storage_dtype(entry.dtype).itemsize + start
        position = [int(index) for index in np.unravel_index(flat, entry.shape)]
        value = values[start] if part_format.values is None else part_format.values[values[start]]
        raise Refusal(
            f"{entry.name} in {entry.file} holds {'NaN' if np.isnan(value) else value} at "
            f"{position}, which would spoil the output.",
            "Export the checkpoint again, with a current release of its quantizer.",
            code="bad_values",
        )
