"""What a target declares: all that one kernel demands of one format."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moeconv.experts import EVERY_ACTIVATION, ActivationName, Gemm, LayerSpec, Part, Shape
from moeconv.formats import Format
from moeconv.layouts.layout import Chain
from moeconv.transforms.transform import ValueTransform

_SUFFIXES: dict[Part, str] = {"codes": "weights", "scales": "weights_scale", "bias": "bias"}


def stored_name(gemm: Gemm, part: Part) -> str:
    return f"{gemm.name}_{_SUFFIXES[part]}"


@dataclass(frozen=True)
class TensorLayout:
    """How one part of an expert's matrices is stored.

    `layout` writes it. `reading` says again, in the kernel's own index formulas, how it is read:
    the reference executor uses that alone, so a mistake in either one fails the check.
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
    codes: TensorLayout
    scales: TensorLayout | None = None
    bias: TensorLayout | None = None
    engines: tuple[str, ...] = ()  # those that ask for this layout, if not all do
    activations: tuple[ActivationName, ...] = EVERY_ACTIVATION
    needs_input_scales: bool = False
    # Whether biases, beta and the clamp act on the accumulators before the scalars do.
    raw_epilogue: bool = False
    one_gemm1_scalar: bool = False  # the kernel applies the gate's scalar to up as well
    transforms: tuple[ValueTransform, ...] = ()
    layout_version: int = 1

    def stored(self, part: Part) -> TensorLayout:
        stored = {"codes": self.codes, "scales": self.scales, "bias": self.bias}[part]
        assert stored, f"{self.name} stores no {part}"
        return stored

    def transforms_for(self, spec: LayerSpec) -> list[ValueTransform]:
        return [step for step in self.transforms if step.concerns(spec)]
