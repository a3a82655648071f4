"""FlashInfer's `cutlass_fused_moe` (sm90 and sm100). Dtypes and flags select the format."""

from __future__ import annotations

from functools import partial
from math import ceil
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moeconv.kernels import libraries, precision
from moeconv.kernels.call import Call
from moeconv.kernels.precision import Quantized, exponent_bytes
from moeconv.kernels.routing import TopK

if TYPE_CHECKING:
    from moeconv.kernels.rank_layer import RankLayer

_ACTIVATIONS = {
    "swiglu": "Swiglu",
    "swiglu_clamped": "Swiglu",
    "geglu": "Geglu",
    "geglu_tanh": "GegluTanh",
    "relu2": "Relu2",
}


def _nvfp4(layer: RankLayer, tokens: Quantized, topk: TopK) -> Tensor:
    assert tokens.scales is not None
    stored = layer.tensors
    first, second = _block_scales(layer, torch.int32)
    scales = [
        *(stored["a1_gscale"], first, stored["output1_scale_gate_scalar"]),
        *(stored["a2_gscale"], second, stored["output2_scale_scalar"]),
    ]
    return _launch(layer, tokens, topk, scales, torch.int64, input_sf=_tiled(tokens.scales))


def _mx(layer: RankLayer, tokens: Quantized, topk: TopK, weights_as: torch.dtype) -> Tensor:
    assert tokens.scales is not None
    first, second = _block_scales(layer, torch.int32)
    ones = torch.ones(len(layer.experts), device=first.device)
    return _launch(
        layer,
        tokens,
        topk,
        [first, ones, second, ones],
        weights_as,
        input_sf=_tiled(exponent_bytes(tokens.scales)),
        use_mxfp8_act_scaling=True,
    )


def _mxfp4_bf16(layer: RankLayer, tokens: Quantized, topk: TopK) -> Tensor:
    scales = _block_scales(layer, torch.int32)
    return _launch(layer, tokens, topk, scales, torch.uint8, use_w4_group_scaling=True)


def _fp8_block(layer: RankLayer, tokens: Quantized, topk: TopK) -> Tensor:
    scales = _block_scales(layer, torch.float32)
    return _launch(layer, tokens, topk, scales, precision.E4M3, use_deepseek_fp8_block_scale=True)


def _fp8_tensor(layer: RankLayer, tokens: Quantized, topk: TopK) -> Tensor:
    stored = layer.tensors
    scales = [
        stored["output1_scale_gate_scalar"],
        stored["a2_gscale"],
        stored["output2_scale_scalar"],
        1 / stored["a1_gscale"],
    ]
    return _launch(layer, tokens, topk, scales, precision.E4M3)


def _launch(
    layer: RankLayer,
    tokens: Quantized,
    topk: TopK,
    quant_scales: list[Tensor],
    weights_as: torch.dtype,
    **arguments: Any,
) -> Tensor:
    from flashinfer import fused_moe

    stored = layer.tensors
    # The kernel takes rank r to hold experts [r * n, (r + 1) * n). If they are assigned unevenly,
    # shifting the ids makes that true of this rank. Otherwise the shift is 0.
    held = len(layer.experts)
    ep_rank = ceil(layer.experts[0] / held)
    shift = ep_rank * held - layer.experts[0]
    output = tokens.values.new_zeros(tokens.values.shape, dtype=torch.bfloat16)
    # tp_rank stays 0. Any other makes the kernel skip the down bias, and would hide a wrong one.
    fused_moe.cutlass_fused_moe(
        input=tokens.codes,
        token_selected_experts=topk.ids + shift,
        token_final_scales=topk.weights,
        fc1_expert_weights=stored["gemm1_weights"].view(weights_as),
        fc2_expert_weights=stored["gemm2_weights"].view(weights_as),
        fc1_expert_biases=stored.get("gemm1_bias"),
        fc2_expert_biases=stored.get("gemm2_bias"),
        swiglu_alpha=stored.get("gemm1_alpha"),
        swiglu_beta=stored.get("gemm1_beta"),
        swiglu_limit=stored.get("gemm1_clamp_limit"),
        quant_scales=quant_scales,
        activation_type=fused_moe.ActivationType[_ACTIVATIONS[layer.spec.activation.name]],
        ep_size=ceil((layer.spec.experts + shift) / held),
        ep_rank=ep_rank,
        output=output,
        output_dtype=output.dtype,
        **arguments,
    )
    return output


def _block_scales(layer: RankLayer, dtype: torch.dtype) -> list[Tensor]:
    return [layer.tensors[f"{gemm}_weights_scale"].view(dtype) for gemm in ("gemm1", "gemm2")]


def _tiled(scales: Tensor) -> Tensor:
    """The tokens' one-byte scales [T, C] in 128x4 tiles, as the weights' are stored."""
    rows, columns = scales.shape
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = padded.view(len(padded) // 128, 4, 32, -1, 4).transpose(1, 3)
    return tiles.reshape(padded.shape).view(scales.dtype)


_call = partial(Call, "cutlass_fused_moe", libraries.flashinfer("fused_moe_{sm}"))
NVFP4 = _call(precision.NVFP4, _nvfp4)
MXFP4_SM100 = _call(precision.MXFP8, partial(_mx, weights_as=torch.int64))
MXFP4_SM90 = _call(precision.BF16, _mxfp4_bf16)
MXFP8 = _call(precision.MXFP8, partial(_mx, weights_as=precision.E4M3))
FP8_BLOCK = _call(precision.FP8_BLOCK, _fp8_block, takes_bf16=True)
FP8_TENSOR = _call(precision.FP8_TENSOR, _fp8_tensor)
