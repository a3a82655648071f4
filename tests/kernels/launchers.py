"""The shape and dtype checks of the kernels' launchers, restated for a CPU.

Each FlashInfer check quotes the launcher. If the installed source no longer has those words, the
test fails, and the check must be read again.
"""

import functools
from pathlib import Path

import flashinfer
import torch
from flashinfer.fused_moe import (
    ActivationType,
    Fp8QuantizationType,
    RoutingMethodType,
    WeightLayout,
    core,
)

E4M3 = torch.float8_e4m3fn


@functools.cache
def _source(name):
    (file,) = (Path(flashinfer.__file__).with_name("data") / "csrc").rglob(name)
    return file.read_text()


def _require(file, holds, quotation):
    assert quotation in _source(file), f"{file} no longer says: {quotation}"
    assert holds, quotation


trtllm = functools.partial(_require, "trtllm_fused_moe_kernel_launcher.cu")
cutlass = functools.partial(_require, "flashinfer_cutlass_fused_moe_binding.cu")


def _is(tensor, dtype, *shape):
    return tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous()


def check_trtllm(name, a):
    tokens, held = len(a.hidden_states), a.local_num_experts
    hidden = a.hidden_states.shape[1] * (2 if a.hidden_states.dtype == torch.uint8 else 1)
    rows = a.intermediate_size * (2 if ActivationType(a.activation_type).is_gated else 1)
    sizes = {"gemm1": (rows, hidden), "gemm2": (hidden, a.intermediate_size)}
    assert all(t.is_contiguous() for t in vars(a).values() if isinstance(t, torch.Tensor))
    trtllm(0 < a.top_k <= a.num_experts, "top_k must be between 1 and num_experts")
    trtllm(0 <= a.local_expert_offset <= a.num_experts - held, "expert offset and count must be")
    if "routed" in name:
        ids, weights = a.topk_ids
        trtllm(_is(ids, torch.int32, tokens, a.top_k), "expert_indices must be int32.")
        trtllm(_is(weights, torch.float32, tokens, a.top_k), "expert_weights dim1 must match top_k")
    else:
        logits, bias = a.routing_logits, a.routing_bias
        trtllm(_is(logits, torch.float32, tokens, a.num_experts), "routing_logits dim1 must match")
        trtllm(bias is None or _is(bias, torch.float32, a.num_experts), "routing_bias must be 1D.")
    for key, value in vars(a).items():
        if value is not None and key.endswith(("_scalar", "_alpha", "_beta", "_limit")):
            trtllm(_is(value, torch.float32, held), " must have shape [local_num_experts")
    if "fp4" in name:
        _check_fp4(a, sizes)
    elif "mxint4" in name:
        trtllm(a.hidden_states.dtype == torch.bfloat16, "Only Bfloat16 is supported by MxInt4")
        for gemm, (rows, columns) in sizes.items():
            weights, scales = getattr(a, f"{gemm}_weights"), getattr(a, f"{gemm}_weights_scale")
            blocks = (held, columns // 256, rows, 128)
            trtllm(_is(weights, torch.uint8, *blocks), f"{gemm}_weights must be uint8.")
            count = rows * columns // 32
            trtllm(_is(scales, torch.bfloat16, held, count), f"{gemm}_weights_scale must be bf16.")
    elif "block" in name:
        _check_fp8_block(a, sizes)
    else:
        trtllm(a.hidden_states.dtype == E4M3, "FP8 MoE: hidden_states must be float8_e4m3fn")
        for gemm, size in sizes.items():
            weights = getattr(a, f"{gemm}_weights")
            trtllm(_is(weights, E4M3, held, *size), f"FP8 MoE: {gemm}_weights must be float8")


def _check_fp4(a, sizes):
    held, scales = a.local_num_experts, a.hidden_states_scale
    block = 16 if a.hidden_states.dtype == torch.uint8 else 32
    if a.hidden_states.dtype == torch.bfloat16:
        assert scales is None
    else:
        shape = (len(a.hidden_states), sizes["gemm1"][1] // block)
        trtllm(_is(scales, E4M3, *shape), "Unsupported hidden state scale shape.")
    for gemm, (rows, columns) in sizes.items():
        weights, scales = getattr(a, f"{gemm}_weights"), getattr(a, f"{gemm}_weights_scale")
        trtllm(_is(weights, torch.uint8, held, rows, columns // 2), f"{gemm}_weights must be byte.")
        # The launcher tells NVFP4 from MXFP4 by counting these.
        trtllm(_is(scales, E4M3, held, rows, columns // block), f"{gemm}_weights_scale must be fp8")
        bias = getattr(a, f"{gemm}_bias")
        trtllm(bias is None or _is(bias, torch.float32, held, rows), f"{gemm}_bias must be float32")
    for scalar in ("output1_scale_scalar", "output1_scale_gate_scalar", "output2_scale_scalar"):
        needed = f"{scalar.replace('scale_', 'scales_')} is required for E2m1 activation"
        trtllm(block == 32 or getattr(a, scalar) is not None, needed)


def _check_fp8_block(a, sizes):
    held, (tokens, hidden) = a.local_num_experts, a.hidden_states.shape
    core._validate_fp8_block_scale_gemm1_activation_params(
        a.fp8_quantization_type, a.activation_type, a.gemm1_alpha, a.gemm1_beta, a.gemm1_clamp_limit
    )
    trtllm(a.hidden_states.dtype == E4M3, "hidden_states must be fp8.")
    trtllm(a.num_experts % 4 == 0, "num_experts must be divisible by 4")
    trtllm(a.num_experts > a.top_k, "num_experts must be greater than top_k")
    if a.routing_method_type == RoutingMethodType.DeepSeekV3:
        trtllm(a.top_k < a.topk_group * a.num_experts // a.n_group, "experts in selected groups")
    else:
        trtllm((a.n_group or 0) <= 1, "(no groups) only supports n_group <= 1")
    if a.fp8_quantization_type == Fp8QuantizationType.MxFp8:
        trtllm(a.use_shuffled_weight, "use_shuffled_weight must be true for MxFp8.")
        trtllm(a.weight_layout == 0, "weight_layout must be 0 for MxFp8.")
        dtype, height, width, token_scales = torch.uint8, 1, 32, (tokens, hidden // 32)
    else:
        trtllm(a.activation_type == ActivationType.Swiglu, "DeepSeekFp8 only supports Activation")
        dtype, height, width, token_scales = torch.float32, 128, 128, (hidden // 128, tokens)
    trtllm(_is(a.hidden_states_scale, dtype, *token_scales), "hidden_states_scale must be")
    for gemm, (rows, columns) in sizes.items():
        blocked = a.weight_layout == WeightLayout.BlockMajorK
        shape = (columns // 128, rows, 128) if blocked else (rows, columns)
        trtllm(_is(getattr(a, f"{gemm}_weights"), E4M3, held, *shape), "weights must be [experts,")
        trtllm(
            _is(getattr(a, f"{gemm}_weights_scale"), dtype, held, rows // height, columns // width),
            f"{gemm}_weights_scale has incorrect shape.",
        )


def check_cutlass(a):
    first, second = a.fc1_expert_weights, a.fc2_expert_weights
    per_element = 16 if first.dtype == torch.int64 else 1
    held, hidden, inner = second.shape[0], second.shape[1], second.shape[2] * per_element
    rows, routes = inner * (2 if a.activation_type.is_gated else 1), a.token_selected_experts
    cutlass(a.input.is_contiguous(), "CHECK_CONTIGUOUS(input);")
    cutlass(_is(routes, torch.int32, len(a.input), routes.shape[1]), "experts, dl_int32)")
    cutlass(_is(a.token_final_scales, torch.float32, *routes.shape), "scales.value(), dl_float32)")
    cutlass(_is(first, second.dtype, held, rows, hidden // per_element), "inter size must be")
    assert _is(a.output, a.output_dtype, len(a.input), hidden)
    if a.fc1_expert_biases is not None or a.fc2_expert_biases is not None:
        cutlass(_is(a.fc1_expert_biases, a.output_dtype, held, rows), "fc1_expert_biases should")
        cutlass(_is(a.fc2_expert_biases, a.output_dtype, held, hidden), "fc2_expert_biases should")

    scalar, each = (torch.float32,), (torch.float32, held)

    def blocks(size):
        return [
            (torch.int32, held, r, k // size // 4) for r, k in ((rows, hidden), (hidden, inner))
        ]

    if a.use_mxfp8_act_scaling:
        cutlass(a.input.dtype == E4M3, "bool isMxfp8ActScalingQuant() const")
        cutlass(hidden % 128 == inner % 128 == 0, "must be divisible by 128 for MXFP4 weights")
        one, two = blocks(32)
        wanted, quotation = [one, each, two, each], "QuantParams::MXFP8MXFP"
    elif first.dtype == torch.int64:
        cutlass(a.input.dtype == torch.uint8, "bool isNvfp4Quant() const")
        cutlass(hidden % 128 == inner % 64 == 0, "MinNDimAlignmentNVFP4")
        one, two = blocks(16)
        wanted, quotation = [scalar, one, each, scalar, two, each], "QuantParams::FP4("
    else:
        cutlass(a.input.dtype == first.dtype == E4M3, "bool isFp8Quant() const")
        cutlass(hidden % 16 == inner % 16 == 0, "inter_size % min_alignment")
        wanted, quotation = [each, scalar, each, scalar], "QuantParams::FP8("
    cutlass(all(_is(t, *w) for t, w in zip(a.quant_scales, wanted, strict=True)), quotation)


def check_deepgemm(a, b, d, recipe_a, recipe_b):
    """On sm100: csrc/apis/gemm.hpp, csrc/apis/layout.hpp and check_sf_layout."""
    (tokens, token_scales), (weights, scales) = a, b
    experts, n, k = *weights.shape[:2], tokens.shape[-1]
    assert tokens.dtype == E4M3 and tokens.is_contiguous() and weights.is_contiguous()
    assert weights.shape[2] == {E4M3: k, torch.int8: k // 2}[weights.dtype]
    assert _is(d, torch.bfloat16, *tokens.shape[:-1], n)
    assert {recipe_a, recipe_b} <= {(1, 32), (1, 128)}
    assert _is(token_scales, torch.float32, *tokens.shape[:-1], k // recipe_a[1])
    assert (token_scales.frexp().mantissa == 0.5).all()  # packing keeps only the exponent
    words = -(-k // (4 * recipe_b[1]))
    assert scales.dtype == torch.int32 and scales.shape == (experts, n, words)
    assert scales.stride() == (n * words, 1, n) and n % 4 == 0
