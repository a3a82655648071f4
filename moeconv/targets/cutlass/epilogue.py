"""These kernels scale gate and up by one scalar, and never read `output1_scale_scalar`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from moeconv.experts import LayerSpec
from moeconv.targets.epilogue import Arithmetic, StaticInputScales


@dataclass(frozen=True)
class OneGemm1Scale(StaticInputScales):
    def arithmetic(self, spec: LayerSpec, stored: Mapping[str, np.ndarray]) -> Arithmetic:
        plain = super().arithmetic(spec, stored)
        return replace(
            plain,
            gemm1=replace(plain.gemm1, output=plain.gemm1.output[:1] * 2),
            gemm2=replace(plain.gemm2, input=float(stored["a2_gscale"])),
        )
