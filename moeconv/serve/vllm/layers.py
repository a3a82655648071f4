"""vLLM's expert layers, and what they were built for."""

from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.fused_moe import RoutedExperts

from moeconv.checkpoint.experts.names import layer_number
from moeconv.serve.activations import EngineActivation
from moeconv.serve.layers import EngineLayer
from moeconv.serve.shared_check import Share
from moeconv.serve.startup import refused_feature

_MEGA = "DeepGemmMegaMoEExperts"  # from 0.33
_BACKEND_ATTRIBUTES = (
    "nvfp4_backend",
    "mxfp4_backend",
    "mxfp8_backend",
    "fp8_backend",
    "wna16_backend",
)
# A part of the name of each chosen backend, and the --moe-backend that asks for it.
_BACKENDS = {
    "FLASHINFER_TRTLLM": "flashinfer_trtllm",
    "FLASHINFER_CUTLASS": "flashinfer_cutlass",
    "DEEPGEMM": "deep_gemm",
    "VLLM_CUTLASS": "cutlass",
    "MARLIN": "marlin",
}
_ACTIVATIONS = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "relu2_no_mul": "relu2",
}


def expected_rank(parallel: Any) -> int | None:
    """Before the layers are built. None for a pipeline stage, which needs only some files."""
    if parallel.pipeline_parallel_size > 1:
        return None
    tp_rank = get_tensor_model_parallel_rank()
    return parallel.data_parallel_rank * parallel.tensor_parallel_size + tp_rank


def ranks_on_node(parallel: Any) -> int:
    return parallel.local_world_size * (parallel.data_parallel_size_local or 1)


def share(parallel: Any) -> Share:
    """Only where vLLM starts a node's workers itself. Ray or torchrun may put them anywhere."""
    if parallel.distributed_executor_backend not in ("mp", "uni"):
        return Share()
    workers = parallel.local_world_size
    replica, replicas = parallel.data_parallel_rank_local, parallel.data_parallel_size_local
    together = parallel.data_parallel_backend == "mp" and parallel.nnodes_within_dp == 1
    if not (together and replica in range(replicas)):
        replica, replicas = 0, 1
    return Share(replica * workers + parallel.rank % workers, replicas * workers)


def describe(model: Any) -> list[EngineLayer]:
    return [
        _describe(module) if isinstance(module, RoutedExperts) else _describe_mega(module)
        for module in model.modules()
        if isinstance(module, RoutedExperts) or _MEGA in (c.__name__ for c in type(module).__mro__)
    ]


def _describe_mega(module: Any) -> EngineLayer:
    start, slots = module.experts_start_idx, module.num_local_experts
    return EngineLayer(
        module,
        module.prefix,
        layer_number(module.prefix),
        "deep_gemm_mega_moe",
        moe_tp=1,
        tp_rank=0,
        moe_ep=module.num_experts // slots,
        ep_rank=start // slots,
        total_experts=module.num_logical_experts,
        experts=[slot % module.num_logical_experts for slot in range(start, start + slots)],
        first_slot_id=start % module.num_logical_experts,
        rank_intermediate=module.intermediate_size,
        activation=EngineActivation(module.activation.name),
        interleaved=False,
        lays_out_on_load=True,
    )


def _describe(module: Any) -> EngineLayer:
    config, placement = module.moe_config, module.expert_map_manager
    if placement.num_fused_shared_experts:
        raise refused_feature(
            "fused shared experts", "Unset VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS"
        )
    slots = {placement.map_global_to_local(e): e for e in range(module.global_num_experts)}
    return EngineLayer(
        module,
        module.layer_name,
        layer_number(module.layer_name),
        _backend(module.quant_method),
        moe_tp=config.tp_size,
        tp_rank=config.tp_rank,
        moe_ep=config.ep_size,
        ep_rank=config.ep_rank,
        total_experts=config.num_logical_experts,
        # Until EPLB's first rebalancing, the redundant experts repeat the first ones.
        experts=[slots[n] % config.num_logical_experts for n in range(module.local_num_experts)],
        first_slot_id=slots[0],
        rank_intermediate=module.intermediate_size_per_partition,
        activation=_activation(config),
        interleaved=getattr(module.quant_method, "weight_dtype", None) == "gpt_oss_mxfp4"
        or config.activation.value == "swigluoai",
    )


def _activation(config: Any) -> EngineActivation:
    name, limit = config.activation.value, config.swiglu_limit or None
    alpha, beta = config.swiglu_alpha, config.swiglu_beta
    if name == "situ":
        return EngineActivation.of(
            name, beta=config.activation_situ_beta, linear_beta=config.activation_situ_linear_beta
        )
    if name == "swigluoai":  # gpt-oss's constants are in its quantization method, not its config
        return EngineActivation.of("swiglu_clamped", alpha=1.702, beta=1, limit=limit or 7)
    if name == "swigluoai_uninterleave" or (name == "silu" and limit):
        return EngineActivation.of("swiglu_clamped", alpha=alpha or 1, beta=beta or 0, limit=limit)
    return EngineActivation.of(
        _ACTIVATIONS.get(name, f"vLLM's {name}"),
        alpha=None if alpha == 1 else alpha,
        beta=beta or None,
        limit=limit or getattr(config, "activation_clamp_value", None),
    )


def _backend(method: Any) -> str:
    chosen = (getattr(method, name).name for name in _BACKEND_ATTRIBUTES if hasattr(method, name))
    name = next(chosen, type(method).__name__)
    return next((flag for part, flag in _BACKENDS.items() if part in name), name.lower())
