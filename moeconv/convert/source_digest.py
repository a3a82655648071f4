"""Digests of the source's experts: of all that a rank's file is made from, or of samples."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash

from moeconv.checkpoint.layer import SourceLayer, TensorGroup
from moeconv.checkpoint.model import Model
from moeconv.convert.slicing import LayerSharder
from moeconv.io.arrays import CHUNK
from moeconv.io.descriptors import files_kept_open
from moeconv.io.store import Store, read
from moeconv.runtime.progress import Advance, ignore
from moeconv.runtime.workers import Unit, run_on_threads

_SAMPLE_BYTES = 1024


class DigestingStore:
    """A source that hashes some experts while a conversion reads them, and they are in cache.

    It covers their whole matrices, so all ranks that have slices of them get the same digest.
    Bytes that were skipped, or came out of order, are read at the end.
    """

    def __init__(self, sharder: LayerSharder, experts: list[int]) -> None:
        self._store, self._hashers = sharder.store, []
        self._pending = {}  # by the file and offset of a matrix's next byte: its hasher, its end
        for file, start, stop in _spans(sharder.source, experts):
            self._hashers.append(hasher := xxhash.xxh3_128())
            self._pending[file, start] = hasher, stop
        meaning = [(g.kind, g.pattern.roles, g.order, g.dtype) for g in _groups(sharder.source)]
        self._digest = xxhash.xxh3_128(repr((meaning, sharder.tensors.input_scales)).encode())
        for by_gemm in (sharder.scalars.global_scale, sharder.scalars.all_zero):
            for values in by_gemm.values():
                self._digest.update(values[experts].tobytes())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        self._store.read_into(name, offset, buffer)
        if pending := self._pending.pop((name, offset), None):
            hasher, stop = pending
            hasher.update(buffer.data)
            if offset + buffer.nbytes < stop:
                self._pending[name, offset + buffer.nbytes] = pending

    def finish(self, advance: Advance = ignore) -> str:
        buffer = np.empty(CHUNK, np.uint8)
        for (file, start), (hasher, stop) in self._pending.items():
            for offset in range(start, stop, CHUNK):
                self._store.read_into(file, offset, piece := buffer[: stop - offset])
                hasher.update(piece.data)
                advance(len(piece))
        self._digest.update(b"".join(hasher.digest() for hasher in self._hashers))
        return self._digest.hexdigest()


@files_kept_open()
def digest_experts(sharder: LayerSharder, experts: list[int], advance: Advance) -> str:
    return DigestingStore(sharder, experts).finish(advance)


def sample_experts(model: Model, workers: int) -> str:
    """Of a little of every matrix: it tells fine-tunes apart where ranks share no expert."""
    units = [
        Unit(partial(_sample_layer, model.store, layer), _SAMPLE_BYTES * layer.experts)
        for layer in model.layers.values()
    ]
    model.store.fetch(model.weights.headers)
    return xxhash.xxh3_128_hexdigest(b"".join(run_on_threads("Sampling", units, workers)))


@files_kept_open()
def _sample_layer(store: Store, layer: SourceLayer, advance: Advance) -> bytes:
    digest = xxhash.xxh3_128()
    for file, start, stop in _spans(layer, range(layer.experts)):
        # From both sides of the middle, where a fused matrix's gate ends and its up begins.
        size = min(_SAMPLE_BYTES, stop - start)
        digest.update(read(store, file, (start + stop - size) // 2, size))
        advance(0)
    advance(_SAMPLE_BYTES * layer.experts)
    return digest.digest()


def _groups(layer: SourceLayer) -> list[TensorGroup]:
    parts = layer.format.part_formats(biased=True)
    groups = (group for group in layer.tensor_groups if group.kind in parts)
    return sorted(groups, key=lambda group: (group.kind, group.pattern.roles))


def _spans(layer: SourceLayer, experts: Sequence[int]) -> Iterator[tuple[str, int, int]]:
    """The file, start and stop of each expert's codes, scales and biases."""
    groups = _groups(layer)
    for expert in experts:
        for group in groups:
            entry, start = group.locate(expert)
            size = entry.nbytes // (layer.experts if group.pattern.stacked else 1)
            yield entry.file, start, start + size
