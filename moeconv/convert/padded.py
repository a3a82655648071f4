"""A source with zeros after its intermediate columns, in its own dialect: what `pad` writes."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from moeconv.checkpoint.dialects.dialect import WHOLE_MATRIX_KINDS
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.matrices import MatrixReader, padded_part
from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.model import Model
from moeconv.convert.assembled import AssembledCheckpoint
from moeconv.convert.carried import Carried, SmallFile, Written
from moeconv.convert.copies import Copy
from moeconv.convert.widening import widen_whole
from moeconv.experts import Gemm, Part
from moeconv.io.header import build_header
from moeconv.io.jsonfile import dump
from moeconv.shards.records import PAD_RECORD


class PaddedCheckpoint(AssembledCheckpoint):
    def __init__(
        self,
        model: Model,
        scalars: Mapping[str, Scalars],
        config: Config,
        sizes: Mapping[str, int],
        filled: dict[str, Copy],
    ) -> None:
        copies = widen_whole(model, sizes, config) | filled
        headers, small_files = _headers(model, copies), _small_files(model, config, copies)
        super().__init__(model.store, [*model.weights.headers], headers, small_files)
        self._model, self._scalars = model, scalars
        plain = (*model.common, *model.entries(*WHOLE_MATRIX_KINDS))
        self.copies = {entry.name: copies[entry.name] for entry in plain} | filled
        self.add_layers(
            dataclasses.replace(layer, intermediate=sizes[p]) for p, layer in model.layers.items()
        )

    def read_expert(self, layer: SourceLayer, gemm: Gemm, part: Part, expert: int) -> np.ndarray:
        source, scalars = self._model.layers[layer.prefix], self._scalars[layer.prefix]
        padded = padded_part(source, gemm, part, 1, layer.hidden, layer.intermediate)
        reader = MatrixReader(self.origin, source, scalars, gemm, {part: padded})
        return reader.read([expert], range(source.intermediate)).parts[part][0]


def _headers(model: Model, copies: Mapping[str, Copy]) -> dict[str, bytes]:
    """The source's files, each with the same tensors in the same order.

    A filled scale follows the one that it repeats, which keeps every tensor aligned.
    """
    files: dict[str, dict] = {file: {} for file in model.weights.headers}
    for name, copy in sorted(copies.items(), key=lambda item: item[1].entry.offset):
        files[copy.entry.file][name] = copy.entry.dtype, copy.shape
    return {file: build_header(tensors) for file, tensors in files.items()}


def _small_files(model: Model, config: Config, copies: Mapping[str, Copy]) -> dict[str, SmallFile]:
    names = (name for name in model.small_files if name.lower() not in (*config.files, PAD_RECORD))
    small: dict[str, SmallFile] = {name: Carried(model.store, name) for name in names}
    small |= {name: Written(dump(document)) for name, document in config.files.items()}
    if model.weights.index or len(model.weights.headers) > 1:
        total = sum(copy.nbytes for copy in copies.values())
        weight_map = {name: copies[name].entry.file for name in sorted(copies)}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        small[f"{config.weights_stem}.safetensors.index.json"] = Written(dump(index))
    return small
