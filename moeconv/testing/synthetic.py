"""Checkpoints of random weights in real dialects, for the demo, the benchmark and the tests."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from moeconv.checkpoint.dialects import DIALECTS, SUFFIXES
from moeconv.checkpoint.dialects.dialect import Example, Kind
from moeconv.checkpoint.families import FAMILIES
from moeconv.checkpoint.families.family import Stacking
from moeconv.checkpoint.files.index import INDEX
from moeconv.errors import naming
from moeconv.experts import Shape, gemms
from moeconv.formats import FORMATS
from moeconv.formats.dtypes import from_float32, nbytes
from moeconv.io.header import build_header
from moeconv.io.jsonfile import dump

# Name, dtype, shape and typical size. The size is None for codes.
_Tensor = tuple[str, str, Shape, float | None]


@dataclass(frozen=True)
class Synthetic:
    """`model_type` chooses the family: llama4 and gpt_oss stack, and nemotron_h has no gate."""

    format: str = "nvfp4"
    experts: int = 8
    hidden: int = 512
    intermediate: int = 704
    layers: int = 2
    model_type: str = "qwen3_moe"
    seed: int = 0
    up_gain: float = 1.0  # scales per-expert up matrices, so their global scales differ from gate's
    dialect: str | None = None  # by default the model's own, or the first that writes the format
    block: str = "model.layers.{}.mlp"  # the name of what holds a layer's experts

    def write(self, folder: Path, *, sparse: bool = False) -> Path:
        """One file a layer. `sparse` leaves the data as holes, for work on headers alone."""
        folder.mkdir(parents=True, exist_ok=True)
        random = None if sparse else np.random.default_rng(self.seed)
        weight_map: dict[str, str] = {}
        for layer in range(self.layers):
            weight_map |= self.write_layer(folder, layer, random)
        (folder / INDEX).write_bytes(dump({"metadata": {}, "weight_map": weight_map}))
        (folder / "config.json").write_bytes(dump(self._config()))
        return folder

    def write_layer(
        self, folder: Path, layer: int, random: np.random.Generator | None
    ) -> dict[str, str]:
        """Returns each tensor's file, for the index."""
        name = f"model-{layer + 1:05}-of-{self.layers:05}.safetensors"
        # As the safetensors library orders them.
        tensors = sorted(self._tensors(layer), key=lambda t: (-nbytes(t[1], ()), t[1], t[0]))
        with naming(folder / name), open(folder / name, "wb") as file:
            file.write(build_header({t[0]: (t[1], t[2]) for t in tensors}))
            size = file.tell() + sum(nbytes(t[1], t[2]) for t in tensors)
            if random:
                for _, dtype, shape, typical in tensors:
                    for _ in range(shape[0] if len(shape) > 2 else 1):  # a stack, expert by expert
                        file.write(_random(random, dtype, shape[len(shape) > 2 :], typical).data)
            file.truncate(size)
        return {tensor[0]: name for tensor in tensors}

    def _config(self) -> dict[str, Any]:
        return {
            "model_type": self.model_type,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "moe_intermediate_size": self.intermediate,
            "num_experts": self.experts,
            "num_experts_per_tok": 1 if self.model_type == "llama4" else min(2, self.experts),
            "quantization_config": self._example.section,
        }

    @cached_property
    def _example(self) -> Example:
        if self.dialect:
            return DIALECTS[self.dialect].examples[self.format]
        examples = [d.examples[self.format] for d in DIALECTS.values() if self.format in d.examples]
        return next((e for e in examples if e.model_type == self.model_type), examples[0])

    def _tensors(self, layer: int) -> Iterator[_Tensor]:
        block = self.block.format(layer)
        yield f"{block}.gate.weight", "BF16", (self.experts, self.hidden), self.hidden**-0.5
        stacked = any(
            self.model_type in f.model_types and f.stacking != Stacking() for f in FAMILIES
        )
        for gemm in gemms(gated=self.model_type != "nemotron_h"):
            rows, columns = gemm.size(self.hidden, self.intermediate)
            if stacked:
                stem = f"{block}.experts.{'_'.join(gemm.roles)}_proj"
                yield from self._stack(stem, len(gemm.roles) * rows, columns)
                continue
            for expert in range(self.experts):
                for role in gemm.roles:
                    gain = (1 + expert % 5 / 4) * (self.up_gain if role == "up" else 1)
                    for suffix, *rest in self._matrix(rows, columns, gain):
                        yield f"{block}.experts.{expert}.{role}_proj.{suffix}", *rest  # type: ignore[misc]

    def _stack(self, stem: str, rows: int, columns: int) -> Iterator[_Tensor]:
        for suffix, dtype, shape, typical in self._matrix(rows, columns, gain=1):
            name = stem if suffix == "weight" else f"{stem}_{suffix}"
            stored = shape[::-1] if SUFFIXES[suffix].transposable else shape
            yield name, dtype, (self.experts, *stored) if shape else (), typical
        if self.model_type == "gpt_oss":
            yield f"{stem}_bias", "BF16", (self.experts, rows), 0.3

    def _matrix(self, rows: int, columns: int, gain: float) -> Iterator[_Tensor]:
        """One matrix's tensors, named by their suffixes alone."""
        parts = FORMATS[self.format].part_formats(biased=False)
        typical = self._typical_sizes(columns, gain)
        for kind, suffix in self._example.suffixes.items():
            if kind not in parts:
                yield suffix, "F32", (), typical[kind] ** (-1 if SUFFIXES[suffix].reciprocal else 1)
                continue
            shape: Shape = parts[kind].stored_shape(parts[kind].dtypes[0], rows, columns)
            if block := SUFFIXES[suffix].block:
                shape = (rows, columns // block, block // parts[kind].block[1])
            yield suffix, parts[kind].dtypes[0], shape, typical.get(kind)

    def _typical_sizes(self, columns: int, gain: float) -> dict[Kind, float]:
        """Scales at which a product is about as large as its input."""
        format = FORMATS[self.format]
        assert format.codes.values is not None
        size = gain / (columns**0.5 * float(np.sqrt(np.nanmean(format.codes.values**2))))
        block_scale = 64.0 if format.has_global_scale else size
        return {
            "scales": block_scale,
            "global_scale": size / block_scale if format.scales else size,
            "input_scale": gain * 16 / (448 * (6 if format.scales else 1)),
        }


def _random(
    random: np.random.Generator, dtype: str, shape: Shape, typical: float | None
) -> np.ndarray:
    count = int(np.prod(shape)) * (4 if dtype == "I32" else 1)
    if typical is not None and dtype in ("F32", "BF16"):
        if not shape:
            return np.array([typical], np.float32)
        values = random.normal(size=count) if dtype == "BF16" else 2 ** random.uniform(-1, 1, count)
        return from_float32((typical * values).astype(np.float32), dtype)
    data = random.bit_generator.random_raw(count // 8 + 1).view(np.uint8)[:count]
    if typical is None:
        return data if dtype != "F8_E4M3" else data - ((data & 127) == 127)  # no NaN
    if dtype == "U8":  # an exponent
        return (data & 1) + np.uint8(127 + np.floor(np.log2(typical)))
    return (data & 15) + np.uint8(8 * (6 + np.log2(typical)))
