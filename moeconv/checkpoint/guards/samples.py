"""Looking at a layer's values cheaply: some block scales of every matrix, and one matrix whole."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from moeconv.checkpoint.experts.layer import SourceLayer, TensorGroup
from moeconv.checkpoint.experts.matrices import MatrixReader, padded_part
from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.experts import Gemm, Part
from moeconv.formats.dtypes import storage_dtype, to_float32
from moeconv.stores.open_files import OpenFiles
from moeconv.stores.store import Store

_WHOLE = 2**14  # bytes: block FP8's scales of any published matrix are within this
_FIRST = 64  # scales that are read of a matrix that has more
_ROWS = 128  # decoded at a time


def experts_in(layer: SourceLayer, files: set[str]) -> list[int]:
    """Those whose matrices lie wholly in these files."""
    parts = layer.format.part_formats(biased=True)
    elsewhere = {
        expert
        for group in layer.tensor_groups
        if group.kind in parts
        for number, entry in group.entries.items()
        if entry.file not in files
        for expert in (range(layer.experts) if group.pattern.stacked else [number])
    }
    return [expert for expert in range(layer.experts) if expert not in elsewhere]


def sampled_scales(
    store: Store, layer: SourceLayer, group: TensorGroup, experts: list[int]
) -> np.ndarray:
    """[experts, scales]: the values of all that a tensor has of each expert, or of the first."""
    scales = layer.format.parts[group.kind]
    rows, columns = scales.shape(*layer.gemm_of(group).size(layer.hidden, layer.intermediate))
    count = len(group.pattern.roles) * rows * columns
    whole = count * scales.dtype.itemsize <= _WHOLE
    blocks = np.empty((len(experts), count if whole else _FIRST), scales.dtype)
    with closing(OpenFiles(store)) as files:
        for expert, block in zip(experts, blocks, strict=True):
            entry, offset = group.locate(expert)
            if scales.values is None:  # floats, of any type
                raw = np.empty(len(block), storage_dtype(entry.dtype))
                files.read_into(entry.file, offset, raw)
                block[:] = to_float32(raw, entry.dtype)
            else:
                files.read_into(entry.file, offset, block)
    return blocks if scales.values is None else scales.values[blocks]


def stored_part(
    store: Store, layer: SourceLayer, scalars: Scalars, gemm: Gemm, part: Part, expert: int
) -> np.ndarray:
    array = padded_part(layer, gemm, part, 1, layer.hidden, layer.intermediate)
    return MatrixReader(store, layer, scalars, gemm, {part: array}).as_stored(part, expert)


def codes_and_scales(
    store: Store, layer: SourceLayer, scalars: Scalars, gemm: Gemm, expert: int, role: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A few rows at a time: the value of each weight's code, and of its block's scale."""
    codes, scales = layer.format.codes, layer.format.scales
    assert codes.values is not None
    stored = stored_part(store, layer, scalars, gemm, "codes", expert)[role]
    blocks = np.ones(())
    if scales:
        blocks = stored_part(store, layer, scalars, gemm, "scales", expert)[role]
    for start in range(0, len(stored), _ROWS):
        some = stored[start : start + _ROWS]
        values, spread = codes.values[some].reshape(len(some), -1), blocks
        if scales:
            rows = np.arange(start, start + len(some)) // scales.block[0]
            spread = blocks[np.ix_(rows, np.arange(values.shape[1]) // scales.block[1])]
            spread = spread if scales.values is None else scales.values[spread]
        yield values, spread
