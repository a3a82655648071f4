"""A layer's output by the plainest arithmetic, for checkpoints that no producer answers for.

tests/test_producer_answers.py holds this to the producers' answers.
"""

import torch
import torch.nn.functional as F

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_BYTES = torch.arange(256)
_E2M1_PAIRS = torch.stack([_E2M1[_BYTES % 16], _E2M1[_BYTES // 16]], dim=1)
_INT4_PAIRS = torch.stack([_BYTES % 16, _BYTES // 16], dim=1) - 8.0
_E4M3 = _BYTES.byte().view(torch.float8_e4m3fn).float()[:, None]
_E8M0 = _BYTES.byte().view(torch.float8_e8m0fnu).float()[:, None]


def _clamped_swiglu(gate, up):
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)


_ACTIVATIONS = {
    "gemma4": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "gpt_oss": _clamped_swiglu,
    "nemotron_h": lambda gate, up: F.relu(up) ** 2,
}


def weights(format, projection, expert):
    """One matrix, in float32."""
    table = _E2M1_PAIRS if "fp4" in format else _INT4_PAIRS if "int4" in format else _E4M3
    values = _look_up(table, projection.codes[expert])
    if projection.scales is not None:
        scales = projection.scales[expert]
        if scales.dtype == torch.uint8:
            scales = _look_up(_E4M3 if format == "nvfp4" else _E8M0, scales)
        blocks = values.view(len(scales), len(values) // len(scales), scales.shape[1], -1)
        blocks *= scales[:, None, :, None]
    return values if projection.multiplier is None else values.mul_(projection.multiplier[expert])


def plain_answer(layer, routes=None):
    """Like a producer's answer. Without `routes`, each token goes to two neighbouring experts."""
    routes = routes or _routes(len(layer.up.codes), layer.down.codes.shape[1])
    tokens, ids, shares = (routes[key] for key in ("hidden_states", "topk_ids", "topk_weights"))
    activate = _ACTIVATIONS.get(layer.model_type, lambda gate, up: F.silu(gate) * up)
    output = torch.zeros_like(tokens)
    for expert in range(len(layer.up.codes)):

        def project(projection, x, expert=expert):
            bias = None if projection.bias is None else projection.bias[expert].float()
            return F.linear(x, weights(layer.format, projection, expert), bias)

        share = (shares * (ids == expert)).sum(dim=1, keepdim=True)
        x, after = (tokens * share, 1) if layer.model_type == "llama4" else (tokens, share)
        gate = layer.gate and project(layer.gate, x)
        output += after * project(layer.down, activate(gate, project(layer.up, x)))
    return routes | {"output": output}


def _routes(experts, hidden):
    random = torch.Generator().manual_seed(0)
    return {
        "hidden_states": torch.randn(experts, hidden, generator=random).bfloat16().float(),
        "topk_ids": (torch.arange(experts)[:, None] + torch.arange(2)).int() % experts,
        "topk_weights": 0.25 + torch.rand(experts, 2, generator=random) / 2,
    }


def _look_up(table, codes):
    return F.embedding(codes.int(), table).flatten(1)
