"""Digests of the source's experts: of all that a rank's file is made from, or of samples."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import xxhash

from moeconv.checkpoint.experts.layer import SourceLayer, TensorGroup
from moeconv.checkpoint.model import Model
from moeconv.convert.slicing import LayerSharder
from moeconv.layouts.arrays import CHUNK
from moeconv.runtime.progress import Advance, ignore
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.stores.open_files import OpenFiles
from moeconv.stores.store import Store, read

_SAMPLE_BYTES = 1024
_GOLDEN_RATIO = 0.618  # its multiples spread evenly


@dataclass
class _Matrix:
    file: str
    hashed: int  # the offset of its next byte
    stop: int
    hasher: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)


class DigestingStore:
    """A source that hashes some experts while a conversion reads them, and they are in cache.

    It covers their whole matrices, so all ranks that have slices of them get the same digest. It
    reads for itself only the bytes that the conversion skips.
    """

    def __init__(self, sharder: LayerSharder, experts: list[int]) -> None:
        self._files = OpenFiles(sharder.store)
        self._store, self._buffer = sharder.store, np.empty(CHUNK, np.uint8)
        self._matrices = [_Matrix(*span) for span in expert_spans(sharder.source, experts)]
        self._by_place = sorted(self._matrices, key=_end)
        self._ends = list(map(_end, self._by_place))
        meaning = [(g.kind, g.pattern.roles, g.order, g.dtype) for g in _groups(sharder.source)]
        self._digest = xxhash.xxh3_128(repr((meaning, sharder.tensors.input_scales)).encode())
        for by_gemm in (sharder.scalars.global_scale, sharder.scalars.all_zero):
            for values in by_gemm.values():
                self._digest.update(values[experts].tobytes())

    def close(self) -> None:
        self._files.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        """Of bytes that lie within one of the matrices."""
        self._files.read_into(name, offset, buffer)
        matrix = self._by_place[bisect.bisect(self._ends, (name, offset))]
        if matrix.hashed <= offset:
            self._catch_up(matrix, offset)
            matrix.hasher.update(buffer.data)
            matrix.hashed += buffer.nbytes

    def finish(self, advance: Advance = ignore) -> str:
        for matrix in self._matrices:
            advance(matrix.stop - matrix.hashed)
            self._catch_up(matrix, matrix.stop)
            self._digest.update(matrix.hasher.digest())
        return self._digest.hexdigest()

    def _catch_up(self, matrix: _Matrix, offset: int) -> None:
        while matrix.hashed < offset:
            piece = self._buffer[: offset - matrix.hashed]
            self._files.read_into(matrix.file, matrix.hashed, piece)
            matrix.hasher.update(piece.data)
            matrix.hashed += len(piece)


def _end(matrix: _Matrix) -> tuple[str, int]:
    return matrix.file, matrix.stop


def digest_experts(sharder: LayerSharder, experts: list[int], advance: Advance) -> str:
    with closing(DigestingStore(sharder, experts)) as source:
        return source.finish(advance)


def sample_experts(model: Model, workers: int) -> str:
    """Of a little of every matrix: it tells fine-tunes apart where ranks share no expert."""
    units = [
        Unit(partial(sample_layer, model.store, layer), _SAMPLE_BYTES * layer.experts)
        for layer in model.layers.values()
    ]
    model.store.fetch(model.weights.headers)
    return joined_samples(run_on_threads("Sampling", units, workers))


def joined_samples(of_layers: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(of_layers))


def sample_layer(store: Store, layer: SourceLayer, advance: Advance) -> bytes:
    digest = xxhash.xxh3_128()
    for number, (file, start, stop) in enumerate(expert_spans(layer, range(layer.experts))):
        # At another place in each, and in both halves, which a fused matrix's gate and up may be.
        half = (stop - start) // 2
        size = min(_SAMPLE_BYTES // 2, half)
        offset = start + int(number * _GOLDEN_RATIO % 1 * (half - size))
        for place in (offset, offset + half):
            digest.update(read(store, file, place, size))
        advance(0)
    advance(_SAMPLE_BYTES * layer.experts)
    return digest.digest()


def _groups(layer: SourceLayer) -> list[TensorGroup]:
    parts = layer.format.part_formats(biased=True)
    groups = (group for group in layer.tensor_groups if group.kind in parts)
    return sorted(groups, key=lambda group: (group.kind, group.pattern.roles))


def expert_spans(layer: SourceLayer, experts: Sequence[int]) -> Iterator[tuple[str, int, int]]:
    """The file, start and stop of each expert's codes, scales and biases."""
    groups = _groups(layer)
    for expert in experts:
        for group in groups:
            entry, start = group.locate(expert)
            size = entry.nbytes // (layer.experts if group.pattern.stacked else 1)
            yield entry.file, start, start + size
