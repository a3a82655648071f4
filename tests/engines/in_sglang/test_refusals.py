"""A server that was started for other shards stops, and is told what fixes it."""

import dataclasses

import pytest
from sglang.srt.layers.quantization.modelopt_quant import ModelOptNvFp4FusedMoEMethod
from sglang.srt.model_loader import loader

import moeconv
from moeconv import CheckFailed, Refusal
from moeconv.engines.serving import serve_command
from tests.engines.harness.models import Recipe, reconfigured
from tests.engines.harness.sglang_rank import expert_layers, kernel_calls, started

NVFP4 = Recipe("nvfp4")


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ("--tp-size 4", r"TP size is 2 .* but 4 .*--tp-size 2 .*moeconv shard --tp 4 "),
        ("--ep-size 2", "TP size is 2 .* but 1 here"),
        ("--moe-runner-backend flashinfer_cutlass", "--moe-runner-backend flashinfer_trtllm"),
        ("--enable-lora --max-lora-rank 8 --lora-target-modules all", "--backend portable"),
    ],
)
def test_other_flags(sharded, added, message):
    with pytest.raises(Refusal, match=message):
        kernel_calls(f"{sharded(NVFP4, engine='sglang', tp=2).serve_command} {added}", rank=1)


def test_fused_shared_experts(sharded):
    recipe = Recipe("fp8_block_ue8m0", "deepseek_v3", intermediate=256)
    command = sharded(recipe, engine="sglang", backend="deepgemm", tp=2).serve_command
    with pytest.raises(Refusal, match="Add --disable-shared-experts-fusion"):
        kernel_calls(command.replace("--disable-shared", "--enforce-shared"), rank=0)


def test_shards_for_vllm_load_only_where_the_bytes_are_the_same(sharded):
    def load(recipe):
        out = sharded(recipe, tp=2)
        manifest = dataclasses.replace(out.manifest, engine="sglang")
        return kernel_calls(serve_command(manifest, str(out.path)), rank=0)

    assert len(load(NVFP4)) == 2
    with pytest.raises(Refusal, match=r"engine is vllm .*--engine sglang"):
        load(Recipe("fp8_block", intermediate=384))


def test_an_engine_that_loads_gate_and_up_in_the_other_order(sharded, monkeypatch):
    monkeypatch.setattr(ModelOptNvFp4FusedMoEMethod, "load_up_proj_weight_first", False)
    with pytest.raises(CheckFailed, match="lays out gemm1_weights differently"):
        kernel_calls(sharded(NVFP4, engine="sglang", tp=2).serve_command, rank=0)


@pytest.mark.parametrize(
    ("recipe", "override", "computed"),
    [
        (Recipe("nvfp4", "deepseek_v3"), '{"swiglu_limit": 7}', "alpha 1, beta 0, limit 7"),
        (
            Recipe("mxfp4", "gpt_oss", intermediate=256),
            '{"hidden_act_alpha": 2}',
            "alpha 2, beta 1",
        ),
    ],
    ids=["limit", "alpha"],
)
def test_an_engine_that_clamps_otherwise(model, tmp_path, recipe, override, computed):
    source = reconfigured(model(recipe), tmp_path / "source", swiglu_limit=5.0)
    command = moeconv.shard(source, tmp_path / "out", engine="sglang", verify=False).serve_command
    with started(command, rank=0) as loaded:
        assert len(expert_layers(loaded)) == 2
    with pytest.raises(Refusal, match=rf"activation is .*limit 5\) in .* but .*{computed}"):
        kernel_calls(f"{command} --json-model-override-args '{override}'", rank=0)


def test_reloading(sharded):
    with started(sharded(NVFP4, engine="sglang", tp=2).serve_command, rank=0) as model:
        device = next(model.parameters()).device
        with pytest.raises(Refusal, match="cannot be reloaded"):
            loader.DefaultModelLoader.postprocess_weights(model, device)


def test_without_the_plugin(sharded, monkeypatch):
    monkeypatch.setattr(
        "sglang.srt.model_loader.get_model_loader", loader.get_model_loader.__wrapped__
    )
    with pytest.raises(RuntimeError, match="Cannot find any model weights"):
        kernel_calls(sharded(NVFP4, engine="sglang", tp=2).serve_command, rank=0)
