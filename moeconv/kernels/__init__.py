"""The targets. One file holds all that a kernel demands of a format."""

import copyreg

from moeconv.kernels import (
    cutile_nvfp4,
    cutlass_fp8_block,
    cutlass_fp8_tensor,
    cutlass_mxfp4,
    cutlass_mxfp8,
    cutlass_nvfp4,
    deepgemm_fp8_block,
    deepgemm_mxfp4,
    deepgemm_mxfp8,
    trtllm_fp8_block,
    trtllm_fp8_tensor,
    trtllm_mxfp4,
    trtllm_mxfp8,
    trtllm_nvfp4,
)
from moeconv.kernels.target import ENGINES, Target

# In order of preference.
TARGETS = (
    trtllm_nvfp4.TARGET,
    trtllm_mxfp4.TARGET,
    trtllm_mxfp8.TARGET,
    trtllm_fp8_block.SHUFFLED,
    trtllm_fp8_block.PLAIN,
    trtllm_fp8_tensor.TARGET,
    cutlass_nvfp4.TARGET,
    cutlass_mxfp4.SM100,
    cutlass_mxfp4.SM90,
    cutlass_mxfp8.TARGET,
    cutlass_fp8_block.TARGET,
    cutlass_fp8_tensor.TARGET,
    deepgemm_mxfp4.TARGET,
    deepgemm_mxfp8.TARGET,
    deepgemm_fp8_block.SM100,
    deepgemm_fp8_block.SM90,
    cutile_nvfp4.TARGET,
)
BACKENDS = tuple(dict.fromkeys(target.backend for target in TARGETS))
ARCHS = tuple(dict.fromkeys(arch for target in TARGETS for arch in target.archs))

__all__ = ["ARCHS", "BACKENDS", "ENGINES", "TARGETS", "Target", "find_target"]


def find_target(
    backend: str, arch: str, engine: str, format: str, layout_version: int | None = None
) -> Target | None:
    """The target of this layout version, or else the newest, which is the one to write."""
    found = [
        target
        for target in TARGETS
        if (target.backend, target.format.name) == (backend, format)
        and arch in target.archs
        and engine in target.engines
        and layout_version in (None, target.layout_version)
    ]
    return max(found, key=lambda target: target.layout_version, default=None)


def _named(name: str) -> Target:
    return next(target for target in TARGETS if target.name == name)


# Workers in other processes look a target up, since its functions cannot be pickled.
copyreg.pickle(Target, lambda target: (_named, (target.name,)))
