"""moeconv's own sm100 calls, which have never run on a GPU, against those that vLLM makes."""

import pytest
import torch
from flashinfer import SfLayout
from flashinfer.fused_moe import RoutingMethodType

import moeconv
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.vllm_rank import kernel_calls

GPT_OSS = Recipe("mxfp4", "gpt_oss", intermediate=320, hidden=320)
MXFP8_TOKENS = "--quantization-config.moe.activation mxfp8"

# What FlashInfer takes None to mean.
DEFAULTS = {
    "n_group": 0,
    "topk_group": 0,
    "routed_scaling_factor": 1.0,
    "hidden_states_scale_layout": SfLayout.layout_linear.value,
}
# Where the two differ on purpose. vLLM brings its own output buffer. moeconv never tells CUTLASS
# its TP rank, which would make the kernel skip the down bias and so hide a wrong one.
APART = ("output", "tp_size", "tp_rank")


def own_call(layer, theirs):
    """moeconv's call of the same entry point, for tokens of the same type."""
    tokens, logits = torch.ones(4, layer.spec.hidden), torch.zeros(4, layer.spec.experts)
    routes = torch.tensor([[0, 1]] * 4), torch.ones(4, 2)

    def run(way):
        if "routed" in theirs.kernel:
            return kernels.catch(lambda: way(layer, tokens, *routes))
        bias = theirs.arguments.get("routing_bias")
        return kernels.catch(lambda: way.from_logits(layer, tokens, logits, bias))

    def token_type(call):
        return call.arguments.get("hidden_states", call.arguments.get("input")).dtype

    calls = map(run, layer.call.ways(layer.spec.activation.name))
    (call,) = [call for call in calls if token_type(call) == token_type(theirs)]
    return call


def same(name, ours, theirs):
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(same, [name] * len(ours), ours, theirs))
    if not isinstance(ours, torch.Tensor) or not isinstance(theirs, torch.Tensor):
        ours, theirs = (
            DEFAULTS.get(name) if v is None else getattr(v, "value", v) for v in (ours, theirs)
        )
        return type(ours) is type(theirs) and ours == theirs
    if ours.dtype != theirs.dtype:
        return False
    if name in kernels.PER_TOKEN:
        return ours.numel() == theirs.numel() if name == "input_sf" else ours.shape == theirs.shape
    if ours.ndim == 0:  # CUTLASS takes an input scale for the layer, or one for each expert
        ours = ours.expand(theirs.shape)
    if ours.dtype == torch.float32 and ours.ndim <= 1:
        return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=3e-7, atol=0)
    return ours.stride() == theirs.stride() and torch.equal(
        ours.view(torch.uint8), theirs.view(torch.uint8)
    )


def differing(ours, theirs):
    assert ours.kernel == theirs.kernel
    compared = (name for name in theirs.arguments if name not in APART)
    return {n for n in compared if not same(n, ours.arguments[n], theirs.arguments[n])}


def both_calls(out, more=""):
    theirs = kernel_calls(f"{out.serve_command} {more}", rank=1)[0]
    return own_call(next(iter(moeconv.load_rank(out.path, 1).values())), theirs), theirs


@pytest.mark.parametrize("parallel", [{"tp": 2}, {"tp": 2, "ep": 2}], ids=name)
@pytest.mark.parametrize(
    ("recipe", "backend"),
    [
        (Recipe("nvfp4"), "trtllm"),
        (Recipe("mxfp8", intermediate=320, quantized=()), "trtllm"),
        (Recipe("fp8_block", intermediate=384), "trtllm"),
        (Recipe("fp8_tensor"), "trtllm"),
        (Recipe("nvfp4"), "cutlass"),
        (GPT_OSS, "cutlass"),
        (Recipe("fp8_tensor"), "cutlass"),
    ],
    ids=name,
)
def test_every_argument_matches(sharded, recipe, backend, parallel):
    assert not differing(*both_calls(sharded(recipe, backend=backend, arch="sm100", **parallel)))


@pytest.mark.parametrize("parallel", [{"tp": 2}, {"tp": 2, "ep": 2}], ids=name)
@pytest.mark.parametrize("tokens", ["", MXFP8_TOKENS], ids=["bf16", "mxfp8"])
def test_gpt_oss_differs_only_in_which_comes_first_of_softmax_and_top_k(sharded, tokens, parallel):
    ours, theirs = both_calls(sharded(GPT_OSS, backend="trtllm", arch="sm100", **parallel), tokens)
    assert differing(ours, theirs) == {"routing_method_type"}
    methods = [RoutingMethodType(c.arguments["routing_method_type"]).name for c in (ours, theirs)]
    assert methods == ["Renormalize", "RenormalizeNaive"]


def test_deepseek_differs_only_in_that_vllm_scales_after_the_kernel(sharded):
    ours, theirs = both_calls(sharded(Recipe("nvfp4", "deepseek_v3"), tp=4))
    assert differing(ours, theirs) == {"routed_scaling_factor"}
    assert [call.arguments["routed_scaling_factor"] for call in (ours, theirs)] == [2.5, 1.0]


def test_given_routes(sharded):
    ours, theirs = both_calls(sharded(Recipe("nvfp4", "gemma4_text"), tp=4))
    assert theirs.kernel == "trtllm_fp4_block_scale_routed_moe"
    assert not differing(ours, theirs)


@pytest.mark.parametrize("argument", ["gemm1_weights_scale", "output1_scale_scalar", "top_k"])
def test_a_wrong_argument_is_noticed(sharded, argument):
    ours, theirs = both_calls(sharded(Recipe("nvfp4"), backend="trtllm", arch="sm100", tp=2))
    value = ours.arguments[argument]
    ours.arguments[argument] = (
        value + 1 if argument == "top_k" else torch.cat([value[1:], value[:1]])
    )
    assert differing(ours, theirs) == {argument}
