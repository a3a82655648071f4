"""Sending tokens through one layer's expert kernel in vLLM: no router, and no collective."""

from collections.abc import Iterator

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.prepare_finalize import naive_dp_ep, no_dp_ep
from vllm.v1.worker import workspace

from moeconv.serve.known_answer import NotRun, Routes, Swap, swapped
from moeconv.serve.layers import EngineLayer

# These hand the kernel its tokens as a lone rank does: at most, they gather them first.
_PLAIN_DISPATCH = no_dp_ep.__name__, naive_dp_ep.__name__


class VllmKernel:
    def __init__(self, layer: EngineLayer) -> None:
        if get_current_vllm_config().model_config.enable_sleep_mode:
            raise NotRun("sleep mode would discard whatever the kernel caches during the load.")
        if layer.lays_out_on_load:
            raise NotRun(f"{layer.backend} is fused with its all-to-all.")
        self._module = module = layer.module
        self._kernel = kernel = module.quant_method.moe_kernel  # None, in a method of the old kind
        if kernel and type(kernel.prepare_finalize).__module__ not in _PLAIN_DISPATCH:
            raise NotRun(f"it needs an all-to-all ({type(kernel.prepare_finalize).__name__}).")
        if kernel and getattr(kernel.fused_experts, "post_gemm2_hook", None):
            raise NotRun("the model adds a step of its own to the kernel.")
        if module.quant_method.is_monolithic and (
            getattr(module, "hash_indices_table", None) is not None
        ):
            raise NotRun("its kernel picks the experts by token id.")
        slot_of = module.expert_map_manager.map_global_to_local
        self._experts = {slot_of(expert): expert for expert in range(module.global_num_experts)}
        self.name = type(kernel.fused_experts if kernel else module.quant_method).__name__
        self.dtype: torch.dtype = module.moe_config.in_dtype
        self.top_k: int = module.top_k
        self.routed_scale: float = module.routed_scaling_factor or 1.0

    def __call__(self, tokens: Tensor, slot: int) -> Tensor:
        module, method, config = self._module, self._module.quant_method, self._module.moe_config
        routes = Routes.to(self._experts[slot], tokens, self.top_k, module.global_num_experts)
        if not method.skip_forward_padding:
            padding = config.hidden_dim - tokens.shape[1]
            tokens = torch.nn.functional.pad(tokens.cpu(), (0, padding)).to(tokens.device)
        module._ensure_moe_quant_config_init()
        with swapped(self._alone(tokens.device)):
            if method.is_monolithic:
                logits = routes.logits.to(config.router_logits_dtype)
                output: Tensor = module.forward_monolithic(tokens, logits)
            else:
                chosen = routes.ids.to(method.topk_indices_dtype or torch.int32)
                output = module.forward_modular(tokens, routes.weights, chosen)
        return output

    def _alone(self, device: torch.device) -> Iterator[Swap]:
        module, kernel, config = self._module, self._kernel, type(self._module.moe_config)
        yield workspace, "_manager", workspace.WorkspaceManager(device)  # vLLM's own never shrinks
        if kernel:
            lone = no_dp_ep.make_moe_prepare_and_finalize_no_dp_ep(kernel.is_monolithic)
            yield kernel.impl, "prepare_finalize", lone
        if (bias := module.e_score_correction_bias) is not None:  # it could outvote the logits
            yield bias, "data", torch.zeros_like(bias.data)
        if hasattr(config, "use_deferred_moe_finalize"):  # from 0.28: the model adds up the experts
            yield config, "use_deferred_moe_finalize", False
