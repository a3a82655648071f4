"""The known answer in either engine, with stand-ins that compute from the kernels' arguments."""

import contextlib
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from moeconv.errors import CheckFailed
from moeconv.experts import Routing
from moeconv.kernels.routing import Logits, route
from moeconv.serve.known_answer import VARIABLE
from tests.engines.harness import kernels

# FlashInfer's RoutingMethodType, as its routing runner reads it: the method, and renormalizing.
ROUTING = {
    "Default": ("softmax_topk", False),
    "Renormalize": ("topk_softmax", False),
    "RenormalizeNaive": ("topk_softmax", False),
    "DeepSeekV3": ("grouped_sigmoid", True),
    "MiniMax2": ("sigmoid_topk", True),
    "Llama4": ("top1_sigmoid", False),
}


def routes(call, tokens):
    """The ids and weights that the kernel was given, or would find."""
    from flashinfer.fused_moe import RoutingMethodType

    a = SimpleNamespace(**call.arguments)
    if call.kernel == "cutlass_fused_moe":
        ids, weights = a.token_selected_experts, a.token_final_scales
        assert weights.dtype == torch.float32
        a.top_k, a.num_experts = ids.shape[1], a.ep_size * len(a.fc1_expert_weights)
    elif "routed" not in call.kernel:
        assert a.routing_logits.shape == (tokens, a.num_experts)
        assert a.routing_logits.is_contiguous()
        method, renormalize = ROUTING[RoutingMethodType(a.routing_method_type).name]
        sizes = a.n_group or 1, a.topk_group or 1, a.routed_scaling_factor or 1.0
        logits = Logits(a.routing_logits.float(), a.routing_bias)
        ids, weights = route(Routing(method, a.top_k, renormalize, *sizes), logits)
    elif isinstance(a.topk_ids, tuple):
        ids, weights = a.topk_ids
    else:  # an id and a BF16 weight in one word
        ids, weights = a.topk_ids >> 16, (a.topk_ids << 16).view(torch.float32)
    assert ids.dtype == torch.int32 and ids.shape == weights.shape == (tokens, a.top_k)
    assert ids.is_contiguous() and weights.is_contiguous()
    assert all(len(set(row) & set(range(a.num_experts))) == a.top_k for row in ids.tolist())
    return ids, weights.float()


def compute(call, tokens):
    a = call.arguments
    assert a.get("do_finalize", True) and len(a.get("hidden_states", a.get("input"))) == len(tokens)
    ids, weights = routes(call, len(tokens))
    first, outputs = kernels.outputs(call, tokens.float())
    shares = torch.stack([(weights * (ids == first + n)).sum(1) for n in range(len(outputs))])
    total = (outputs * shares[..., None]).sum(0).bfloat16()
    if (output := a.get("output")) is not None:
        output.zero_()[:, : total.shape[1]] = total
        total = output
    return total if "fp8" in call.kernel else [total]


def attributes(layer):
    """Of the layer, and of the objects that run its kernel."""
    kernel = getattr(layer.quant_method, "moe_kernel", None)
    owners = [layer, layer.quant_method]
    owners += [kernel.impl, kernel.fused_experts] if kernel else [layer.dispatcher]
    return {(type(o).__name__, name): value for o in owners for name, value in vars(o).items()}


@contextlib.contextmanager
def asking(kernel_class, setting="1"):
    """Yields the kernel calls and the log lines of the starts within."""
    seen, send = (
        SimpleNamespace(calls=[], slots=set(), lines=[], tokens=None),
        kernel_class.__call__,
    )

    def note_tokens(kernel, tokens, slot):  # the stand-ins for the quantizers keep only a scale
        seen.tokens, kernels.quantizer.gain = tokens.clone(), 1.0
        seen.slots.add(slot)
        before = attributes(kernel._module)
        output = send(kernel, tokens, slot)
        after = attributes(kernel._module)
        if kept := [name for name, value in after.items() if value is not before.get(name)]:
            pytest.fail(f"the call has left {kept} behind")  # no Exception, so it is not swallowed
        return output

    def launch(call):
        seen.calls.append(call)
        return compute(call, seen.tokens)

    def note(logger, level, message, arguments, **_):
        if "known answer" in (line := str(message) % arguments if arguments else str(message)):
            seen.lines.append(line)

    with (
        mock.patch.dict("os.environ", {VARIABLE: setting}),
        mock.patch.object(kernel_class, "__call__", note_tokens),
        mock.patch.object(kernels, "launch", launch),
        mock.patch.object(logging.Logger, "isEnabledFor", lambda _, level: level >= logging.INFO),
        mock.patch.object(logging.Logger, "_log", note),
    ):
        yield seen


def swap_gate_and_up(layer):
    for parameter in layer.w13_weight, layer.w13_weight_scale:
        data = parameter.data.view(torch.uint8)
        data.copy_(data.roll(data.shape[1] // 2, 1))


def misplace_scales(layer):
    data = layer.w13_weight_scale.data.view(torch.uint8)
    data.copy_(data.roll(1, 2))


def planted(method_class, fault):
    """The engine's own layout step begins with the fault."""
    step = method_class.process_weights_after_loading

    def faulty(method, layer):
        fault(layer)
        step(method, layer)

    return mock.patch.object(method_class, "process_weights_after_loading", faulty)


def check_passes(started, kernel_class, command, rank, kernel):
    with asking(kernel_class) as seen, started(command, rank):
        pass
    (line,) = seen.lines
    assert "has the known answer" in line and " on stand-in, error 0.00" in line, line
    assert 1 <= len(seen.slots) <= 3
    assert [kernel in call.kernel for call in seen.calls] == [True] * len(seen.slots)


def check_stops(started, kernel_class, command, method_class, fault):
    with (
        asking(kernel_class),
        planted(method_class, fault),
        pytest.raises(
            CheckFailed, match=r"layers\.1\..* gives a wrong answer on stand-in"
        ) as error,
        started(command, 1),
    ):
        pass
    assert error.value.code == "wrong_answer"


def check_turned_off(started, kernel_class, command, method_class):
    faulty = planted(method_class, swap_gate_and_up)
    with asking(kernel_class, "0") as seen, faulty, started(command, 1):
        assert not seen.calls and not seen.lines
