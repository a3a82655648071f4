"""Catches the arguments of a FlashInfer MoE kernel, and works out what it would compute."""

import inspect
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tests.engines.harness.weights import FLASHINFER_READERS, READERS, activation, is_gated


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


def launch(call):
    """A test that wants an output replaces this."""
    raise call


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
            return launch(Call(name, bound.arguments, quantizer.gain))

        kernel.__signature__ = signature
        return kernel

    for name in FLASHINFER_READERS:
        kernel = catcher(name)
        setattr(flashinfer, name, kernel)
        setattr(flashinfer.fused_moe, name, kernel)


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
    kind, alpha, gate_scale = (
        activation(call.arguments),
        each(experts.alpha, 1),
        each(experts.gate_scale, 1),
    )
    limit, beta = each(experts.limit, torch.inf), each(experts.beta, 0)
    if call.kernel == "cutlass_fused_moe":  # it clamps real values, and trtllm-gen accumulators
        limit, beta = limit / gate_scale, beta / gate_scale
    gate = gate.clamp(max=limit) * gate_scale
    if kind == "Situ":
        gate = alpha * torch.tanh(gate / alpha) * torch.sigmoid(gate)
        up, beta = beta * torch.tanh(up * gate_scale / beta), 0
    elif kind == "Relu2":
        gate = gate.relu() ** 2
    elif kind.startswith("Geglu"):
        gate = torch.nn.functional.gelu(gate, approximate="tanh")
    else:
        assert kind.startswith("Swiglu")
        gate = gate * torch.sigmoid(alpha * gate)
    up = (up.clamp(-limit, limit) + beta) * each(experts.up_scale, 1)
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


def slot_error(model, calls, experts=None):
    """The same for one rank of whole experts. Redundant slots repeat the first experts."""
    worst = 0.0
    for answer, call in zip(model.answers, calls, strict=True):
        first, found = outputs(call, model.tokens)
        wanted = answer[experts or torch.arange(first, first + len(found)) % len(answer)]
        errors = (found - wanted).norm(dim=-1) / wanted.norm(dim=-1)
        worst = max(worst, float(errors.nan_to_num(torch.inf).max()))
    return worst
