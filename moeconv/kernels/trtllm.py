"""FlashInfer's trtllm-gen kernels (sm100). Each entry point has a twin for given routes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moeconv.kernels import libraries, precision
from moeconv.kernels.call import Call
from moeconv.kernels.precision import E4M3, Quantized, exponent_bytes
from moeconv.kernels.routing import Logits, TopK
from moeconv.targets import Target
from moeconv.targets.trtllm import fp8_block, fp8_tensor, int4, mxfp4, mxfp8, nvfp4

if TYPE_CHECKING:
    from moeconv.kernels.rank_layer import RankLayer

# trtllm-gen has a single GeGLU, which the engines use for either form of GELU.
_ACTIVATIONS = {
    "swiglu": "Swiglu",
    "swiglu_clamped": "Swiglu",
    "geglu": "Geglu",
    "geglu_tanh": "Geglu",
    "relu2": "Relu2",
    "situ": "Situ",
}
_CLAMP = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")


def _fp4(layer: RankLayer, tokens: Quantized, routing: TopK | Logits) -> Tensor:
    from flashinfer import SfLayout

    stored, scales = layer.tensors, tokens.scales
    if scales is not None and scales.dtype == torch.float32:
        scales = exponent_bytes(scales)
    optional = (
        *_CLAMP,
        "gemm1_bias",
        "gemm2_bias",
        "output1_scale_scalar",
        "output1_scale_gate_scalar",
        "output2_scale_scalar",
    )
    # The launcher wants every scale typed e4m3, UE8M0 ones too.
    return _launch(
        "trtllm_fp4_block_scale",
        layer,
        tokens,
        routing,
        hidden_states_scale=None if scales is None else scales.view(E4M3),
        hidden_states_scale_layout=None if scales is None else SfLayout.layout_linear,
        gemm1_weights_scale=stored["gemm1_weights_scale"].view(E4M3),
        gemm2_weights_scale=stored["gemm2_weights_scale"].view(E4M3),
        **{name: stored.get(name) for name in optional},
    )


def _mxfp8(layer: RankLayer, tokens: Quantized, routing: TopK | Logits) -> Tensor:
    from flashinfer.fused_moe import Fp8QuantizationType, WeightLayout

    assert tokens.scales is not None
    return _launch(
        "trtllm_fp8_block_scale",
        layer,
        tokens,
        routing,
        hidden_states_scale=exponent_bytes(tokens.scales),
        gemm1_weights_scale=layer.tensors["gemm1_weights_scale"].view(torch.uint8),
        gemm2_weights_scale=layer.tensors["gemm2_weights_scale"].view(torch.uint8),
        use_shuffled_weight=True,
        weight_layout=WeightLayout.MajorK.value,
        fp8_quantization_type=Fp8QuantizationType.MxFp8,
        **{name: layer.tensors.get(name) for name in _CLAMP},
    )


def _fp8_block(layer: RankLayer, tokens: Quantized, routing: TopK | Logits) -> Tensor:
    from flashinfer.fused_moe import Fp8QuantizationType, WeightLayout

    assert tokens.scales is not None
    # The shuffled form is always stored in blocks along K, which gives it a fourth axis.
    shuffled = layer.tensors["gemm1_weights"].ndim == 4
    return _launch(
        "trtllm_fp8_block_scale",
        layer,
        tokens,
        routing,
        hidden_states_scale=tokens.scales.T.contiguous(),  # [hidden / 128, tokens]
        gemm1_weights_scale=layer.tensors["gemm1_weights_scale"],
        gemm2_weights_scale=layer.tensors["gemm2_weights_scale"],
        use_shuffled_weight=shuffled,
        weight_layout=(WeightLayout.BlockMajorK if shuffled else WeightLayout.MajorK).value,
        fp8_quantization_type=Fp8QuantizationType.DeepSeekFp8,
        **{name: layer.tensors.get(name) for name in _CLAMP},
    )


def _fp8_tensor(layer: RankLayer, tokens: Quantized, routing: TopK | Logits) -> Tensor:
    return _launch(
        "trtllm_fp8_per_tensor_scale",
        layer,
        tokens,
        routing,
        output1_scales_scalar=layer.tensors["output1_scale_scalar"],
        output1_scales_gate_scalar=layer.tensors["output1_scale_gate_scalar"],
        output2_scales_scalar=layer.tensors["output2_scale_scalar"],
        # With given routes, `Call` has already multiplied the tokens.
        use_routing_scales_on_input=isinstance(routing, Logits)
        and layer.spec.routing.weight_on_input,
    )


def _int4(layer: RankLayer, tokens: Quantized, routing: TopK | Logits) -> Tensor:
    return _launch(
        "trtllm_mxint4_block_scale",
        layer,
        tokens,
        routing,
        gemm1_weights_scale=layer.tensors["gemm1_weights_scale"],
        gemm2_weights_scale=layer.tensors["gemm2_weights_scale"],
        **dict.fromkeys(_CLAMP),
    )


def _launch(
    entry: str, layer: RankLayer, tokens: Quantized, routing: TopK | Logits, **arguments: Any
) -> Tensor:
    from flashinfer import fused_moe

    if isinstance(routing, TopK):
        kernel = getattr(fused_moe, f"{entry}_routed_moe")
        arguments |= _given_routes(routing)
    else:
        kernel = getattr(fused_moe, f"{entry}_moe")
        arguments |= _router(layer, routing)
    if "mxint4" not in entry:
        activation = fused_moe.ActivationType[_ACTIVATIONS[layer.spec.activation.name]]
        arguments["activation_type"] = activation.value
    elif isinstance(routing, TopK):  # it has only SwiGLU, and takes routes only in packed form
        del arguments["routing_bias"]
        weights = routing.weights.bfloat16().view(torch.int16).int() & 0xFFFF
        arguments["topk_ids"] = routing.ids << 16 | weights
    result = kernel(
        hidden_states=tokens.codes,
        gemm1_weights=layer.tensors["gemm1_weights"],
        gemm2_weights=layer.tensors["gemm2_weights"],
        num_experts=layer.spec.experts,
        intermediate_size=layer.spec.rank_intermediate,
        local_expert_offset=layer.experts[0],
        local_num_experts=len(layer.experts),
        do_finalize=True,
        **arguments,
    )
    return result if isinstance(result, Tensor) else result[0]


def _given_routes(topk: TopK) -> dict[str, Any]:
    from flashinfer.fused_moe import RoutingMethodType

    return {
        "topk_ids": tuple(topk),
        "top_k": topk.ids.shape[1],
        "routing_bias": None,
        "n_group": None,
        "topk_group": None,
        "routed_scaling_factor": None,
        # Given weights are used as they are. This method has the fewest demands on the sizes.
        "routing_method_type": RoutingMethodType.Renormalize.value,
    }


def _router(layer: RankLayer, router: Logits) -> dict[str, Any]:
    from flashinfer.fused_moe import RoutingMethodType

    routing, method = layer.spec.routing, layer.target.limits.router(layer.spec)
    assert method
    bias, biased, grouped = router.bias, method.biased_and_scaled, method.name == "DeepSeekV3"
    if bias is None:
        bias = torch.zeros_like(router.logits[0])
    return {
        "routing_logits": router.logits,
        "top_k": routing.top_k,
        "routing_bias": bias.float().contiguous() if biased else None,
        "n_group": routing.groups if grouped else None,
        "topk_group": routing.top_groups if grouped else None,
        "routed_scaling_factor": routing.scale if biased else None,
        "routing_method_type": RoutingMethodType[method.name].value,
    }


def _call(target: Target, entry: str, **fields: Any) -> Call:
    library = libraries.flashinfer("fused_moe_trtllm_sm100")
    return Call(f"trtllm_{entry}_scale_moe", library, routes_itself=target.limits.routes, **fields)


NVFP4 = _call(nvfp4.TARGET, "fp4_block", precision=precision.NVFP4, launch=_fp4)
MXFP4_BF16 = _call(
    mxfp4.TARGET,
    "fp4_block",
    precision=precision.BF16,
    launch=_fp4,
    only_for=("swiglu", "swiglu_clamped"),  # TrtllmFp4RoutedRunner, in FlashInfer's runners.py
)
MXFP4 = _call(
    mxfp4.TARGET, "fp4_block", precision=precision.MXFP8, launch=_fp4, alternatives=(MXFP4_BF16,)
)
MXFP8 = _call(mxfp8.TARGET, "fp8_block", precision=precision.MXFP8, launch=_mxfp8)
INT4 = _call(int4.TARGET, "mxint4_block", precision=precision.BF16, launch=_int4)
FP8_BLOCK = _call(fp8_block.PLAIN, "fp8_block", precision=precision.FP8_BLOCK, launch=_fp8_block)
FP8_TENSOR = _call(
    fp8_tensor.TARGET, "fp8_per_tensor", precision=precision.FP8_TENSOR, launch=_fp8_tensor
)
