"""Checkpoints of random weights in real dialects, for the demo, the benchmark and the tests."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from moeconv.checkpoint.families import FAMILIES
from moeconv.checkpoint.families.family import Stacking
from moeconv.checkpoint.weights import INDEX
from moeconv.experts import Shape, gemms
from moeconv.formats import FORMATS
from moeconv.io.dtypes import from_float32, nbytes
from moeconv.io.header import build_header
from moeconv.io.jsonfile import dump

# For each format: its name in a config, its block scales' suffix, its global scale's.
_DIALECTS = {
    "nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        "weight_scale",
        "weight_scale_2",
    ),
    "mxfp4": ({"quant_method": "modelopt", "quant_algo": "MXFP4"}, "weight_scale", ""),
    "mxfp8": ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "weight_scale", ""),
    "fp8_block": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv", ""),
    "fp8_tensor": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "", "weight_scale"),
}

# Name, dtype, shape and typical size. The size is None for codes.
_Tensor = tuple[str, str, Shape, float | None]


@dataclass(frozen=True)
class Synthetic:
    """`model_type` chooses the dialect: llama4 and gpt_oss stack, and nemotron_h has no gate."""

    format: str = "nvfp4"
    experts: int = 8
    hidden: int = 512
    intermediate: int = 704
    layers: int = 2
    model_type: str = "qwen3_moe"
    seed: int = 0
    up_gain: float = 1.0  # per-expert up matrices against gate ones: unties their global scales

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
        with open(folder / name, "wb") as file:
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
            "quantization_config": {"quant_method": "mxfp4"}
            if self._is_gpt_oss_own
            else _DIALECTS[self.format][0],
        }

    @property
    def _is_gpt_oss_own(self) -> bool:
        return (self.model_type, self.format) == ("gpt_oss", "mxfp4")

    def _tensors(self, layer: int) -> Iterator[_Tensor]:
        block = f"model.layers.{layer}.mlp"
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
            if self._is_gpt_oss_own and suffix == "weight":
                yield f"{stem}_blocks", dtype, (self.experts, rows, columns // 32, 16), typical
            elif self._is_gpt_oss_own:
                yield f"{stem}_scales", dtype, (self.experts, *shape), typical
            else:
                name = stem if suffix == "weight" else f"{stem}_{suffix}"
                yield name, dtype, (self.experts, *shape[::-1]) if shape else (), typical
        if self.model_type == "gpt_oss":
            yield f"{stem}_bias", "BF16", (self.experts, rows), 0.3

    def _matrix(self, rows: int, columns: int, gain: float) -> Iterator[_Tensor]:
        """Scales are sized so that a product is about as large as its input."""
        format, (_, scales, global_scale) = FORMATS[self.format], _DIALECTS[self.format]
        codes = format.codes
        assert codes.values is not None
        size = gain / (columns**0.5 * float(np.sqrt(np.nanmean(codes.values**2))))
        yield "weight", codes.dtypes[0], codes.shape(rows, columns), None
        block_size = 64.0 if global_scale and scales else size
        if format.scales:
            yield scales, format.scales.dtypes[0], format.scales.shape(rows, columns), block_size
        if global_scale:
            yield global_scale, "F32", (), size / block_size if scales else size
            yield "input_scale", "F32", (), gain * 16 / (448 * (6 if scales else 1))


def _random(
    random: np.random.Generator, dtype: str, shape: Shape, typical: float | None
) -> np.ndarray:
    count = int(np.prod(shape))
    if typical is not None and dtype in ("F32", "BF16"):
        if not shape:
            return np.array([typical], np.float32)
        values = random.normal(size=count) if dtype == "BF16" else 2 ** random.uniform(-1, 1, count)
        return from_float32((typical * values).astype(np.float32), dtype)
    data = random.bit_generator.random_raw(count // 8 + 1).view(np.uint8)[:count]
    if typical is None:
        return data if dtype == "U8" else data - ((data & 127) == 127)  # no NaN
    if dtype == "U8":  # an exponent
        return (data & 1) + np.uint8(127 + np.floor(np.log2(typical)))
    return (data & 15) + np.uint8(8 * (6 + np.log2(typical)))
