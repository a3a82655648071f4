"""Any format, as an engine holds it before its own layout step: gate, then up, and linear scales.

No kernel is named, so these shards suit every kernel and GPU that the engine has for the format.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from moeconv.experts import EVERY_ACTIVATION, Gemm, InputScales, LayerSpec
from moeconv.formats import FORMATS, FP8_BLOCK, INT4, Format, PartFormat
from moeconv.formats.dtypes import storage_dtype
from moeconv.formats.format import WHOLE_ROW
from moeconv.targets import storage
from moeconv.targets.epilogue import Arithmetic, Arrays, Epilogue, GemmScales
from moeconv.targets.gpus import ANY_ARCH
from moeconv.targets.target import AS_SOURCE, Alignment, Target, TensorLayout
from moeconv.transforms.merge_scales import MERGE_SCALES

PORTABLE = "portable"

_SAFE_ALIGNMENT = 128  # the most that any of the engines' kernels asks, but for these:
_SAFE_ALIGNMENTS = {INT4.name: 256}  # trtllm-gen's

# Both engines apply the gate's scale to up too, or requantize one of the two.
_MERGE_SCALES = dataclasses.replace(
    MERGE_SCALES,
    reason="gate and up have different global scales, and an engine's own layout step keeps one",
)


@dataclass(frozen=True)
class _NoScalars(Epilogue):
    """The engine takes the activation's constants from its config."""

    takes_input_scales = True

    def expert_scalars(
        self, spec: LayerSpec, gemm: Gemm, global_scale: np.ndarray, inputs: InputScales
    ) -> Arrays:
        return {}


@dataclass(frozen=True)
class _GlobalScales(_NoScalars):
    def expert_scalars(
        self, spec: LayerSpec, gemm: Gemm, global_scale: np.ndarray, inputs: InputScales
    ) -> Arrays:
        return {global_scale_name(gemm): global_scale[:, 0].copy()}

    def global_scale(
        self, spec: LayerSpec, gemm: Gemm, stored: Mapping[str, np.ndarray], inputs: InputScales
    ) -> np.ndarray:
        return np.repeat(stored[global_scale_name(gemm)][:, None], len(gemm.roles), axis=1)

    def arithmetic(self, spec: LayerSpec, stored: Mapping[str, np.ndarray]) -> Arithmetic:
        first, second = (float(stored[global_scale_name(gemm)]) for gemm in spec.gemms)
        return Arithmetic(GemmScales(output=(first, first)), GemmScales(output=(second,)), None)


def global_scale_name(gemm: Gemm) -> str:
    return f"{gemm.name}_global_scale"


def _plain(part: PartFormat) -> TensorLayout:
    if part.values is not None:
        in_bytes = storage_dtype(part.dtypes[0]).itemsize == 1
        return storage.gate_first(part.dtypes[0] if in_bytes else "U8")
    # Engines hold floats as float32, but for group scales, which are too many for that.
    grouped = part.block[0] == 1 and part.block[1] != WHOLE_ROW
    return storage.gate_first(AS_SOURCE if grouped else "F32")


def _target(format: Format) -> Target:
    block = max(n for part in format.parts.values() for n in part.block if n != WHOLE_ROW)
    return Target(
        name=f"portable-{format.name}",
        backend=PORTABLE,
        format=format,
        archs=(ANY_ARCH,),
        alignment=Alignment(gated=block, ungated=block, hidden=block),
        safe_alignment=max(block, _SAFE_ALIGNMENTS.get(format.name, _SAFE_ALIGNMENT)),
        call=None,
        parts={name: _plain(part) for name, part in format.parts.items()}
        | {"bias": storage.PLAIN_BIAS},
        epilogue=_GlobalScales() if format.has_global_scale else _NoScalars(),
        activations=EVERY_ACTIVATION,
        transforms=(_MERGE_SCALES,) if format.has_global_scale else (),
    )


TARGETS = tuple(map(_target, FORMATS.values()))


def _finer(size: int) -> Target:
    """For ranks that end inside a block. Each scale is repeated over squares of this size."""
    scales = dataclasses.replace(FP8_BLOCK.parts["scales"], block=(size, size))
    format = dataclasses.replace(FP8_BLOCK, parts=FP8_BLOCK.parts | {"scales": scales})
    whole = _target(FP8_BLOCK)
    alignment = dataclasses.replace(whole.alignment, gated=size, ungated=size)
    return dataclasses.replace(whole, format=format, alignment=alignment, layout_version=size)


FINER_TARGETS = {size: _finer(size) for size in (64, 32)}  # the engines refine no further
