"""The targets. Each declares the bytes that one kernel takes for one format."""

import copyreg

from moeconv.targets import portable
from moeconv.targets.cutile import nvfp4 as cutile_nvfp4
from moeconv.targets.cutlass import fp8_block as cutlass_fp8_block
from moeconv.targets.cutlass import fp8_tensor as cutlass_fp8_tensor
from moeconv.targets.cutlass import mxfp4 as cutlass_mxfp4
from moeconv.targets.cutlass import mxfp8 as cutlass_mxfp8
from moeconv.targets.cutlass import nvfp4 as cutlass_nvfp4
from moeconv.targets.deepgemm import fp8_block as deepgemm_fp8_block
from moeconv.targets.deepgemm import mxfp4 as deepgemm_mxfp4
from moeconv.targets.deepgemm import mxfp8 as deepgemm_mxfp8
from moeconv.targets.gpus import ANY_ARCH, ARCHS
from moeconv.targets.target import Target
from moeconv.targets.trtllm import fp8_block as trtllm_fp8_block
from moeconv.targets.trtllm import fp8_tensor as trtllm_fp8_tensor
from moeconv.targets.trtllm import int4 as trtllm_int4
from moeconv.targets.trtllm import mxfp4 as trtllm_mxfp4
from moeconv.targets.trtllm import mxfp8 as trtllm_mxfp8
from moeconv.targets.trtllm import nvfp4 as trtllm_nvfp4

# In order of preference.
TARGETS = (
    trtllm_nvfp4.TARGET,
    trtllm_mxfp4.TARGET,
    trtllm_mxfp8.TARGET,
    trtllm_fp8_block.SHUFFLED,
    trtllm_fp8_block.PLAIN,
    trtllm_fp8_tensor.TARGET,
    trtllm_int4.TARGET,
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
    *portable.TARGETS,
)
BACKENDS = tuple(dict.fromkeys(target.backend for target in TARGETS))
# If none is asked for.
DEFAULT_ARCHS = tuple(dict.fromkeys(target.archs[0] for target in TARGETS if target.kernel_ready))

__all__ = ["BACKENDS", "DEFAULT_ARCHS", "TARGETS", "Target", "find_target"]


def find_target(
    backend: str, arch: str, engine: str, format: str, layout_version: int | None = None
) -> Target | None:
    """The target of this layout version, or else the newest, which is the one to write."""
    alike = ARCHS[arch].runs_like if arch in ARCHS else None
    found = [
        target
        for target in (TARGETS if layout_version is None else _every_target())
        if (target.backend, target.format.name) == (backend, format)
        and {arch, alike, ANY_ARCH} & set(target.archs)
        and (engine in target.engines or not target.engines)
        and layout_version in (None, target.layout_version)
    ]
    return max(found, key=lambda t: (t.layout_version, arch in t.archs), default=None)


def _every_target() -> tuple[Target, ...]:
    """With those that are written only where an engine's split calls for them."""
    return (*TARGETS, *portable.FINER_TARGETS.values())


def _named(name: str, layout_version: int) -> Target:
    return next(t for t in _every_target() if (t.name, t.layout_version) == (name, layout_version))


# Workers in other processes look a target up, since its functions cannot be pickled.
copyreg.pickle(Target, lambda target: (_named, (target.name, target.layout_version)))
