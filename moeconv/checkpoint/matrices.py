"""Reading experts from the source into padded arrays, and checking every value on the way."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.scalars import Scalars
from moeconv.errors import Refusal
from moeconv.experts import Gemm, Matrices, Part
from moeconv.formats import Element
from moeconv.io.arrays import CHUNK, chunks, copy
from moeconv.io.dtypes import carrier, to_float32
from moeconv.io.header import Entry
from moeconv.io.store import Store
from moeconv.parallel import ceil_div


@dataclass(frozen=True)
class Stretch:
    """Consecutive bytes of a source tensor, and their place in a padded array."""

    entry: Entry
    offset: int  # in the file
    view: np.ndarray  # in the order of the file


def window_of(gemm: Gemm, element: Element, window: range) -> tuple[Any, ...]:
    """The index into a part that covers these intermediate columns."""
    step = element.block[gemm.cut_axis]
    cut = slice(window.start // step, ceil_div(window.stop, step))
    return (..., cut, slice(None)) if gemm.cut_axis == -2 else (..., cut)


def padded_parts(
    layer: SourceLayer, gemm: Gemm, experts: int, hidden: int, intermediate: int
) -> dict[Part, np.ndarray]:
    """Arrays that are all padding. Gate and up each have theirs after their own last row."""
    parts = {}
    for part, element in layer.format.elements(layer.has("bias")).items():
        shape = (experts, len(gemm.roles), *element.shape(*gemm.size(hidden, intermediate)))
        parts[part] = np.zeros(shape, element.dtype)  # pages that are never touched cost nothing
        if element.pad:
            parts[part].fill(element.pad)
    return parts


def stretches(
    layer: SourceLayer, gemm: Gemm, part: Part, expert: int, padded: np.ndarray, window: range
) -> Iterator[Stretch]:
    """Where the source holds one expert's [roles, rows, columns], or at least their `window`."""
    element = layer.format.elements(biased=True)[part]
    rows, columns = element.shape(*gemm.size(layer.hidden, layer.intermediate))
    for series in layer.find(gemm, part):
        entry, offset = series.locate(expert)
        view = padded[series.roles_in(gemm), :rows, :columns].transpose(series.order)
        cut = series.order.index(gemm.cut_axis % 3)
        if all(length == 1 for length in view.shape[:cut]):  # then the window is one run of bytes
            view, step = view[(0,) * cut], element.block[gemm.cut_axis]
            offset += (
                window.start // step * (view.size // len(view)) * carrier(entry.dtype).itemsize
            )
            view = view[window.start // step : ceil_div(window.stop, step)]
        if view.size:
            yield Stretch(entry, offset, view)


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
        self._elements = layer.format.elements(layer.has("bias"))
        self._scratch = np.empty(CHUNK, np.uint8)

    def read(self, experts: range, window: range) -> Matrices:
        """These experts, of which only the intermediate columns in `window` need be right."""
        gemm, chosen = self._gemm, slice(experts.start, experts.stop)
        parts = {part: array[: len(experts)] for part, array in self._parts.items()}
        all_zero = self._scalars.all_zero[gemm][chosen]
        for part, array in parts.items():
            element = self._elements[part]
            found = [
                stretch
                for expert, padded in zip(experts, array, strict=True)
                for stretch in stretches(self._layer, gemm, part, expert, padded, window)
            ]
            for stretch in found:
                self._fill(stretch, element)
            if part != "bias":
                array[all_zero] = element.pad
            # Whole rows are checked where they were read anyway: one long run is faster.
            checked = array[window_of(gemm, element, window)] if gemm.cut_axis == -2 else array
            if element.valid and not element.valid(checked):
                _refuse_first_invalid(found, element)
        return Matrices(parts, self._scalars.global_scale[gemm][chosen])

    def _fill(self, stretch: Stretch, element: Element) -> None:
        entry, offset = stretch.entry, stretch.offset
        stored = carrier(entry.dtype)
        if stretch.view.flags.c_contiguous and stored == element.dtype:
            self._store.read_into(entry.file, offset, stretch.view)
            return
        for piece in chunks(stretch.view):
            raw = self._scratch[: piece.size * stored.itemsize].view(stored).reshape(piece.shape)
            self._store.read_into(entry.file, offset, raw)
            copy(piece, raw if stored == element.dtype else to_float32(raw, entry.dtype))
            offset += raw.nbytes


def _refuse_first_invalid(found: list[Stretch], element: Element) -> None:
    assert element.valid
    for stretch in found:
        values = stretch.view.reshape(-1)
        if element.valid(values):
            continue
        start, stop = 0, len(values)
        while stop - start > 1:
            middle = (start + stop) // 2
            start, stop = (middle, stop) if element.valid(values[start:middle]) else (start, middle)
        entry = stretch.entry
        flat = (stretch.offset - entry.offset) // carrier(entry.dtype).itemsize + start
        position = [int(index) for index in np.unravel_index(flat, entry.shape)]
        value = values[start] if element.values is None else element.values[values[start]]
        raise Refusal(
            f"{entry.name} in {entry.file} holds {'NaN' if np.isnan(value) else value} at "
            f"{position}, which would spoil the output. Export the checkpoint again, with a "
            "current release of its quantizer."
        )
