"""FlashInfer's cuTile kernel for NVFP4 weights and BF16 activations (sm90)."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moeconv.kernels import precision
from moeconv.kernels.call import Call
from moeconv.kernels.libraries import Library
from moeconv.kernels.precision import E4M3, Quantized
from moeconv.kernels.routing import TopK

if TYPE_CHECKING:
    from moeconv.experts import Activation
    from moeconv.kernels.rank_layer import RankLayer

_MAX_TOKENS = 8192  # the ceiling of FlashInfer's ExecutionConfig


def _nvfp4(layer: RankLayer, tokens: Quantized, topk: TopK) -> Tensor:
    from flashinfer.fused_moe import api

    stored, spec, held = layer.tensors, layer.spec, layer.experts
    # The stored input scales are 1, which leaves the weights' global scales in the scalars.
    first = stored["output1_scale_gate_scalar"]
    if spec.activation.gated:
        first = torch.stack([first, stored["output1_scale_scalar"]], dim=1)
    moe = _moe_layer(
        len(held), topk.ids.shape[1], spec.rank_intermediate, spec.activation, first.device
    )
    weights = api.MoEWeightPack()
    weights.prepare_for(
        moe.runners[0].backend_key,
        {
            "w1": stored["gemm1_weights"],
            "w1_scale": stored["gemm1_weights_scale"].view(E4M3),
            "w1_global_scale": first,
            "w2": stored["gemm2_weights"],
            "w2_scale": stored["gemm2_weights_scale"].view(E4M3),
            "w2_global_scale": stored["output2_scale_scalar"],
        },
    )
    # The kernel knows no expert parallelism: other ranks' routes stay here, with no weight.
    is_held = (topk.ids >= held[0]) & (topk.ids <= held[-1])
    inputs = (tokens.codes, (topk.ids - held[0]) % len(held), topk.weights * is_held)
    batches = zip(*(tensor.split(_MAX_TOKENS) for tensor in inputs), strict=True)
    return torch.cat([moe(api.MoEActivationPack(x, None, *r), weights) for x, *r in batches])


@lru_cache(maxsize=8)
def _moe_layer(
    experts: int, top_k: int, intermediate: int, activation: Activation, device: torch.device
) -> Any:
    from flashinfer.fused_moe import MoELayer, api

    activations = {
        "swiglu": api.SwiGLU,
        "swiglu_clamped": lambda: api.SwiGLU(activation.alpha, activation.beta, activation.limit),
        "geglu": api.GeGLU,
        "geglu_tanh": api.GeGLUTanh,
        "relu2": api.ReLU2,
    }
    config = api.MoEConfig(
        routing=api.RoutingConfig(num_experts=experts, top_k=top_k),
        quant=api.QuantConfig(weight=api.QuantFormat.NVFP4),
        experts=api.ExpertConfig(intermediate_size=intermediate),
        activation=activations[activation.name](),
        backend=api.BackendOptions((api.CuTileNvfp4Bf16Config(),)),
    )
    return MoELayer(config, device)


def _has_compiler() -> bool:
    from flashinfer.cutile import is_cuda_tile_available

    return bool(is_cuda_tile_available())


_LIBRARY = Library(
    "FlashInfer with cuTile",
    "flashinfer",
    "pip install 'flashinfer-python>=0.7.6,<0.8' 'cuda-tile[tileiras]'",
    usable=_has_compiler,
)
NVFP4 = Call("MoELayer with CuTileNvfp4Bf16Config", _LIBRARY, precision.BF16, _nvfp4)
