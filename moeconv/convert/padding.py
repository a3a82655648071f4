"""Gate and up with different global scales, in a checkpoint that an unmodified engine loads."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.convert.planning import Plan
from moeconv.engines.layer_context import AUTO, EngineArgs
from moeconv.engines.servability import layer_context
from moeconv.engines.serving import ENGINES
from moeconv.errors import Refusal, abbreviate
from moeconv.targets import DEFAULT_ARCHS
from moeconv.targets.gpus import ARCHS


def unequal_experts(scalars: Scalars) -> list[int]:
    """By vLLM's tolerance, so that a difference in rounding does not count."""
    close = [np.isclose(s, s[:, :1], rtol=1e-5, atol=0) for s in scalars.global_scale.values()]
    return [int(expert) for expert in np.flatnonzero(~np.hstack(close).all(axis=1))]


def refuse_unequal_scales(plan: Plan, scalars: Mapping[str, Scalars]) -> None:
    for prefix, layer in scalars.items():
        if (experts := unequal_experts(layer)) and _keeps_only_one(plan, prefix):
            raise Refusal(
                f"{prefix}, expert {abbreviate(experts)}: gate and up have different global "
                f"scales, which padding cannot mend, and {ENGINES[plan.manifest.engine].title} "
                "would apply gate's to both.",
                "Use `moeconv shard`. It keeps both if the kernel can, and otherwise merges them "
                "with --allow-lossy.",
                code="unequal_scales",
            )


def _keeps_only_one(plan: Plan, prefix: str) -> bool:
    """Under the launch command or the printed one, on the GPU or on any usual one."""
    manifest, request, engine = plan.manifest, plan.request, ENGINES[plan.manifest.engine]
    binding = engine.bindings.get((manifest.backend, manifest.layers[prefix].format))
    engine_args = request.engine_args or EngineArgs(
        manifest.parallel, (binding and binding.backend) or AUTO
    )
    for arch in [request.arch] if request.arch in ARCHS else DEFAULT_ARCHS:
        equal = layer_context(manifest, plan.model, prefix, engine_args, arch).padded()
        unequal = dataclasses.replace(equal, scale_faults=frozenset({"untied"}))
        if engine.scale_fault(unequal, engine.kernel(equal)):
            return True
    return False
