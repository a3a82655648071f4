"""Stand-ins for the kernels, so that a CPU can run the calls and the kernel check.

A FlashInfer stand-in binds its arguments to the installed function's signature, makes the
launcher's checks, and computes from those arguments alone, with the float32 reference. That shows
that a call is well-formed and wired rightly. It does not show what the real kernel computes.
"""

import dataclasses
import inspect
import sys
from types import SimpleNamespace

import torch
from flashinfer import fused_moe

from moeconv.checks import kernel
from moeconv.experts import Routing
from moeconv.kernels.rank_layer import RankLayer
from moeconv.kernels.routing import Logits, route
from moeconv.shards.reading import Shards
from tests.kernels import launchers
from tests.kernels.launchers import E4M3

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
# FlashInfer's RoutingMethodType, as its routing runner reads it.
ROUTING = {
    "Default": ("softmax_topk", False),
    "Renormalize": ("topk_softmax", False),
    "RenormalizeNaive": ("topk_softmax", False),
    "DeepSeekV3": ("grouped_sigmoid", True),
    "MiniMax2": ("sigmoid_topk", True),
    "Llama4": ("top1_sigmoid", False),
}
ACTIVATIONS = {
    "Swiglu": "swiglu",
    "Geglu": "geglu",
    "GegluTanh": "geglu_tanh",
    "Relu2": "relu2",
    "Situ": "situ",
}


def install(monkeypatch, out, prefix):
    """Let the CPU pass for the output's GPU. Returns a list that collects (function, arguments)."""
    layout, seen = Shards.open(out).manifest.rank_tensors(prefix), []

    def replace(name, standin):
        signature = inspect.signature(getattr(fused_moe, name))

        def function(*positional, **named):
            bound = signature.bind(*positional, **named)
            bound.apply_defaults()
            seen.append((name, bound.arguments))
            return standin(name, SimpleNamespace(**bound.arguments), layout)

        monkeypatch.setattr(fused_moe, name, function)

    replace("cutlass_fused_moe", _cutlass)
    for entry in (
        "fp4_block_scale",
        "fp8_block_scale",
        "fp8_per_tensor_scale",
        "mxint4_block_scale",
    ):
        replace(f"trtllm_{entry}_moe", _trtllm)
        replace(f"trtllm_{entry}_routed_moe", _trtllm)
    monkeypatch.setitem(sys.modules, "deep_gemm", _deep_gemm(seen))
    monkeypatch.setattr(kernel, "gpu_problem", lambda *arguments: None)
    monkeypatch.setattr(kernel, "_gpu", lambda device: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: "stand-in")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (10, 0))
    return seen


def _trtllm(name, a, layout):
    if "mxint4" in name:  # it has only SwiGLU, and takes an id and a BF16 weight in one word
        a.activation_type = fused_moe.ActivationType.Swiglu
        if "routed" in name:
            a.topk_ids = a.topk_ids >> 16, (a.topk_ids << 16).view(torch.float32)
    launchers.check_trtllm(name, a)
    # The per-tensor entry point spells its scalars with a plural.
    tensors = {key.replace("_scales_", "_scale_"): value for key, value in vars(a).items()}
    scales = tensors.get("hidden_states_scale")
    if scales is not None and scales.dtype == torch.float32:
        scales = scales.T
    if "routed" in name:
        ids, weights = a.topk_ids
    else:
        method, renormalize = ROUTING[fused_moe.RoutingMethodType(a.routing_method_type).name]
        sizes = (a.n_group or 1, a.topk_group or 1, a.routed_scaling_factor or 1.0)
        routing = Routing(method, a.top_k, renormalize, *sizes)
        ids, weights = route(routing, Logits(a.routing_logits, a.routing_bias))
    experts = range(a.local_expert_offset, a.local_expert_offset + a.local_num_experts)
    # The tokens are already quantized. a2 cancels out; the reference needs it to place the clamp.
    tensors |= {
        "a1_gscale": torch.tensor(1.0),
        "a2_gscale": 1 / torch.tensor(layout.input_scales.a2),
    }
    on_input = getattr(a, "use_routing_scales_on_input", False)
    layer = _layer(layout, experts, tensors, a.activation_type, on_input)
    output = layer.run_reference(_decode(a.hidden_states, scales), ids, weights).bfloat16()
    return [output] if "fp4" in name else output


def _cutlass(name, a, layout):
    launchers.check_cutlass(a)
    tensors = {
        "gemm1_weights": a.fc1_expert_weights.view(torch.uint8),
        "gemm2_weights": a.fc2_expert_weights.view(torch.uint8),
        "gemm1_bias": a.fc1_expert_biases,
        "gemm2_bias": a.fc2_expert_biases,
        "gemm1_alpha": a.swiglu_alpha,
        "gemm1_beta": a.swiglu_beta,
        "gemm1_clamp_limit": a.swiglu_limit,
        "a1_gscale": torch.tensor(1.0),
    }
    scales = first = second = None
    if a.input_sf is not None:
        rows, columns = a.input_sf.shape
        tiles = a.input_sf.view(rows // 128, columns // 4, 32, 4, 4).transpose(1, 3)
        scales = tiles.reshape(rows, columns)[: len(a.input)]
    if a.use_mxfp8_act_scaling:
        first, first_global, second, second_global = a.quant_scales
        assert (first_global == 1).all() and (second_global == 1).all()
    else:
        if len(a.quant_scales) == 6:
            _, first, dequantize, quantize, second, last = a.quant_scales
        else:
            dequantize, quantize, last, _ = a.quant_scales
        linear = dequantize if a.activation_type.is_gated else torch.ones_like(dequantize)
        tensors["output1_scale_gate_scalar"], tensors["output2_scale_scalar"] = dequantize, last
        tensors["output1_scale_scalar"], tensors["a2_gscale"] = linear * quantize, quantize
    for gemm, blocks in (("gemm1", first), ("gemm2", second)):
        tensors[f"{gemm}_weights_scale"] = None if blocks is None else blocks.view(torch.uint8)
    held = len(a.fc1_expert_weights)
    assert int(a.token_selected_experts.max()) < a.ep_size * held
    layer = _layer(
        layout, range(a.ep_rank * held, (a.ep_rank + 1) * held), tensors, a.activation_type
    )
    tokens = _decode(a.input, scales)
    a.output.copy_(layer.run_reference(tokens, a.token_selected_experts, a.token_final_scales))
    return [a.output]


def _layer(layout, experts, tensors, activation_type, weight_on_input=False):
    """A layer that holds what the kernel was given, and knows only the layout besides."""
    spec, name = layout.spec, ACTIVATIONS[fused_moe.ActivationType(activation_type).name]
    if tensors.get("gemm1_clamp_limit") is not None:
        name = "swiglu_clamped"
    spec = dataclasses.replace(
        spec,
        experts=2**16,
        hidden=spec.padded_hidden,
        activation=dataclasses.replace(spec.activation, name=name),
        routing=Routing("top1_sigmoid", weight_on_input=weight_on_input),
    )
    return RankLayer("", 0, "sm100", experts, dataclasses.replace(layout, spec=spec), tensors)


def _decode(codes, scales, block=None):
    """Codes times their block scales. FP4 tokens have e4m3 scales; other bytes are exponents."""
    if codes.dtype in (torch.uint8, torch.int8):
        pairs = codes.view(torch.uint8).long()
        values = E2M1[torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)]
    else:
        values = codes.float()
    if scales is None:
        return values
    if scales.element_size() == 1 and not (codes.dtype == torch.uint8 and scales.dtype == E4M3):
        scales = 2.0 ** (scales.view(torch.uint8).float() - 127)
    block = block or values.shape[-1] // scales.shape[-1]
    return values * scales.float().repeat_interleave(block, dim=-1)[..., : values.shape[-1]]


def _deep_gemm(seen):
    """DeepGEMM on sm100. Its wheels need a CUDA build of torch, so no signature is bound here."""

    def operands(name, a, b, d, recipe_a, recipe_b):
        seen.append((name, {"a": a, "b": b, "recipe_a": recipe_a, "recipe_b": recipe_b}))
        launchers.check_deepgemm(a, b, d, recipe_a, recipe_b)
        exponents = torch.stack([b[1] >> shift & 255 for shift in (0, 8, 16, 24)], dim=-1)
        weights = _decode(b[0], exponents.flatten(-2).to(torch.uint8), recipe_b[1])
        return _decode(*a), weights

    def contiguous(a, b, d, grouped_layout, *, recipe_a, recipe_b):
        tokens, weights = operands("contiguous", a, b, d, recipe_a, recipe_b)
        assert grouped_layout.dtype == torch.int32 and grouped_layout.shape == d.shape[:1]
        d.fill_(torch.nan)
        for start in range(0, len(d), 128):  # a tile's first row says whose weights it takes
            rows, expert = slice(start, start + 128), int(grouped_layout[start])
            assert expert >= 0 and set(grouped_layout[rows].tolist()) <= {expert, -1}
            d[rows] = tokens[rows] @ weights[expert].T

    def masked(a, b, d, masked_m, expected_m, *, recipe_a, recipe_b):
        tokens, weights = operands("masked", a, b, d, recipe_a, recipe_b)
        assert masked_m.dtype == torch.int32 and len(masked_m) == len(d) and expected_m > 0
        d.fill_(torch.nan)
        for expert, count in enumerate(masked_m.tolist()):
            d[expert, :count] = tokens[expert, :count] @ weights[expert].T

    return SimpleNamespace(
        __version__="stand-in",
        get_mk_alignment_for_contiguous_layout=lambda: 128,
        m_grouped_fp8_fp4_gemm_nt_contiguous=contiguous,
        m_grouped_fp8_fp4_gemm_nt_masked=masked,
    )
