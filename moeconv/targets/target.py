"""What a target declares: all that one kernel demands of one format."""

from dataclasses import dataclass

import numpy as np

from moeconv.experts import USUAL_ACTIVATIONS, ActivationName, Gemm, LayerSpec, Part, Shape
from moeconv.formats import Format
from moeconv.formats.dtypes import to_float32
from moeconv.layouts.layout import Chain
from moeconv.layouts.narrow import Narrow
from moeconv.targets.epilogue import Epilogue
from moeconv.targets.index_formulas import ROW_MOVES, Formula, row_numbers
from moeconv.targets.limits import Limits
from moeconv.transforms.transform import ValueTransform

_SUFFIXES = {"codes": "weights", "scales": "weights_scale"}  # FlashInfer's; others keep their own

AS_SOURCE = "as in the source"  # as a dtype: the layer's `scale_dtype`


def stored_name(gemm: Gemm, part: Part) -> str:
    return f"{gemm.name}_{_SUFFIXES.get(part, part)}"


@dataclass(frozen=True)
class TensorLayout:
    """How one part of an expert's matrices is stored.

    `layout` writes it. `index_formulas` say again, as the kernel addresses it, how it is read:
    the reference executor uses those alone, so a mistake in either one fails the check.
    """

    dtype: str
    layout: Chain
    index_formulas: tuple[Formula, ...]
    transposed: bool = False  # the kernel takes a view with the last two axes swapped

    @property
    def decoders(self) -> tuple[Formula, ...]:
        """The formulas as far as the last one that does more than move whole rows."""
        others = [n for n, formula in enumerate(self.index_formulas) if formula not in ROW_MOVES]
        return self.index_formulas[: max(others, default=-1) + 1]

    def rows(self, stored: np.ndarray, shape: Shape) -> np.ndarray:
        """One expert's [roles * rows, columns], with the rows left in their stored order."""
        for formula in self.decoders:
            stored = formula(stored, shape)
        return stored.reshape(-1, shape[-1])

    def row_numbers(self, shape: Shape) -> np.ndarray:
        """[roles, rows]: where among `rows` each one lies."""
        return row_numbers(self.index_formulas[len(self.decoders) :], shape)

    def narrowed(self, dtype: str) -> "TensorLayout":
        """Floats, in a type that holds them exactly."""

        def widen(stored: np.ndarray, shape: Shape) -> np.ndarray:
            return to_float32(stored, dtype)

        return TensorLayout(dtype, Chain(Narrow(dtype), self.layout), (widen, *self.index_formulas))


@dataclass(frozen=True)
class Alignment:
    gated: int  # of a rank's intermediate size
    ungated: int
    hidden: int

    def intermediate(self, gated: bool) -> int:
        return self.gated if gated else self.ungated


@dataclass(frozen=True)
class Target:
    name: str  # never changed: the tests pin the bytes under it
    backend: str
    format: Format
    archs: tuple[str, ...]  # of targets/gpus.py
    alignment: Alignment
    # "module:object" in moeconv.kernels, which needs torch and is imported on use. None: the engine
    # picks the kernel, and lays the weights out for it.
    call: str | None
    parts: dict[Part, TensorLayout]  # each of the format's, and "bias" if the kernel takes one
    epilogue: Epilogue = Epilogue()  # noqa: RUF009 (it is frozen)
    engines: tuple[str, ...] = ()  # those that ask for this layout, if not all do
    activations: tuple[ActivationName, ...] = USUAL_ACTIVATIONS
    limits: Limits = Limits()  # noqa: RUF009
    transforms: tuple[ValueTransform, ...] = ()
    layout_version: int = 1
    safe_alignment: int = 1  # of a rank's intermediate size, unless `--align` gives one

    @property
    def bias(self) -> TensorLayout | None:
        return self.parts.get("bias")

    @property
    def needs_input_scales(self) -> bool:
        return self.epilogue.needs_input_scales

    @property
    def kernel_ready(self) -> bool:
        return self.call is not None

    @property
    def keeps_scale_dtype(self) -> bool:
        return any(part.dtype == AS_SOURCE for part in self.parts.values())

    def stored(self, part: Part, scale_dtype: str | None = None) -> TensorLayout:
        stored = self.parts[part]
        return stored.narrowed(scale_dtype or "F32") if stored.dtype == AS_SOURCE else stored

    def transforms_for(self, spec: LayerSpec) -> list[ValueTransform]:
        return [step for step in self.transforms if step.concerns(spec)]
