"""Whether `pad` has anything to do, and what it cannot mend."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.convert.copies import Copy
from moeconv.convert.draft import Plan, padded_sizes
from moeconv.engines.layer_context import AUTO, EngineArgs
from moeconv.engines.servability import layer_context
from moeconv.engines.serving import same_configs
from moeconv.errors import Refusal, abbreviate
from moeconv.runtime.spans import to_spans
from moeconv.targets import DEFAULT_ARCHS
from moeconv.targets.gpus import ARCHS
from moeconv.transforms.zero_matrix import ZERO_MATRIX


def changes_nothing(plan: Plan, scalars: Mapping[str, Scalars], filled: Mapping[str, Copy]) -> bool:
    """Whether the output would have the source's own tensors and configs."""
    model, sizes = plan.model, padded_sizes(plan.model, plan.manifest)
    grows = any(sizes[prefix] != layer.intermediate for prefix, layer in model.layers.items())
    idle = any(zero.any() for layer in scalars.values() for zero in layer.all_zero.values())
    return not (grows or idle or filled) and same_configs(plan.config, model.config)


def scale_warnings(scalars: dict[str, Scalars]) -> list[str]:
    unequal = (
        "gate and up have different global scales, which padding keeps: the engine applies both, "
        "or requantizes one, as it does from the source"
    )
    warnings = []
    for prefix, layer in scalars.items():
        idle = np.flatnonzero(np.hstack([*layer.all_zero.values()]).any(axis=1)).tolist()
        for reason, experts in ((ZERO_MATRIX.reason, idle), (unequal, _unequal_experts(layer))):
            if experts:
                warnings.append(f"{prefix}, expert {to_spans(experts)}: {reason}.")
    return warnings


def _unequal_experts(scalars: Scalars) -> list[int]:
    """By vLLM's tolerance, so that a difference in rounding does not count."""
    close = [np.isclose(s, s[:, :1], rtol=1e-5, atol=0) for s in scalars.global_scale.values()]
    return [int(expert) for expert in np.flatnonzero(~np.hstack(close).all(axis=1))]


def refuse_unequal_scales(plan: Plan, scalars: Mapping[str, Scalars]) -> None:
    for prefix, layer in scalars.items():
        if (experts := _unequal_experts(layer)) and _keeps_only_one(plan, prefix):
            raise Refusal(
                f"{prefix}, expert {abbreviate(experts)}: gate and up have different global "
                f"scales, which padding cannot mend, and {plan.options.engine.title} "
                f"{plan.options.engine.release} would not apply each to its own.",
                "Use `moeconv shard`. It keeps both if the kernel can, and otherwise merges them "
                "with --allow-lossy.",
                code="unequal_scales",
            )


def _keeps_only_one(plan: Plan, prefix: str) -> bool:
    """Under the launch command or the printed one, on the GPU or on any usual one."""
    manifest, options, engine = plan.manifest, plan.options, plan.options.engine
    binding = engine.bindings.get((manifest.backend, manifest.layers[prefix].format))
    engine_args = options.engine_args or EngineArgs(
        manifest.parallel, (binding and binding.backend) or AUTO
    )
    for arch in [options.arch] if options.arch in ARCHS else DEFAULT_ARCHS:
        equal = layer_context(manifest, plan.model, prefix, engine_args, arch).padded()
        unequal = dataclasses.replace(equal, scale_faults=frozenset({"untied"}))
        if any(engine.scale_fault(unequal, kernel) for kernel in engine.kernels(equal)):
            return True
    return False
