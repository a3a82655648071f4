"""Epilogues: the scalars that a kernel applies around its two GEMMs.

Each writes its scalars, restores the global scales from them, and states apart from both how its
kernel applies them. The reference executor uses only that statement, so a mistake in either fails.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from moeconv.errors import Refusal
from moeconv.experts import DOWN, Gemm, InputScales, LayerSpec

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Clamp:
    alpha: float
    beta: float
    gate_limit: float
    up_limit: float


@dataclass(frozen=True)
class SoftClamp:
    """SiTU's two limits, which each apply through a tanh."""

    gate_limit: float
    up_limit: float


@dataclass(frozen=True)
class GemmScales:
    """output[role] = (input * `input`) @ weights[role].T * `output`[role] + bias * `bias`[role]"""

    input: float = 1.0
    output: tuple[float, ...] = (1.0, 1.0)
    bias: tuple[float, ...] = (1.0, 1.0)


@dataclass(frozen=True)
class Arithmetic:
    """What a kernel does with one expert's stored scalars."""

    gemm1: GemmScales
    gemm2: GemmScales
    clamp: Clamp | SoftClamp | None


@dataclass(frozen=True)
class Epilogue:
    """For formats with no global scale: it stores only the activation's constants."""

    takes_input_scales = False  # the layer's, if the source has them
    needs_input_scales = False

    def layer_scalars(self, inputs: InputScales) -> Arrays:
        """The float32 tensors with no axis."""
        return {}

    def expert_scalars(
        self, spec: LayerSpec, gemm: Gemm, global_scale: np.ndarray, inputs: InputScales
    ) -> Arrays:
        """The float32 [experts] tensors that follow from one GEMM's [experts, roles] scales."""
        activation = spec.activation
        if gemm == DOWN or not activation.constants:
            return {}
        unit = self.bias_unit(gemm, global_scale, inputs)
        if activation.linear_beta:  # SiTU's act on real values
            return {
                "gemm1_alpha": np.full(len(unit), activation.beta, np.float32),
                "gemm1_beta": np.full(len(unit), activation.linear_beta, np.float32),
            }
        return {
            "gemm1_alpha": np.full(len(unit), activation.alpha, np.float32),
            "gemm1_beta": np.float32(activation.beta) / unit[:, -1],
            "gemm1_clamp_limit": np.float32(activation.limit) / unit[:, 0],
        }

    def bias_unit(self, gemm: Gemm, global_scale: np.ndarray, inputs: InputScales) -> np.ndarray:
        """[experts, roles]: what biases, beta and the clamp's limit are stored divided by."""
        return np.ones_like(global_scale)

    def global_scale(
        self, spec: LayerSpec, gemm: Gemm, stored: Mapping[str, np.ndarray], inputs: InputScales
    ) -> np.ndarray:
        """The inverse of `expert_scalars`, exact only to rounding."""
        return np.ones((len(stored["gemm1_weights"]), len(gemm.roles)), np.float32)

    def arithmetic(self, spec: LayerSpec, stored: Mapping[str, np.ndarray]) -> Arithmetic:
        return Arithmetic(GemmScales(), GemmScales(), read_clamp(stored))


def read_clamp(
    stored: Mapping[str, np.ndarray], gate_unit: float = 1.0, up_unit: float = 1.0
) -> Clamp | SoftClamp | None:
    if "gemm1_alpha" not in stored:
        return None
    if "gemm1_clamp_limit" not in stored:
        return SoftClamp(float(stored["gemm1_alpha"]), float(stored["gemm1_beta"]))
    alpha, beta, limit = (float(stored[f"gemm1_{n}"]) for n in ("alpha", "beta", "clamp_limit"))
    return Clamp(alpha, beta * up_unit, limit * gate_unit, limit * up_unit)


def dequantize(gemm: Gemm, global_scale: np.ndarray, inputs: InputScales) -> np.ndarray:
    """What turns a GEMM's accumulators into real values."""
    return global_scale * np.float32(inputs.a2 if gemm == DOWN else inputs.a1)


@dataclass(frozen=True)
class OutputScales(Epilogue):
    """FlashInfer's three `output*_scale*` scalars, for inputs that are not quantized."""

    def expert_scalars(
        self, spec: LayerSpec, gemm: Gemm, global_scale: np.ndarray, inputs: InputScales
    ) -> Arrays:
        with np.errstate(all="ignore"):
            real = dequantize(gemm, global_scale, inputs)
            linear = real[:, -1] if spec.activation.scales_with_up else np.ones_like(real[:, -1])
            first = {
                "output1_scale_scalar": linear * (1 / np.float32(inputs.a2)),
                "output1_scale_gate_scalar": real[:, 0],
            }
        scalars = {"output2_scale_scalar": real[:, 0]} if gemm == DOWN else first
        for name, values in scalars.items():
            if not ((values >= np.finfo(np.float32).tiny) & (values < np.inf)).all():
                raise Refusal(
                    f"{name}, a global scale times an input scale, leaves float32's range: the "
                    "checkpoint's scales are damaged.",
                    "Export it again.",
                    code="bad_values",
                )
        return scalars | super().expert_scalars(spec, gemm, global_scale, inputs)

    def global_scale(
        self, spec: LayerSpec, gemm: Gemm, stored: Mapping[str, np.ndarray], inputs: InputScales
    ) -> np.ndarray:
        real = np.ones((len(stored["gemm1_weights"]), len(gemm.roles)), np.float32)
        if gemm == DOWN:
            real[:, 0] = stored["output2_scale_scalar"]
        else:
            real[:] = stored["output1_scale_gate_scalar"][:, None]
            if spec.activation.scales_with_up:
                real[:, 1] = stored["output1_scale_scalar"] * np.float32(inputs.a2)
        return real / dequantize(gemm, np.ones_like(real), inputs)

    def arithmetic(self, spec: LayerSpec, stored: Mapping[str, np.ndarray]) -> Arithmetic:
        # The second GEMM's input is quantized: `output1_scale_scalar` includes `a2_gscale`.
        a1, a2 = (float(stored.get(name, 1.0)) for name in ("a1_gscale", "a2_gscale"))
        gate, linear = (float(stored[f"output1_scale{n}_scalar"]) for n in ("_gate", ""))
        up, between = (linear / a2, a2) if spec.activation.scales_with_up else (gate, linear)
        return Arithmetic(
            GemmScales(a1, (gate, up)),
            GemmScales(between, (float(stored["output2_scale_scalar"]),)),
            read_clamp(stored),
        )


@dataclass(frozen=True)
class StaticInputScales(OutputScales):
    """The same, for a kernel that quantizes each GEMM's input by one calibrated scale."""

    takes_input_scales = needs_input_scales = True

    def layer_scalars(self, inputs: InputScales) -> Arrays:
        reciprocals = 1 / np.array([inputs.a1, inputs.a2], np.float32)
        return {"a1_gscale": reciprocals[0, ...], "a2_gscale": reciprocals[1, ...]}
