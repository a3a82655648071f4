"""What a target declares: all that one kernel demands of one format."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moeconv.experts import EVERY_ACTIVATION, ActivationName, Gemm, LayerSpec, Part, Shape
from moeconv.formats import Format
from moeconv.layouts.layout import Chain
from moeconv.targets.epilogue import Epilogue
from moeconv.transforms.transform import ValueTransform

_SUFFIXES = {"codes": "weights", "scales": "weights_scale"}  # FlashInfer's; others keep their own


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
    index_formulas: tuple[Callable[[np.ndarray, Shape], np.ndarray], ...]
    transposed: bool = False  # the kernel takes a view with the last two axes swapped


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
    call: str  # "module:object" in moeconv.kernels, which needs torch and is imported on use
    parts: dict[Part, TensorLayout]  # each of the format's, and "bias" if the kernel takes one
    epilogue: Epilogue = Epilogue()  # noqa: RUF009 (it is frozen)
    engines: tuple[str, ...] = ()  # those that ask for this layout, if not all do
    activations: tuple[ActivationName, ...] = EVERY_ACTIVATION
    transforms: tuple[ValueTransform, ...] = ()
    layout_version: int = 1

    @property
    def bias(self) -> TensorLayout | None:
        return self.parts.get("bias")

    @property
    def needs_input_scales(self) -> bool:
        return self.epilogue.needs_input_scales

    def stored(self, part: Part) -> TensorLayout:
        return self.parts[part]

    def transforms_for(self, spec: LayerSpec) -> list[ValueTransform]:
        return [step for step in self.transforms if step.concerns(spec)]
