"""Checkpoints that stock vLLM gets wrong: as published, as shards, and padded."""

import pytest

import moeconv
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe
from tests.engines.harness.stock import stock_command
from tests.engines.harness.vllm_rank import kernel_calls


def errors(model, shards, tmp_path):
    """Functions that measure the error of each of the three ways to serve the model."""
    manifest = shards.manifest

    def error(command):
        found = kernels.error(model, [kernel_calls(command, rank) for rank in range(manifest.tp)])
        print(f"{found:.2g}: {command}")  # docs/support.md quotes these
        return found

    def padded():
        out = moeconv.pad(model.folder, tmp_path / "out", tp=manifest.tp, backend=manifest.backend)
        return error(out.serve_command)

    return (
        lambda: error(stock_command(manifest, model.folder)),
        lambda: error(shards.serve_command),
        padded,
    )


def test_704_at_tp_8_loads_in_silence_with_the_wrong_scales(model, sharded, tmp_path):
    recipe = Recipe("nvfp4")
    stock, shards, padded = errors(model(recipe), sharded(recipe, tp=8), tmp_path)
    assert stock() > 0.5
    assert shards() < 1e-5
    assert padded() < 1e-5


def test_704_at_tp_4_is_refused_on_cutlass(model, sharded, tmp_path):
    recipe = Recipe("nvfp4")
    out = sharded(recipe, tp=4, backend="cutlass")
    stock, shards, padded = errors(model(recipe), out, tmp_path)
    with pytest.raises(NotImplementedError, match="padding for w1 and w3"):
        stock()
    assert shards() < 1e-5
    assert padded() < 1e-5


def test_unequal_global_scales_become_the_gates(model, sharded, tmp_path):
    recipe = Recipe("nvfp4", up_to_gate=1 / 1.5)
    stock, shards, padded = errors(model(recipe), sharded(recipe, tp=2), tmp_path)
    assert stock() == pytest.approx(0.5, abs=1e-3)
    assert shards() < 1e-5
    with pytest.raises(moeconv.Refusal) as refused:
        padded()
    assert refused.value.code == "unequal_scales"
