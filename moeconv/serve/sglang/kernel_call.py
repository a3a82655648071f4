"""Sending tokens through one layer's expert kernel in SGLang: no router, and no collective."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.distributed.device_communicators import pynccl_allocator
from sglang.srt.layers.deep_gemm_wrapper import compile_utils
from sglang.srt.layers.moe import topk, utils
from sglang.srt.layers.moe.moe_runner import deep_gemm
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from moeconv.serve.known_answer import WORKSPACE_BYTES, NotRun, Routes, Swap, swapped
from moeconv.serve.layers import EngineLayer

# What a first call makes, and the layer keeps: buffers that would shrink the KV cache, and, before
# 1.0, a copy of the router's bias, which here is zeros.
_KEPT = "_cutedsl_wrapper", "_situ_routing_bias_bf16"


class SglangKernel:
    def __init__(self, model: Any, layer: EngineLayer) -> None:
        features = get_exec().features
        if features.enable_memory_saver and not features.enable_weights_cpu_backup:
            raise NotRun("the memory saver would discard what the kernel caches during the load.")
        if not (all_to_all := utils.get_moe_a2a_backend()).is_none():
            raise NotRun(f"it needs an all-to-all ({all_to_all.value}).")
        if utils.should_use_flashinfer_cutlass_moe_fp4_allgather():
            raise NotRun("its dispatcher gathers the tokens of all ranks.")
        self._module = module = layer.module
        block = next(each for each in model.modules() if module in each.children())
        self._router = next((c for c in block.children() if isinstance(c, topk.TopK)), None)
        slot_of = module._map_global_expert_id_to_local_expert_id
        self._experts = {slot_of(expert): expert for expert in range(module.num_experts)}
        self.name = f"{layer.backend} ({type(module.quant_method).__name__})"
        self.dtype: torch.dtype = module.moe_runner_config.params_dtype
        self.top_k: int = module.top_k
        self.routed_scale: float = module.moe_runner_config.routed_scaling_factor or 1.0

    def __call__(self, tokens: Tensor, slot: int) -> Tensor:
        module = self._module
        routes = Routes.to(self._experts[slot], tokens, self.top_k, module.num_experts)
        given = topk.StandardTopKOutput(*routes)
        with swapped(self._alone(given)):
            routed = self._route(tokens, routes.logits) if self._router else given
            dispatcher = copy.copy(module.dispatcher)  # it keeps the expert map that it builds
            inputs = dispatcher.dispatch(hidden_states=tokens, topk_output=routed)
            output: Tensor = module.run_moe_core(dispatch_output=inputs).hidden_states
        return output

    def _alone(self, given: object) -> Iterator[Swap]:
        yield topk, "select_experts", lambda *_, **__: given  # it would count the tokens
        yield pynccl_allocator, "is_symmetric_memory_enabled", lambda: False  # a collective
        # The first call would compile for every batch size, while other ranks wait and time out.
        yield compile_utils, "_ENABLE_JIT_DEEPGEMM_PRECOMPILE", False
        # The masked GEMM, with which a server decodes, pads every expert: use it only if it fits.
        # The first call would set this for good, from what is free before there is a KV cache.
        yield deep_gemm, "_masked_standard_layout_memory_budget_bytes", WORKSPACE_BYTES
        yield from ((self._module, name, None) for name in _KEPT if hasattr(self._module, name))

    def _route(self, tokens: Tensor, logits: Tensor) -> Any:
        """The model's TopK knows whether this kernel takes ids or logits."""
        router: Any = copy.copy(self._router)
        router.topk_config = config = copy.copy(router.topk_config)
        if config.correction_bias is None:
            return router.forward_cuda(tokens, logits.to(self.dtype))
        config.correction_bias = torch.zeros_like(config.correction_bias)  # it could outvote them
        return router.forward_cuda(tokens, logits)
