"""A float32 executor that reads stored tensors as their kernel is documented to.

Activations are not rounded, so what it computes is exactly what the stored weights mean.
"""

from collections.abc import Mapping
from dataclasses import astuple

import numpy as np
import torch
import torch.nn.functional as F

from moeconv.experts import Gemm, Part
from moeconv.formats.decode import activate, multiply, situ, upload
from moeconv.targets.epilogue import Arithmetic, SoftClamp
from moeconv.targets.rank_tensors import RankTensors
from moeconv.targets.target import stored_name

# Tensors as they lie in a rank's file, for a few experts. One whose formulas only move rows may
# already be on the device.
Stored = Mapping[str, np.ndarray | torch.Tensor]


def run_experts(layer: RankTensors, stored: Stored, x: torch.Tensor) -> torch.Tensor:
    """One rank's term of each expert's output, for x [experts, tokens, hidden]."""
    spec, each = layer.spec, _arithmetic(layer, stored, len(x))
    x = F.pad(x.float(), (0, spec.padded_hidden - spec.hidden))
    projected = run_gemm(layer, spec.gemms[0], stored, x)
    gate, up = projected[:, 0], projected[:, -1]
    if clamps := [astuple(a.clamp) for a in each if a.clamp]:
        constants = x.new_tensor(clamps).T[..., None, None]
        if isinstance(each[0].clamp, SoftClamp):
            h = situ(gate, up, *constants)
        else:
            alpha, beta, gate_limit, up_limit = constants
            gate, up = gate.clamp(max=gate_limit), up.clamp(-up_limit, up_limit)
            h = (up + beta) * gate * torch.sigmoid(alpha * gate)
    else:
        h = activate(spec.activation, gate, up)
    y = run_gemm(layer, spec.gemms[1], stored, h)
    return y[:, 0, :, : spec.hidden]


def _arithmetic(layer: RankTensors, stored: Stored, experts: int) -> list[Arithmetic]:
    scalars = {name: np.broadcast_to(a, experts) for name, a in stored.items() if a.ndim < 2}
    return [
        layer.target.epilogue.arithmetic(layer.spec, {name: a[n] for name, a in scalars.items()})
        for n in range(experts)
    ]


def run_gemm(layer: RankTensors, gemm: Gemm, stored: Stored, x: torch.Tensor) -> torch.Tensor:
    """[experts, roles, tokens, rows], for x [experts, tokens, columns]. Both are real values."""
    scales = [getattr(each, gemm.name) for each in _arithmetic(layer, stored, len(x))]
    parts = {part: _read(layer, gemm, part, stored, x.device) for part in layer.part_formats}
    factors = [[(s.input, s.output[r], s.bias[r]) for r in range(len(gemm.roles))] for s in scales]
    before, after, of_bias = x.new_tensor(factors)[..., None, None].unbind(2)
    y = multiply(x * before[:, 0], layer.target.format, parts) * after
    return y + parts["bias"].mT * of_bias if "bias" in parts else y


def _read(
    layer: RankTensors, gemm: Gemm, part: Part, stored: Stored, device: torch.device
) -> torch.Tensor:
    """[experts, roles, rows, columns]"""
    layout, shape = layer.stored(part), layer.logical_shape(gemm, part)
    rows = stored[stored_name(gemm, part)]
    if isinstance(rows, np.ndarray):
        rows = upload(np.stack([layout.rows(expert, shape) for expert in rows]), device)
    numbers = layout.row_numbers(shape).ravel()
    index = upload(np.arange(len(rows))[:, None] * len(numbers) + numbers, device).flatten()
    return rows.reshape(-1, shape[-1]).index_select(0, index).view(-1, *shape)
