"""A float32 executor that reads stored tensors as their kernel is documented to.

Activations are not rounded, so what it computes is exactly what the stored weights mean.
"""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F

from moeconv.experts import Gemm, Part
from moeconv.formats.decode import activate, multiply, upload
from moeconv.targets.rank_tensors import RankTensors
from moeconv.targets.target import stored_name


def run_expert(
    layer: RankTensors, stored: Mapping[str, np.ndarray], x: torch.Tensor
) -> torch.Tensor:
    """One rank's share of an expert's output. `stored` holds that expert's tensors alone."""
    spec, raw = layer.spec, layer.target.raw_epilogue

    def scalar(name: str) -> float:
        return float(stored.get(name, 1.0))

    def product(gemm: Gemm, x: torch.Tensor, scalars: list[float]) -> list[torch.Tensor]:
        parts = {part: _read(layer, gemm, part, stored) for part in layer.part_formats}
        results = []
        for role, scale in enumerate(scalars):
            scales = parts["scales"][role] if "scales" in parts else None
            y = multiply(x, layer.target.format, parts["codes"][role], scales)
            bias = upload(parts["bias"][role, :, 0], x.device) if "bias" in parts else 0
            results.append((y + bias) * scale if raw else y * scale + bias)
        return results

    # The kernel's intermediate values are quantized, so they are a2_gscale times the real ones.
    gate_scalar, a2_gscale = scalar("output1_scale_gate_scalar"), scalar("a2_gscale")
    up_scalar = scalar("output1_scale_scalar") / a2_gscale
    if layer.target.one_gemm1_scalar:
        up_scalar = gate_scalar if spec.activation.gated else 1.0

    first, second = spec.gemms
    x = F.pad(x.float(), (0, spec.padded_hidden - spec.hidden)) * scalar("a1_gscale")
    if not spec.activation.gated:
        (up,) = product(first, x, [gate_scalar])
        h = activate(spec.activation, up, up) * up_scalar
    elif "gemm1_clamp_limit" not in stored:
        h = activate(spec.activation, *product(first, x, [gate_scalar, up_scalar]))
    else:
        gate, up = product(first, x, [gate_scalar, up_scalar])
        gate_unit, up_unit = (gate_scalar, up_scalar) if raw else (1.0, 1.0)
        limit = scalar("gemm1_clamp_limit")
        gate = gate.clamp(max=limit * gate_unit)
        up = up.clamp(-limit * up_unit, limit * up_unit) + scalar("gemm1_beta") * up_unit
        h = up * gate * torch.sigmoid(scalar("gemm1_alpha") * gate)
    (y,) = product(second, h * a2_gscale, [scalar("output2_scale_scalar")])
    return y[:, : spec.hidden]


def _read(
    layer: RankTensors, gemm: Gemm, part: Part, stored: Mapping[str, np.ndarray]
) -> np.ndarray:
    array = stored[stored_name(gemm, part)]
    for step in layer.target.stored(part).index_formulas:
        array = step(array, layer.logical_shape(gemm, part))
    return array
