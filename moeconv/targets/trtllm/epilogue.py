"""The FP4 kernel adds its biases and clamps on the accumulators, before it scales them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from moeconv.experts import Gemm, InputScales, LayerSpec
from moeconv.targets.epilogue import Arithmetic, StaticInputScales, dequantize, read_clamp


@dataclass(frozen=True)
class BiasBeforeScales(StaticInputScales):
    def bias_unit(self, gemm: Gemm, global_scale: np.ndarray, inputs: InputScales) -> np.ndarray:
        return dequantize(gemm, global_scale, inputs)

    def arithmetic(self, spec: LayerSpec, stored: Mapping[str, np.ndarray]) -> Arithmetic:
        plain = super().arithmetic(spec, stored)
        gemm1, gemm2 = (replace(gemm, bias=gemm.output) for gemm in (plain.gemm1, plain.gemm2))
        return Arithmetic(gemm1, gemm2, read_clamp(stored, *gemm1.output))
