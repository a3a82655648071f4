"""A rank's stored tensors: their names and shapes, their contents, and the way back."""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from moeconv.experts import Gemm, InputScales, LayerSpec, Matrices, Part, Shape
from moeconv.formats import PartFormat
from moeconv.formats.dtypes import nbytes
from moeconv.layouts.arrays import copy
from moeconv.layouts.layout import dense
from moeconv.layouts.rearrange import split_axes
from moeconv.targets.epilogue import Arrays
from moeconv.targets.target import Target, TensorLayout, stored_name


def pack_input_scales(by_gemm: Iterable[np.ndarray]) -> str:
    """Base64 of float32 [experts, gate, up and down]: as numbers, they would swamp a manifest."""
    return base64.b64encode(np.hstack([*by_gemm]).astype("<f4").tobytes()).decode()


@dataclass(frozen=True)
class RankTensors:
    """One layer on one target. Every rank has the same tensors, for its own experts."""

    target: Target
    spec: LayerSpec
    input_scales: InputScales = InputScales()  # noqa: RUF009 (it is frozen)
    packed_input_scales: str | None = None  # each expert's own; see `pack_input_scales`

    @property
    def expert_input_scales(self) -> dict[Gemm, np.ndarray]:
        """[all experts, roles], by GEMM. Where none were recorded, they are the layer's."""
        first, second = self.spec.gemms
        roles, largest = len(first.roles), self.input_scales
        if self.packed_input_scales:
            values = np.frombuffer(base64.b64decode(self.packed_input_scales, validate=True), "<f4")
        else:
            values = np.array(([largest.a1] * roles + [largest.a2]) * self.spec.experts, "<f4")
        table = values.reshape(self.spec.experts, roles + 1)
        return {first: table[:, :roles], second: table[:, roles:]}

    @property
    def part_formats(self) -> dict[Part, PartFormat]:
        return self.target.format.part_formats(self.spec.biased)

    @property
    def transposed(self) -> set[str]:
        """The tensors that the kernel takes as a view with the last two axes swapped."""
        parts = [part for part in self.part_formats if self.stored(part).transposed]
        return {stored_name(gemm, part) for gemm in self.spec.gemms for part in parts}

    def stored(self, part: Part) -> TensorLayout:
        return self.target.stored(part, self.spec.scale_dtype)

    def logical_shape(self, gemm: Gemm, part: Part) -> Shape:
        """[roles, rows, columns] of one expert on one rank, before any layout."""
        size = gemm.size(self.spec.padded_hidden, self.spec.rank_intermediate)
        return (len(gemm.roles), *self.part_formats[part].shape(*size))

    def inventory(self, experts: int) -> dict[str, tuple[str, Shape]]:
        """Each tensor's dtype and shape, in the order of the file: the largest first."""
        tensors = {}
        for part in self.part_formats:
            stored = self.stored(part)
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
        return self.target.epilogue.layer_scalars(self.input_scales)

    def expert_scalars(self, gemm: Gemm, global_scale: np.ndarray) -> Arrays:
        return self.target.epilogue.expert_scalars(self.spec, gemm, global_scale, self.input_scales)

    def in_kernel_units(self, gemm: Gemm, matrices: Matrices) -> dict[Part, np.ndarray]:
        """The parts with the values that the kernel takes, still in checkpoint order."""
        if "bias" not in matrices.parts:
            return matrices.parts
        unit = self.bias_unit(gemm, matrices.global_scale)[..., None, None]
        return {**matrices.parts, "bias": matrices.parts["bias"] / unit}

    def lay_out(self, gemm: Gemm, matrices: Matrices) -> Arrays:
        """Views that, read in C order, are these experts' slice of each stored tensor."""
        return self.lay_out_parts(gemm, matrices) | self.expert_scalars(gemm, matrices.global_scale)

    def lay_out_parts(self, gemm: Gemm, matrices: Matrices) -> Arrays:
        return {
            stored_name(gemm, part): self.stored(part).layout.apply(array, array.shape[1:])
            for part, array in self.in_kernel_units(gemm, matrices).items()
        }

    def undo(self, gemm: Gemm, part: Part, stored: np.ndarray) -> np.ndarray:
        """[experts, roles, rows, columns] again, from a slice of a stored tensor."""
        shape = self.logical_shape(gemm, part)
        return dense(self.stored(part).layout.undo(stored, shape), shape)

    def undo_into(self, target: np.ndarray, gemm: Gemm, part: Part, stored: np.ndarray) -> None:
        """As `undo`, with no array in between."""
        shape = self.logical_shape(gemm, part)
        view, _ = split_axes(self.stored(part).layout.undo(stored, shape), shape)
        copy(split_axes(target, view.shape[1:])[0], view)

    def restore(self, gemm: Gemm, tensors: Mapping[str, np.ndarray]) -> Matrices:
        """The inverse of `lay_out`. Global scales and scaled biases are exact only to rounding."""
        parts = {p: self.undo(gemm, p, tensors[stored_name(gemm, p)]) for p in self.part_formats}
        global_scale = self.target.epilogue.global_scale(
            self.spec, gemm, tensors, self.input_scales
        )
        if "bias" in parts:
            parts["bias"] = parts["bias"] * self.bias_unit(gemm, global_scale)[..., None, None]
        return Matrices(parts, global_scale)

    def bias_unit(self, gemm: Gemm, global_scale: np.ndarray) -> np.ndarray:
        return self.target.epilogue.bias_unit(gemm, global_scale, self.input_scales)
