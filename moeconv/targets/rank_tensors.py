"""A rank's stored tensors: their names and shapes, their contents, and the way back."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from moeconv.errors import Refusal
from moeconv.experts import DOWN, Gemm, InputScales, LayerSpec, Matrices, Part, Shape
from moeconv.formats import PartFormat
from moeconv.io.dtypes import nbytes
from moeconv.layouts.layout import dense
from moeconv.targets.target import Target, stored_name

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class RankTensors:
    """One layer on one target. Every rank has the same tensors, for its own experts."""

    target: Target
    spec: LayerSpec
    input_scales: InputScales = InputScales()  # noqa: RUF009 (it is frozen)

    @property
    def part_formats(self) -> dict[Part, PartFormat]:
        return self.target.format.part_formats(self.spec.biased)

    def logical_shape(self, gemm: Gemm, part: Part) -> Shape:
        """[roles, rows, columns] of one expert on one rank, before any layout."""
        size = gemm.size(self.spec.padded_hidden, self.spec.rank_intermediate)
        return (len(gemm.roles), *self.part_formats[part].shape(*size))

    def inventory(self, experts: int) -> dict[str, tuple[str, Shape]]:
        """Each tensor's dtype and shape, in the order of the file: the largest first."""
        tensors = {}
        for part in self.part_formats:
            stored = self.target.stored(part)
            for gemm in self.spec.gemms:
                shape = stored.layout.shape(self.logical_shape(gemm, part))
                tensors[stored_name(gemm, part)] = stored.dtype, (experts, *shape)
        for gemm in self.spec.gemms:
            ones = np.ones((1, len(gemm.roles)), np.float32)
            tensors |= dict.fromkeys(self.expert_scalars(gemm, ones), ("F32", (experts,)))
        return tensors | dict.fromkeys(self.layer_scalars(), ("F32", ()))

    def nbytes(self, experts: int) -> int:
        return sum(nbytes(*tensor) for tensor in self.inventory(experts).values())

    def layer_scalars(self) -> Arrays:
        if not self.target.needs_input_scales:
            return {}
        reciprocals = 1 / np.array([self.input_scales.a1, self.input_scales.a2], np.float32)
        return {"a1_gscale": reciprocals[0, ...], "a2_gscale": reciprocals[1, ...]}

    def expert_scalars(self, gemm: Gemm, global_scale: np.ndarray) -> Arrays:
        """The float32 [experts] tensors that follow from one GEMM's global scales."""
        scalars: Arrays = {}
        with np.errstate(all="ignore"):
            dequantize = self._dequantize(gemm, global_scale)
            gate, up = dequantize[:, 0], dequantize[:, -1]
            if self.target.format.has_global_scale and gemm == DOWN:
                scalars["output2_scale_scalar"] = up
            elif self.target.format.has_global_scale:
                linear = up if self.spec.activation.gated else np.ones_like(up)
                scalars["output1_scale_scalar"] = linear * (1 / np.float32(self.input_scales.a2))
                scalars["output1_scale_gate_scalar"] = gate
            for name, values in scalars.items():
                if not ((values >= np.finfo(np.float32).tiny) & (values < np.inf)).all():
                    raise Refusal(
                        f"{name}, a global scale times an input scale, leaves float32's range: "
                        "the checkpoint's scales are damaged. Export it again."
                    )
        activation = self.spec.activation
        if gemm != DOWN and activation.limit is not None:
            one = np.ones_like(gate)
            gate, up = (gate, up) if self.target.raw_epilogue else (one, one)
            scalars["gemm1_alpha"] = np.float32(activation.alpha) * one
            scalars["gemm1_beta"] = np.float32(activation.beta) / up
            scalars["gemm1_clamp_limit"] = np.float32(activation.limit) / gate
        return scalars

    def in_kernel_units(self, gemm: Gemm, matrices: Matrices) -> dict[Part, np.ndarray]:
        """The parts with the values that the kernel takes, still in checkpoint order."""
        if "bias" not in matrices.parts or not self.target.raw_epilogue:
            return matrices.parts
        dequantize = self._dequantize(gemm, matrices.global_scale)
        return {**matrices.parts, "bias": matrices.parts["bias"] / dequantize[..., None, None]}

    def lay_out(self, gemm: Gemm, matrices: Matrices) -> Arrays:
        """Views that, read in C order, are these experts' stretch of each stored tensor."""
        laid_out = {
            stored_name(gemm, part): self.target.stored(part).layout.apply(array, array.shape[1:])
            for part, array in self.in_kernel_units(gemm, matrices).items()
        }
        return laid_out | self.expert_scalars(gemm, matrices.global_scale)

    def undo(self, gemm: Gemm, part: Part, stored: np.ndarray) -> np.ndarray:
        """[experts, roles, rows, columns] again, from a stretch of a stored tensor."""
        shape = self.logical_shape(gemm, part)
        return dense(self.target.stored(part).layout.undo(stored, shape), shape)

    def restore(self, gemm: Gemm, tensors: Mapping[str, np.ndarray]) -> Matrices:
        """The inverse of `lay_out`. Global scales and raw biases are exact only to rounding."""
        parts = {p: self.undo(gemm, p, tensors[stored_name(gemm, p)]) for p in self.part_formats}
        dequantize = np.ones(parts["codes"].shape[:2], np.float32)
        if self.target.format.has_global_scale and gemm == DOWN:
            dequantize[:, 0] = tensors["output2_scale_scalar"]
        elif self.target.format.has_global_scale:
            dequantize[:, -1] = tensors["output1_scale_scalar"] * np.float32(self.input_scales.a2)
            dequantize[:, 0] = tensors["output1_scale_gate_scalar"]
        if "bias" in parts and self.target.raw_epilogue:
            parts["bias"] = parts["bias"] * dequantize[..., None, None]
        return Matrices(parts, dequantize / self._dequantize(gemm, np.ones_like(dequantize)))

    def _dequantize(self, gemm: Gemm, global_scale: np.ndarray) -> np.ndarray:
        """What turns the GEMM's accumulators into real values."""
        input_scale = self.input_scales.a2 if gemm == DOWN else self.input_scales.a1
        return global_scale * np.float32(input_scale)
