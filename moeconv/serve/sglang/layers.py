"""SGLang's expert layers: what they were built for, and how they take a shard."""

import logging
import math
from typing import Any

from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe import get_moe_runner_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.mxfp4 import Mxfp4MoEMethod
from sglang.srt.runtime_context import (
    get_device,
    get_exec,
    get_memory,
    get_parallel,
    get_serving,
)

from moeconv.serve.activations import EngineActivation
from moeconv.serve.binding import LayerBinding
from moeconv.serve.drafts import draft_bindings, is_whole_model
from moeconv.serve.layers import EngineLayer
from moeconv.serve.sglang.fusion import require_fitting_shared_experts
from moeconv.serve.sglang.patches import BEFORE_0_5_23
from moeconv.serve.shared_check import Share
from moeconv.serve.startup import Startup, refused_feature
from moeconv.serve.transport import thread_count

# By its name, and whether there is a gate.
_ACTIVATIONS = {("silu", True): "swiglu", ("gelu", True): "geglu", ("relu2", False): "relu2"}


def refuse_unsupported(startup: Startup) -> None:
    moe = get_exec().moe
    if moe.elastic_ep_backend:
        raise refused_feature("elastic EP", "Leave out --elastic-ep-backend")
    if _newer(moe, "enable_paged_experts"):
        raise refused_feature("paged experts", "Leave out --enable-paged-experts")
    memory = get_memory()
    if (
        memory.enable_lmcache
        or memory.enable_flexkv
        or memory.enable_unified_cache_external_linker
        or (memory.hicache_storage_backend and get_serving().served_model_name == startup.location)
    ):
        startup.require_own_name()


def load_threads(startup: Startup) -> int:
    parallel = get_parallel()
    ranks = parallel.tp_size * parallel.pp_size * parallel.dp_size
    return thread_count(math.ceil(ranks / parallel.nnodes), startup.output.store.streamed)


def share() -> Share:
    """SGLang gives each node a run of ranks, and starts them there. Ray may put them anywhere."""
    parallel = get_parallel()
    workers, left_over = divmod(parallel.tp_size * parallel.pp_size, parallel.nnodes)
    if left_over or get_device().use_ray:
        return Share()
    replica, replicas = parallel.dp_rank, parallel.dp_size
    if parallel.nnodes > 1 or replica not in range(replicas):
        replica, replicas = 0, 1
    rank = parallel.pp_rank * parallel.tp_size + parallel.tp_rank
    return Share(replica * workers + rank % workers, replicas * workers)


def expected_rank(startup: Startup) -> int | None:
    """Before the layers are built. None for a pipeline stage, which needs only some files."""
    parallel = get_parallel()
    return startup.own_rank(parallel.tp_rank, parallel.tp_size) if parallel.pp_size == 1 else None


def layer_bindings(
    startup: Startup, model: Any, config: Any, log: logging.Logger
) -> list[LayerBinding] | None:
    """None for a draft whose experts must go through SGLang's own weight loader."""
    layers = [module for module in model.modules() if isinstance(module, FusedMoE)]
    if config.is_draft_model and not is_whole_model(startup.manifest, len(layers)):
        return draft_bindings(startup, lambda: [*map(_describe, layers)], log)
    if config.hf_config.encoder_only and not layers:
        startup.require_servable()
        return []
    stage = model if get_parallel().pp_size > 1 else None
    bindings = startup.layer_bindings([*map(_describe, layers)], stage)
    require_fitting_shared_experts(startup, bindings)
    return bindings


def _newer(owner: Any, name: str) -> Any:
    return getattr(owner, name, BEFORE_0_5_23[name])


def _backend(module: Any) -> str:
    """Before 0.5.23 a layer does not say, and trtllm may go past the runner that it has."""
    asked, runner = get_moe_runner_backend(), getattr(module.scheme, "runner", module.runner)
    chosen = (
        getattr(module.quant_method, "_moe_runner_backend", None)
        or _newer(module, "runner_backend")
        or (asked if asked.is_flashinfer_trtllm() else getattr(runner, "runner_backend", asked))
    )
    return str(chosen.value).removesuffix("_routed")  # the same weights, routed beforehand


def _describe(module: Any) -> EngineLayer:
    total = slots = module._num_global_routed
    count = module._num_local_routed
    experts = list(range(module.moe_ep_rank * count, (module.moe_ep_rank + 1) * count))
    if _newer(module, "uses_expert_location") and (
        placement := get_global_expert_location_metadata()
    ):
        experts = placement.physical_to_logical_map_cpu[module.layer_id, experts].tolist()
        total = placement.num_logical_experts
    return EngineLayer(
        module,
        module.layer_name,
        module.layer_id,
        _backend(module),
        moe_tp=module.moe_tp_size,
        tp_rank=module.moe_tp_rank,
        moe_ep=module.moe_ep_size,
        ep_rank=module.moe_ep_rank,
        total_experts=total,
        experts=experts,
        first_slot_id=experts[0],
        rank_intermediate=module.intermediate_size_per_partition,
        activation=_activation(module.moe_runner_config),
        interleaved=isinstance(module.quant_method, Mxfp4MoEMethod) and module.with_bias,
        fused_slots=module.num_fused_shared_experts,
        all_experts=[slot % total for slot in range(slots)],  # whatever the placement
    )


def _activation(config: Any) -> EngineActivation:
    name = _ACTIVATIONS.get((config.activation, config.is_gated), f"SGLang's {config.activation}")
    alpha, beta = config.gemm1_alpha, config.gemm1_beta
    if config.activation == "situ":  # its constants go under the names of gpt-oss's
        return EngineActivation.of("situ", beta=alpha, linear_beta=config.gemm1_clamp_limit)
    limit = config.gemm1_clamp_limit or config.swiglu_limit or None
    # With no alpha, gemm1_clamp_limit clamps after the SiLU, which is another function.
    if name == "swiglu" and (alpha is not None or config.swiglu_limit):
        beta = float(alpha is not None) if beta is None else beta
        return EngineActivation.of("swiglu_clamped", alpha=alpha or 1, beta=beta, limit=limit)
    return EngineActivation.of(name, alpha=alpha, beta=beta, limit=limit)
