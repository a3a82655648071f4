"""Catches the arguments of a FlashInfer MoE kernel, and works out what it would compute from them.

Nothing of moeconv is used. Layouts are undone by passing positions through FlashInfer's functions.
"""

import inspect
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tests.engines.harness.device import interleave_scales
from tests.engines.harness.models import E4M3, decode_fp4, spread


@dataclass
class Call(BaseException):
    """Raised in place of running a kernel."""

    kernel: str
    arguments: dict
    token_gain: float  # what the activation quantizer multiplied the tokens by


PER_TOKEN = (
    *("hidden_states", "hidden_states_scale", "input", "input_sf", "output", "workspace_buffer"),
    *("routing_logits", "topk_ids", "token_selected_experts", "token_final_scales"),
)

quantizer = SimpleNamespace(gain=1.0)


def catch(run):
    quantizer.gain = 1.0
    try:
        run()
    except Call as call:
        return call.with_traceback(None)
    raise AssertionError("no kernel was called")


def held(first, block, fc1, fc1_scales, fc2, fc2_scales):
    """For DeepGEMM, which the engines reach only through Triton kernels: what they hold for it."""
    from flashinfer import ActivationType

    matrices = {"fc1": fc1, "fc1_scales": fc1_scales, "fc2": fc2, "fc2_scales": fc2_scales}
    return Call(
        "deep_gemm",
        matrices | {"first": first, "block": block, "activation_type": ActivationType.Swiglu},
        1.0,
    )


def install():
    import flashinfer.fused_moe

    def catcher(name):
        signature = inspect.signature(getattr(flashinfer.fused_moe, name))

        def kernel(*args, **kwargs):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            raise Call(name, bound.arguments, quantizer.gain)

        kernel.__signature__ = signature
        return kernel

    for name in FLASHINFER_READERS:
        kernel = catcher(name)
        setattr(flashinfer, name, kernel)
        setattr(flashinfer.fused_moe, name, kernel)


def unshuffle(stored, gated=False, tile=128):
    """Rows [E, R, ...] in the order they had before trtllm-gen's permutation."""
    from flashinfer import reorder_rows_for_gated_act_gemm, shuffle_matrix_a

    rows = torch.arange(stored.shape[1])[:, None]
    rows = shuffle_matrix_a(reorder_rows_for_gated_act_gemm(rows) if gated else rows, tile)
    return stored[:, rows.flatten().argsort()]


def block_scales(stored, weights, block):
    """The value of the scale of each weight, from tiles of 128 x 4 bytes."""
    experts, rows, columns = weights.shape
    sources = interleave_scales(torch.arange(rows * columns // block).reshape(rows, -1))
    raw = stored.view(torch.uint8).reshape(experts, -1)[:, sources.argsort()]
    values = raw.view(E4M3).float() if block == 16 else 2 ** (raw - 127.0)
    return spread(values.reshape(experts, rows, -1), rows, columns)


def scaled(weights, scales):
    """The kernels tell NVFP4 from MXFP4 by the number of scales."""
    return weights * block_scales(scales, weights, weights.numel() // scales.nbytes)


@dataclass
class Experts:
    """y = down(activation(gate_scale * gate, up) * up_scale) * down_scale, biases included."""

    first: int
    fc1: torch.Tensor  # [E, 2I, H], up before gate
    fc2: torch.Tensor
    fc1_bias: torch.Tensor | None = None
    fc2_bias: torch.Tensor | None = None
    gate_scale: torch.Tensor | None = None
    up_scale: torch.Tensor | None = None
    down_scale: torch.Tensor | None = None
    alpha: torch.Tensor | None = None
    beta: torch.Tensor | None = None
    limit: torch.Tensor | None = None


def activation(arguments):
    from flashinfer import ActivationType

    return ActivationType(arguments["activation_type"]).name


def is_gated(arguments):
    return activation(arguments) != "Relu2"


def read_trtllm_fp4(a):
    fc1_bias, fc2_bias = a["gemm1_bias"], a["gemm2_bias"]
    return Experts(
        a["local_expert_offset"],
        unshuffle(scaled(decode_fp4(a["gemm1_weights"]), a["gemm1_weights_scale"]), is_gated(a)),
        unshuffle(scaled(decode_fp4(a["gemm2_weights"]), a["gemm2_weights_scale"])),
        None if fc1_bias is None else unshuffle(fc1_bias, gated=True),
        None if fc2_bias is None else unshuffle(fc2_bias),
        a["output1_scale_gate_scalar"],
        a["output1_scale_scalar"],
        a["output2_scale_scalar"],
        a["gemm1_alpha"],
        a["gemm1_beta"],
        a["gemm1_clamp_limit"],
    )


def read_trtllm_fp8_block(a):
    def matrix(name, gated):
        weights, scales = a[name].float(), a[f"{name}_scale"]
        if scales.dtype == torch.uint8:
            return unshuffle(scaled(weights, scales), gated)
        if a["weight_layout"] == 2:  # BlockMajorK: [E, K/128, R, 128]
            weights = weights.transpose(1, 2).flatten(2)
        if a["use_shuffled_weight"]:
            weights = unshuffle(weights, tile=64)
        return weights * spread(scales, *weights.shape[1:])

    fc1, fc2 = matrix("gemm1_weights", True), matrix("gemm2_weights", False)
    return Experts(a["local_expert_offset"], fc1, fc2)


def read_trtllm_fp8_tensor(a):
    return Experts(
        a["local_expert_offset"],
        unshuffle(a["gemm1_weights"].float(), is_gated(a)),
        unshuffle(a["gemm2_weights"].float()),
        gate_scale=a["output1_scales_gate_scalar"],
        up_scale=a["output1_scales_scalar"],
        down_scale=a["output2_scales_scalar"],
    )


def read_cutlass(a):
    fc1, fc2, scales = a["fc1_expert_weights"], a["fc2_expert_weights"], a["quant_scales"]
    if a["use_w4_group_scaling"]:
        raise NotImplementedError("compare these arguments with a stock load's instead")
    if fc1.dtype == torch.int64:
        fc1, fc2 = decode_fp4(fc1.view(torch.uint8)), decode_fp4(fc2.view(torch.uint8))
    experts = Experts(
        a["ep_rank"] * len(fc1),
        fc1.float(),
        fc2.float(),
        a["fc1_expert_biases"],
        a["fc2_expert_biases"],
        alpha=a["swiglu_alpha"],
        beta=a["swiglu_beta"],
        limit=a["swiglu_limit"],
    )
    if a["use_deepseek_fp8_block_scale"]:
        experts.fc1 *= spread(scales[0], *fc1.shape[1:])
        experts.fc2 *= spread(scales[1], *fc2.shape[1:])
        return experts
    if a["use_mxfp8_act_scaling"]:
        experts.fc1, experts.fc2 = scaled(fc1, scales[0]), scaled(fc2, scales[2])
        return experts
    if len(scales) == 6:
        _, fc1_scales, fc1_scale, fc2_gain, fc2_scales, fc2_scale = scales
        experts.fc1, experts.fc2 = scaled(fc1, fc1_scales), scaled(fc2, fc2_scales)
    else:
        fc1_scale, fc2_gain, fc2_scale, _ = scales
    experts.gate_scale = fc1_scale
    experts.up_scale = (fc1_scale if is_gated(a) else torch.ones_like(fc1_scale)) * fc2_gain
    experts.down_scale = fc2_scale
    return experts


def read_deepgemm(a):
    def matrix(name):
        codes, scales = a[name], a[f"{name}_scales"]
        weights = codes.float() if codes.dtype == E4M3 else decode_fp4(codes.view(torch.uint8))
        if scales.dtype == torch.int32:  # four exponents to a word, and the rows next to each other
            assert scales.stride(1) == 1
            exponents = scales.flatten().view(torch.uint8).reshape(*scales.shape[:2], -1)
            scales = 2 ** (exponents[..., : weights.shape[2] // a["block"]] - 127.0)
        return weights * spread(scales, *weights.shape[1:])

    gate, up = matrix("fc1").chunk(2, 1)
    return Experts(a["first"], torch.cat([up, gate], 1), matrix("fc2"))


FLASHINFER_READERS = {
    "trtllm_fp4_block_scale_moe": read_trtllm_fp4,
    "trtllm_fp4_block_scale_routed_moe": read_trtllm_fp4,
    "trtllm_fp8_block_scale_moe": read_trtllm_fp8_block,
    "trtllm_fp8_block_scale_routed_moe": read_trtllm_fp8_block,
    "trtllm_fp8_per_tensor_scale_moe": read_trtllm_fp8_tensor,
    "cutlass_fused_moe": read_cutlass,
}
READERS = FLASHINFER_READERS | {"deep_gemm": read_deepgemm}


def token_gain(call):
    """CUTLASS quantizes BF16 tokens itself when it is given NVFP4's six scales."""
    scales = call.arguments.get("quant_scales", ())
    if len(scales) == 6 and call.arguments["input"].dtype == torch.bfloat16:
        return float(scales[0].flatten()[0])
    return call.token_gain


def outputs(call, tokens):
    """The first local expert's number, and the output of each local expert: [E, T, H]."""
    experts = READERS[call.kernel](call.arguments)
    hidden = tokens.shape[1]
    assert call.arguments.get("intermediate_size", experts.fc2.shape[2]) == experts.fc2.shape[2]

    def each(values, default):
        return default if values is None else values.float().reshape(len(experts.fc1), 1, -1)

    x = torch.nn.functional.pad(tokens, (0, experts.fc1.shape[2] - hidden)) * token_gain(call)
    raw = x @ experts.fc1.mT + each(experts.fc1_bias, 0)
    up, gate = raw.chunk(2, -1) if is_gated(call.arguments) else (torch.ones_like(raw), raw)
    limit = each(experts.limit, torch.inf)
    gate = gate.clamp(max=limit) * each(experts.gate_scale, 1)
    up = (up.clamp(-limit, limit) + each(experts.beta, 0)) * each(experts.up_scale, 1)
    kind = activation(call.arguments)
    if kind == "Relu2":
        gate = gate.relu() ** 2
    elif kind.startswith("Geglu"):
        gate = torch.nn.functional.gelu(gate, approximate="tanh")
    else:
        assert kind.startswith("Swiglu")
        gate = gate * torch.sigmoid(each(experts.alpha, 1) * gate)
    y = ((gate * up) @ experts.fc2.mT + each(experts.fc2_bias, 0)) * each(experts.down_scale, 1)
    return experts.first, y[..., :hidden]


def tensors_of(call):
    """The arguments that are tensors, but for the tokens and their routes, by name."""
    flat = {}
    for name, value in call.arguments.items():
        items = enumerate(value) if name == "quant_scales" else [("", value)]
        flat |= {f"{name}{i}": item for i, item in items if isinstance(item, torch.Tensor)}
    return {name: tensor for name, tensor in flat.items() if name not in PER_TOKEN}


def differences(first, second):
    """The names of the arguments in which two calls differ by so much as a bit."""

    def summary(call):
        plain = {k: v for k, v in call.arguments.items() if isinstance(v, int | float | None)}
        return plain | {
            "kernel": call.kernel,
            "token_gain": call.token_gain,
            **{
                name: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes())
                for name, t in tensors_of(call).items()
            },
        }

    first, second = summary(first), summary(second)
    return sorted(name for name in first | second if first.get(name) != second.get(name))


def error(model, calls_by_rank):
    """The worst relative error, over layers, experts and tokens, of the sum over ranks."""
    worst = 0.0
    for answer, calls in zip(model.answers, zip(*calls_by_rank, strict=True), strict=True):
        total = torch.zeros_like(answer)
        for call in calls:
            first, part = outputs(call, model.tokens)
            total[first : first + len(part)] += part
        errors = (total - answer).norm(dim=-1) / answer.norm(dim=-1)
        worst = max(worst, float(errors.nan_to_num(torch.inf).max()))
    return worst
