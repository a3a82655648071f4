"""One expert of a shard, taken back to checkpoint form and given to an engine to lay out."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from moeconv.engines.engine import BackendBinding
from moeconv.experts import DOWN, Gemm, Matrices, Part
from moeconv.formats.dtypes import E4M3, storage_dtype
from moeconv.kernels.rank_layer import RankLayer
from moeconv.serve.layers import EngineLayer
from moeconv.serve.parameters import (
    PARTS,
    PREFIXES,
    load_expert,
    loaded_parameters,
    scalar_values,
    unknown_parameter,
)
from moeconv.targets.target import stored_name

_LARGEST_E4M3 = 0x7E


def stored_bytes(tensor: torch.Tensor) -> np.ndarray:
    """The first expert of a kernel's argument, as the bytes that a shard stores."""
    first = tensor.detach()[:1].cpu()
    return (first if first.is_contiguous() else first.mT).flatten().view(torch.uint8).numpy()


@dataclass(frozen=True)
class LayoutProbe:
    matrices: dict[Gemm, Matrices]
    expected: dict[str, np.ndarray]  # by stored name: the bytes that laying it out must give
    # By parameter: the expert as the engine's weight loader left it, on the engine's device.
    loaded: dict[str, torch.Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, layer: RankLayer, binding: BackendBinding) -> "LayoutProbe":
        layout = layer.rank_tensors
        expected = {name: stored_bytes(t) for name, t in layer.tensors.items() if t.ndim}
        stored = {
            name: expected[name].view(storage_dtype(dtype)).reshape(shape)
            for name, (dtype, shape) in layout.inventory(1).items()
            if shape
        }
        matrices = {gemm: layout.restore(gemm, stored) for gemm in layer.spec.gemms}
        if floor := binding.scale_floor:
            for name in (stored_name(gemm, "scales") for gemm in matrices):
                expected[name] = np.maximum(stored[name], np.float32(floor)).view(np.uint8)
        if layer.target.archs[0] in binding.requantizes:
            matrices = {gemm: _requant_fixed_point(each) for gemm, each in matrices.items()}
            for gemm, each in matrices.items():
                for name, array in layout.lay_out(gemm, each).items():
                    expected[name] = array.flatten().view(np.uint8)
        return cls(matrices, expected)

    def give_to(self, engine: EngineLayer, layer: RankLayer) -> None:
        """Fill the engine's parameters as a checkpoint would, for any layer of the probe's kind.

        Every routed expert gets these matrices, since a layout step may assert on its input.
        """
        for gemm, prefix in zip(layer.spec.gemms, PREFIXES, strict=True):
            parts, scalars = self.matrices[gemm].parts, _scalars(layer, gemm)
            for suffix, parameter in loaded_parameters(engine, prefix):
                name, routed = prefix + suffix, engine.routed(parameter)
                if (part := PARTS.get(suffix)) in parts:
                    if name not in self.loaded:
                        _load(engine, name, gemm, part, torch.from_numpy(parts[part].copy())[0])
                        self.loaded[name] = routed[:1].clone()
                    routed.copy_(self.loaded[name])
                elif part == "bias":  # SGLang makes some for a model that has none
                    parameter.data.zero_()
                elif suffix in scalars:
                    routed.reshape(len(routed), -1).copy_(scalars[suffix])
                else:
                    raise unknown_parameter(engine, name, layer.spec.format)


def _scalars(layer: RankLayer, gemm: Gemm) -> dict[str, torch.Tensor]:
    """Every expert's own scalars, since the engine derives more from them than we overwrite.

    Up is given the gate's global scale, for engines that keep only one.
    """
    if not layer.target.format.has_global_scale:
        return {}
    down, scales = gemm == DOWN, layer.rank_tensors.input_scales
    activations = torch.tensor(scales.a2 if down else scales.a1, dtype=torch.float32)
    product = "output2_scale_scalar" if down else "output1_scale_gate_scalar"
    return scalar_values(gemm, layer.tensors[product][:, None] / activations, scales)


def _requant_fixed_point(matrices: Matrices) -> Matrices:
    """Nearly the same FP8 matrices, changed so that requantizing them changes no byte."""
    if "scales" not in matrices.parts:
        # The engines dequantize to float16, which loses the smallest weights.
        codes = matrices.parts["codes"]
        sizes = np.abs(E4M3[codes]) * matrices.global_scale.min()
        steady = np.where(sizes < 2**-10, np.uint8(0), codes)
        return Matrices(matrices.parts | {"codes": steady}, matrices.global_scale)
    # A block keeps its scale if it uses the whole range and is not almost zero.
    codes = matrices.parts["codes"].copy()
    codes[..., ::128, ::128] = _LARGEST_E4M3
    scales = np.maximum(matrices.parts["scales"], np.float32(2**-20))
    return Matrices({"codes": codes, "scales": scales}, matrices.global_scale)


def _load(engine: EngineLayer, name: str, gemm: Gemm, part: Part, matrices: torch.Tensor) -> None:
    """Put [roles, rows, columns] in the first local expert, as a checkpoint's would be."""
    parameter: Any = getattr(engine.module, name)
    if matrices.dtype == torch.uint8 and part == "scales" and parameter.element_size() > 1:
        matrices = matrices.view(torch.float8_e8m0fnu).to(parameter.dtype)  # exponents as floats
    elif matrices.dtype == torch.uint8:
        matrices = matrices.view(parameter.dtype)
    room = parameter.shape[1:] if part != "bias" else (parameter.shape[1], 1)
    # The engine may pad the hidden size only later, in its layout step.
    matrices = matrices[:, : room[0]] if gemm == DOWN else matrices[..., : room[1]]
    if engine.interleaved:
        parameter.data[0] = matrices.transpose(0, 1).reshape(parameter.shape[1:])
    else:
        load_expert(engine, name, gemm, matrices)
