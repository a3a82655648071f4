"""Kernel-ready shards in an engine that wants other bytes: they are read as portable ones."""

import copy
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from moeconv.errors import Refusal
from moeconv.formats.dtypes import storage_dtype
from moeconv.kernels.rank_layer import RankLayer
from moeconv.serve.binding import LayerBinding
from moeconv.serve.layers import EngineLayer
from moeconv.serve.load import TORCH_DTYPES, fill_layers, read_meta_layer
from moeconv.serve.portable import load_portable
from moeconv.serve.rules import as_portable
from moeconv.serve.slots import Slots
from moeconv.serve.transport import Transport
from moeconv.shards.reading import Shards

_ROUNDING = 1e-6  # of a global scale that is worked out from a kernel's scalars


@dataclass(frozen=True)
class Mismatched(LayerBinding):
    """A layer that the engine has built for another kernel, GPU or size than the shards'."""

    why: str


def load_undone(binding: LayerBinding, threads: int) -> int:
    """Fill a layer's parameters as a checkpoint would. Returns the bytes that were read."""
    undone = require_undoable(binding)

    def fill(output: Shards, layers: Mapping[Slots, Mapping[str, torch.Tensor]], _: Any) -> int:
        return undone.fill(layers[binding.slots], threads)

    return load_portable([undone], threads, fill)


def require_undoable(binding: LayerBinding) -> "_Undone":
    undone = _Undone(**{each.name: getattr(binding, each.name) for each in fields(_Undone)})
    _ = undone.meta_layer  # which refuses if it is not
    return undone


class _Undone(LayerBinding):
    @cached_property
    def stored(self) -> RankLayer:
        return read_meta_layer(self.output, self.slots)

    @cached_property
    def meta_layer(self) -> RankLayer:
        layer, layout = self.stored, as_portable(self.output.manifest).rank_tensors(self.prefix)
        tensors = {
            name: torch.empty(shape, dtype=TORCH_DTYPES[dtype], device="meta")
            for name, (dtype, shape) in layout.inventory(len(layer.experts)).items()
        }
        scalars = {n: t if t.is_meta else t.numpy() for n, t in layer.tensors.items()}
        epilogue = layer.target.epilogue
        for gemm in layer.spec.gemms:
            scales = epilogue.global_scale(layer.spec, gemm, scalars, layout.input_scales)  # type: ignore[arg-type]
            if not np.allclose(scales, scales[:, :1], rtol=_ROUNDING, atol=0):
                raise self._refusal("keeps one global scale, and gate's and up's differ")
            values = layout.expert_scalars(gemm, scales)
            tensors |= {name: torch.from_numpy(array) for name, array in values.items()}
        if layer.target.format.has_global_scale and not epilogue.takes_input_scales:
            raise self._refusal("may need input scales, which these shards lack")
        return replace(layer, rank_tensors=layout, tensors=tensors)

    def fill(self, destinations: Mapping[str, torch.Tensor], threads: int) -> int:
        old, new = self.stored.rank_tensors, self.meta_layer.rank_tensors
        forms = old.inventory(len(self.stored.experts))
        read = {n: torch.empty(shape, dtype=TORCH_DTYPES[t]) for n, (t, shape) in forms.items()}
        as_kernel_takes = read | {name: read[name].mT for name in old.transposed}
        with Transport(torch.device("cpu"), threads) as transport:
            total = fill_layers(self.output, {self.slots: as_kernel_takes}, transport)
        stored = {
            name: _bytes(read[name]).numpy().view(storage_dtype(dtype)).reshape(shape)
            for name, (dtype, shape) in forms.items()
        }

        def undo(slot: int) -> dict[str, np.ndarray]:
            expert = {n: each[slot : slot + 1] if each.ndim else each for n, each in stored.items()}
            return {
                name: np.ascontiguousarray(array)
                for gemm in old.spec.gemms
                for name, array in new.lay_out_parts(gemm, old.restore(gemm, expert)).items()
            }

        with ThreadPoolExecutor(threads, "moeconv-undo") as pool:
            for slot, arrays in enumerate(pool.map(undo, range(len(self.stored.experts)))):
                for name, tensor in destinations.items():
                    data = torch.from_numpy(arrays[name].reshape(-1).view(np.uint8))
                    _bytes(tensor[slot]).copy_(data)
        return total

    def _refusal(self, why: str) -> Refusal:
        return Refusal(
            f"{self.engine.name}: the engine wants another layout, and its own layout step {why}.",
            self.remedy,
            code="engine_mismatch",
        )


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


class BeforeStep:
    """A layer as it is before the engine's step, which replaces its parameters and its sizes."""

    def __init__(self, layer: EngineLayer) -> None:
        module, method = layer.module, layer.module.quant_method
        configs = filter(is_dataclass, (vars(module) | vars(method)).values())
        parameters = list(module.parameters(recurse=False))
        self._attributes = [
            (owner, {k: copy.copy(v) if isinstance(v, dict | set) else v for k, v in found.items()})
            for owner in (module, method, *configs, *parameters)
            if isinstance(found := getattr(owner, "__dict__", None), dict)
        ]
        # Any slots after the routed experts hold a fused shared expert, which common/ has filled.
        self._data = [
            (p, p.data, p.data[len(layer.routed(p)) :].clone()) for p in parameters if p.ndim
        ]

    def restore(self) -> None:
        for owner, attributes in self._attributes:
            vars(owner).clear()
            vars(owner).update(attributes)
        for parameter, data, shared in self._data:
            parameter.data = data
            data[len(data) - len(shared) :] = shared
