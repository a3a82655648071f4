"""Kernel-ready shards still serve where SGLang wants other bytes."""

import dataclasses

import pytest
from sglang.srt.layers.quantization.modelopt_quant import ModelOptNvFp4FusedMoEMethod

from moeconv.engines.serving import serve_command
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.sglang_rank import kernel_calls
from tests.engines.harness.stock import stock_command

NVFP4 = Recipe("nvfp4")


def error(model, command):
    return kernels.error(model, [kernel_calls(command, rank) for rank in range(2)])


@pytest.mark.parametrize(
    ("backend", "flag"), [("trtllm", "flashinfer_cutlass"), ("cutlass", "flashinfer_trtllm")]
)
def test_on_another_kernel(model, sharded, backend, flag):
    command = sharded(NVFP4, engine="sglang", backend=backend, tp=2).serve_command
    assert error(model(NVFP4), f"{command} --moe-runner-backend {flag}") < 1e-5


@pytest.mark.parametrize(
    "recipe",
    [Recipe("nvfp4", hidden=384), Recipe("nvfp4", intermediate=384)],
    ids=["hidden", "192"],
)
def test_made_for_the_newest_release(model, sharded, recipe):
    """Older ones do not pad the hidden size, and 0.5.21 pads a rank's columns to 128."""
    command = sharded(recipe, engine="sglang", engine_version="1.0.1", tp=2).serve_command
    assert error(model(recipe), command) < 1e-5


@pytest.mark.parametrize("recipe", [NVFP4, Recipe("fp8_block", intermediate=384)], ids=name)
def test_made_for_vllm(model, sharded, recipe):
    out = sharded(recipe, tp=2)
    manifest = dataclasses.replace(out.manifest, engine="sglang")
    assert error(model(recipe), serve_command(manifest, str(out.path))) < 1e-5


def test_an_engine_that_holds_gate_and_up_in_the_other_order(model, sharded, monkeypatch):
    recipe = Recipe("nvfp4", intermediate=256)
    out = sharded(recipe, engine="sglang", backend="cutlass", tp=2)
    monkeypatch.setattr(ModelOptNvFp4FusedMoEMethod, "load_up_proj_weight_first", False)
    commands = out.serve_command, stock_command(out.manifest, model(recipe).folder)
    pairs = zip(*(kernel_calls(command, rank=1) for command in commands), strict=True)
    assert [kernels.differences(*pair) for pair in pairs] == [[], []]
