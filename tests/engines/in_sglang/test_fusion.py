"""A shared expert that SGLang fuses stays fused, and the layer ends as a stock load leaves it."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from sglang.srt.layers.quantization.modelopt_quant import ModelOptNvFp4FusedMoEMethod

import moeconv
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe
from tests.engines.harness.sglang_rank import (
    expert_layers,
    kernel_call,
    only_experts_laid_out,
    parameters,
    started,
)

ALPHAS = {"quant_scales2", "quant_scales5"}  # of CUTLASS


@pytest.fixture(autouse=True)
def in_order(monkeypatch):
    """On threads, a shared expert would keep its gate's input scale or its up's, by chance."""
    loader = "sglang.srt.models.deepseek_common.deepseek_weight_loader"
    monkeypatch.setattr(f"{loader}.should_async_load", lambda _: False)


def deepseek(dialect, intermediate=256):
    return Recipe(dialect, "deepseek_v3", intermediate=intermediate)


def fused(path, backend, tp=2, ep=1):
    """By default SGLang fuses only with 256 experts."""
    flags = f"--tp-size {tp} --ep-size {ep} --moe-runner-backend {backend}"
    return f"sglang serve --model-path '{path}' {flags} --enforce-shared-experts-fusion"


def as_bytes(layers):
    """Older releases hold a place for the swizzled scales, which nothing has filled yet."""
    return [
        {n: p.data.flatten().view(torch.uint8) for n, p in each.items() if "swizzled" not in n}
        for each in layers
    ]


def fused_calls(command):
    with only_experts_laid_out(), started(command, rank=1) as loaded:
        assert [layer.num_fused_shared_experts for layer in expert_layers(loaded)] == [1, 1]
        return [kernel_call(layer) for layer in expert_layers(loaded)]


@pytest.mark.parametrize("ep", [1, 2])
@pytest.mark.parametrize(
    ("dialect", "backend"),
    [("fp8_block", "triton"), ("fp8_tensor", "triton"), ("nvfp4", "flashinfer_cutlass")],
)
def test_portable_shards(model, sharded, dialect, backend, ep):
    out = sharded(deepseek(dialect), engine="sglang", backend="portable", tp=2, ep=ep)
    ours, stock = (
        parameters(fused(path, backend, ep=ep), rank=1)
        for path in (out.path, model(deepseek(dialect)).folder)
    )
    assert len(ours[0]["w2_weight"]) == 8 // ep + 1
    torch.testing.assert_close(as_bytes(ours), as_bytes(stock), rtol=0, atol=0)


def test_kernel_ready_shards(model, sharded):
    recipe = deepseek("fp8_block_ue8m0")
    out = sharded(recipe, engine="sglang", backend="deepgemm", tp=2)
    calls = (fused_calls(fused(path, "deep_gemm")) for path in (out.path, model(recipe).folder))
    assert [kernels.differences(*pair) for pair in zip(*calls, strict=True)] == [[], []]


def test_a_layout_that_is_undone_keeps_the_shared_expert(model, sharded, monkeypatch):
    out = sharded(deepseek("nvfp4"), engine="sglang", backend="cutlass", tp=2)
    monkeypatch.setattr(ModelOptNvFp4FusedMoEMethod, "load_up_proj_weight_first", False)
    paths = out.path, model(deepseek("nvfp4")).folder
    calls = (fused_calls(fused(path, "flashinfer_cutlass")) for path in paths)
    for ours, stock in zip(*calls, strict=True):
        assert set(kernels.differences(ours, stock)) <= ALPHAS


@pytest.mark.parametrize("ep", [1, 2])
@pytest.mark.parametrize("factor", [1 / 16, 16], ids=["smallest", "largest"])
def test_the_shared_experts_input_scale_counts(model, tmp_path, factor, ep):
    source = shutil.copytree(model(deepseek("nvfp4")).folder, tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    for key in tensors:
        if "shared_experts" in key and key.endswith("input_scale"):
            tensors[key] *= factor
    save_file(tensors, source / "model.safetensors")
    out = moeconv.shard(
        source, tmp_path / "out", engine="sglang", backend="cutlass", tp=2, ep=ep, verify=False
    )
    calls = (fused_calls(fused(path, "flashinfer_cutlass", ep=ep)) for path in (out.path, source))
    for ours, stock in zip(*calls, strict=True):
        assert set(kernels.differences(ours, stock)) <= ALPHAS
        # Shards hold an expert's global scale only as its product with their own input scale.
        pairs = zip(ours.arguments["quant_scales"], stock.arguments["quant_scales"], strict=True)
        for one, other in pairs:
            torch.testing.assert_close(one, other, rtol=2**-22 if factor > 1 else 0, atol=0)


@pytest.mark.parametrize(
    ("dialect", "backend", "kernel"),
    [("fp8_block", "portable", "triton"), ("nvfp4", "cutlass", "flashinfer_cutlass")],
)
def test_padded_shards_end_as_the_padded_checkpoint_does(
    model, sharded, tmp_path, dialect, backend, kernel
):
    recipe = deepseek(dialect, {"fp8_block": 384, "nvfp4": 320}[dialect])
    out = sharded(recipe, engine="sglang", backend=backend, tp=2, align=128)
    padded = moeconv.pad(model(recipe).folder, tmp_path / "out", engine="sglang", tp=2, align=128)

    def laid_out(path):
        with only_experts_laid_out(), started(fused(path, kernel), rank=1) as loaded:
            return as_bytes(
                {n: p for n, p in layer.named_parameters() if p.ndim == 3}
                for layer in expert_layers(loaded)
            )

    torch.testing.assert_close(laid_out(out.path), laid_out(padded.path), rtol=0, atol=0)


def test_an_unquantized_shared_expert_is_refused_and_the_advice_works(sharded):
    recipe = Recipe("fp8_block", "deepseek_v3", intermediate=256, quantized=())
    command = fused(sharded(recipe, engine="sglang", backend="portable", tp=2).path, "triton")
    with pytest.raises(moeconv.Refusal, match=r"not quantized.*--disable-shared-experts-fusion"):
        parameters(command, rank=1)
    assert len(parameters(command.replace("--enforce", "--disable"), rank=1)[0]["w2_weight"]) == 8
