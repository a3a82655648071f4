"""Kernel-ready shards in an engine that wants other bytes: their layout is undone."""

import dataclasses
import logging
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.quantization.utils import flashinfer_fp4_moe

from moeconv import Refusal
from moeconv.engines.serving import serve_command
from tests.engines.harness import device, kernels
from tests.engines.harness.models import Recipe
from tests.engines.harness.vllm_rank import expert_layers, kernel_calls, started

NVFP4 = Recipe("nvfp4")
BLOCK = Recipe("fp8_block", intermediate=256)


@pytest.fixture
def said():
    with mock.patch.object(logging.getLogger("vllm.moeconv"), "warning") as warning:
        yield lambda: [call.args[0] % call.args[1:] for call in warning.call_args_list]


def on_backend(command, backend):
    return f"{command} --moe-backend {backend}"


@pytest.mark.parametrize(
    ("recipe", "made_for", "served_on"),
    [
        (NVFP4, "trtllm", "flashinfer_cutlass"),
        (NVFP4, "cutlass", "flashinfer_trtllm"),
        (BLOCK, "deepgemm", "flashinfer_trtllm"),
        (Recipe("fp8_tensor"), "cutlass", "flashinfer_trtllm"),
        (Recipe("mxfp8", intermediate=256), "deepgemm", "flashinfer_trtllm"),
        (Recipe("mxfp4", "gpt_oss", intermediate=256), "cutlass", "flashinfer_trtllm"),
    ],
    ids=lambda each: getattr(each, "dialect", each),
)
def test_another_kernel_or_gpu(model, sharded, said, recipe, made_for, served_on):
    arch = "sm100" if recipe.dialect in ("nvfp4", "mxfp8") else "sm90"
    out = sharded(recipe, tp=2, backend=made_for, arch=arch)
    calls = [kernel_calls(on_backend(out.serve_command, served_on), rank) for rank in range(2)]
    assert kernels.error(model(recipe), calls) < 1e-5
    assert len(said()) == 2 and "undoing the shards' layout" in said()[0]


def test_shards_that_were_made_for_sglang(model, sharded, said):
    for recipe, undone in (NVFP4, 0), (BLOCK, 1):
        out = sharded(recipe, tp=1, engine="sglang")
        command = serve_command(dataclasses.replace(out.manifest, engine="vllm"), str(out.path))
        assert kernels.error(model(recipe), [kernel_calls(command, rank=0)]) < 1e-5
        assert len(said()) == undone


def parameters(command):
    with started(command, rank=0) as loaded:
        return [
            {name: p.data.flatten().view(torch.uint8) for name, p in layer.named_parameters()}
            for layer in expert_layers(loaded)
        ]


def new_scale_tiles(monkeypatch):
    monkeypatch.setattr(flashinfer_fp4_moe, "swizzle_blockscale", lambda scales: scales.flip(1))
    return "cutlass", "lays out gemm1_weights_scale differently"


def more_padding(monkeypatch):
    align = flashinfer_fp4_moe.align_fp4_moe_hidden_dim_for_fi
    monkeypatch.setattr(
        flashinfer_fp4_moe,
        "align_fp4_moe_hidden_dim_for_fi",
        lambda *tensors, min_alignment: align(*tensors, min_alignment=512),
    )
    return "trtllm", "but the engine has"


@pytest.mark.parametrize("change", [new_scale_tiles, more_padding])
def test_a_release_with_a_new_layout_gets_the_weights_of_a_stock_load(
    model, sharded, monkeypatch, said, change
):
    recipe = Recipe("nvfp4", intermediate=256)
    backend, cause = change(monkeypatch)
    out = sharded(recipe, tp=2, backend=backend)
    ours = parameters(out.serve_command)
    ((line,),) = [said()]
    assert cause in line
    stock = f"vllm serve '{model(recipe).folder}' -tp 2 --moe-backend flashinfer_{backend}"
    for found, wanted in zip(ours, parameters(stock), strict=True):
        large = [name for name in wanted if len(wanted[name]) > 1000]
        assert len(large) == 4 and all(torch.equal(found[name], wanted[name]) for name in large)


def test_unequal_scales_would_be_lost(sharded):
    out = sharded(Recipe("nvfp4", up_to_gate=1 / 1.5), tp=2)
    with pytest.raises(Refusal, match="keeps one global scale.*moeconv shard --tp 2 --arch sm100"):
        kernel_calls(on_backend(out.serve_command, "flashinfer_cutlass"), rank=0)


def test_the_gpu_is_named(model, sharded, said):
    out = sharded(BLOCK, tp=1, backend="trtllm", arch="sm100")
    with device.on("sm90"):
        calls = kernel_calls(on_backend(out.serve_command, "flashinfer_cutlass"), rank=0)
    assert kernels.error(model(BLOCK), [calls]) < 1e-5
    assert "The GPU is sm100 in" in said()[0]
