"""Every sm100 call, on stand-ins: it binds, passes the launcher's checks, and is wired rightly."""

import pytest
import torch

import moeconv
from moeconv.checks import kernel_tokens
from moeconv.checks.kernel import NEGLIGIBLE
from moeconv.experts import Routing
from moeconv.formats.decode import token_errors
from moeconv.kernels.cutlass import FP8_TENSOR
from moeconv.kernels.routing import Logits, route
from moeconv.targets import DEFAULT_ARCHS, TARGETS
from tests.gpu.cases import SM90, SM100, Case
from tests.kernels import standins
from tests.producers import exported
from tests.upstream import read_tensors

SMALL = [case for case in SM100 if not case.sizes]


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_sm100_call(case, tmp_path, monkeypatch):
    source, out = case.shard(tmp_path)
    seen = standins.install(monkeypatch, out, case.export().prefix)
    monkeypatch.setattr(kernel_tokens, "BATCH_SIZES", (1, 7))
    monkeypatch.setattr(kernel_tokens, "_ALONE", 8)
    report = moeconv.verify(out, source, methods=["kernel"])
    assert seen and report.measurements
    # Stand-ins for FlashInfer do not round between the GEMMs, which leaves the BF16 output's error.
    if case.backend != "deepgemm":
        assert max(m.error for m in report.measurements) < 0.01


def test_every_target_has_a_case():
    cases = {(c.backend, c.export().format, c.arch) for c in SM90 + SM100 if not c.sizes}
    pairs = ((t, arch) for t in TARGETS for arch in t.archs if arch in DEFAULT_ARCHS)
    assert cases == {(t.backend, t.format.name, arch) for t, arch in pairs}


def _router(export, routing):
    bias = read_tensors(export.path)[routing.bias] if routing.bias else None
    return Logits(export.answer["router_logits"], bias)


@pytest.mark.parametrize(
    ("checkpoint", "method"),
    [
        ("qwen3_moe-fp8", "RenormalizeNaive"),
        ("mixtral-fp8", "Renormalize"),
        ("llama4-fp8", "Llama4"),
        ("deepseek_v3-fp8_native", "DeepSeekV3"),
        ("glm4_moe-nvfp4", "DeepSeekV3"),
        ("minimax_m2-nvfp4", "MiniMax2"),
        ("llama4-nvfp4", None),  # this entry point cannot weigh the input, so moeconv routes
    ],
)
def test_from_logits(checkpoint, method, tmp_path, monkeypatch):
    export = exported(checkpoint)
    _, out = Case("sm100", "trtllm", checkpoint, {"ep": 2}).shard(tmp_path)
    seen = standins.install(monkeypatch, out, export.prefix)
    layers = [moeconv.load_rank(out, rank)[export.prefix] for rank in (0, 1)]
    call, hidden = layers[0].call, export.answer["hidden_states"]
    router = _router(export, layers[0].spec.routing)

    got = sum(call.from_logits(layer, hidden, *router) for layer in layers)
    name, arguments = seen[-1]
    kind = standins.fused_moe.RoutingMethodType(arguments["routing_method_type"]).name
    assert (None if "routed" in name else kind) == method
    routes = export.answer["topk_ids"], export.answer["topk_weights"]
    want = sum(call(layer, hidden, *routes) for layer in layers)  # by the producer's own router
    # Llama 4's weight goes on before the rounding to FP8 with given routes, and after it here.
    assert token_errors(got, want, NEGLIGIBLE).max() < (0.08 if method == "Llama4" else 0.01)


def test_unknown_routing_is_refused():
    with pytest.raises(moeconv.Refusal, match="routing is unknown"):
        route(Routing("unknown", 2), Logits(torch.zeros(1, 4), None))


def test_the_launchers_checks_can_fail(tmp_path, monkeypatch):
    case = Case("sm100", "cutlass", "qwen3_moe-fp8", {"tp": 1})
    export, (_, out) = case.export(), case.shard(tmp_path)
    standins.install(monkeypatch, out, export.prefix)
    layer = moeconv.load_rank(out, 0)[export.prefix]
    inputs = [export.answer[key] for key in ("hidden_states", "topk_ids", "topk_weights")]
    assert FP8_TENSOR(layer, *(tensor[:0] for tensor in inputs)).shape == (0, layer.spec.hidden)
    layer.tensors["a1_gscale"] = layer.tensors["a1_gscale"][None]  # the binding wants no axis
    with pytest.raises(AssertionError, match="QuantParams::FP8"):
        FP8_TENSOR(layer, *inputs)
