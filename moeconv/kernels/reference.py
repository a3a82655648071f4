"""A float32 executor that reads stored tensors as their kernel is documented to.

Activations are not rounded, so what it computes is exactly what the stored weights mean.
"""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F

from moeconv.experts import Gemm, Part
from moeconv.formats.decode import activate, multiply, situ, upload
from moeconv.targets.epilogue import GemmScales, SoftClamp
from moeconv.targets.rank_tensors import RankTensors
from moeconv.targets.target import stored_name


def run_expert(
    layer: RankTensors, stored: Mapping[str, np.ndarray], x: torch.Tensor
) -> torch.Tensor:
    """One rank's term of an expert's output. `stored` holds that expert's tensors alone."""
    spec = layer.spec
    arithmetic = layer.target.epilogue.arithmetic(spec, stored)

    def product(gemm: Gemm, scales: GemmScales, x: torch.Tensor) -> list[torch.Tensor]:
        parts = {part: _read(layer, gemm, part, stored) for part in layer.part_formats}
        results = []
        for role in range(len(gemm.roles)):
            matrix = {part: array[role] for part, array in parts.items()}
            y = multiply(x * scales.input, layer.target.format, matrix) * scales.output[role]
            bias = upload(matrix["bias"][:, 0], x.device) if "bias" in matrix else 0
            results.append(y + bias * scales.bias[role])
        return results

    x = F.pad(x.float(), (0, spec.padded_hidden - spec.hidden))
    projected = product(spec.gemms[0], arithmetic.gemm1, x)
    gate, up = projected[0], projected[-1]
    if isinstance(clamp := arithmetic.clamp, SoftClamp):
        h = situ(gate, up, clamp.gate_limit, clamp.up_limit)
    elif clamp:
        gate, up = gate.clamp(max=clamp.gate_limit), up.clamp(-clamp.up_limit, clamp.up_limit)
        h = (up + clamp.beta) * gate * torch.sigmoid(clamp.alpha * gate)
    else:
        h = activate(spec.activation, gate, up)
    (y,) = product(spec.gemms[1], arithmetic.gemm2, h)
    return y[:, : spec.hidden]


def _read(
    layer: RankTensors, gemm: Gemm, part: Part, stored: Mapping[str, np.ndarray]
) -> np.ndarray:
    array = stored[stored_name(gemm, part)]
    for formula in layer.stored(part).index_formulas:
        array = formula(array, layer.logical_shape(gemm, part))
    return array
