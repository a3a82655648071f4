"""A server that was started for other shards stops, and is told what fixes it."""

import pytest
from sglang.srt.model_loader import loader

import moeconv
from moeconv import Refusal
from tests.engines.harness.models import Recipe, reconfigured
from tests.engines.harness.sglang_rank import expert_layers, kernel_calls, started

NVFP4 = Recipe("nvfp4")


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ("--tp-size 4", r"TP size is 2 .* but 4 .*--tp-size 2 .*moeconv shard --tp 4 "),
        ("--ep-size 2", "TP size is 2 .* but 1 here"),
    ],
)
def test_other_flags(sharded, added, message):
    with pytest.raises(Refusal, match=message):
        kernel_calls(f"{sharded(NVFP4, engine='sglang', tp=2).serve_command} {added}", rank=1)


def test_a_shared_kv_store_needs_a_name_of_the_models_own(sharded):
    command = sharded(NVFP4, engine="sglang", tp=2).serve_command
    with pytest.raises(Refusal, match="read each other's KV"):
        kernel_calls(f"{command} --hicache-storage-backend file", rank=1)
    assert kernel_calls(f"{command} --hicache-storage-backend file --served-model-name a/b", rank=1)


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


def test_without_the_plugin(sharded, monkeypatch):
    monkeypatch.setattr(
        "sglang.srt.model_loader.get_model_loader", loader.get_model_loader.__wrapped__
    )
    with pytest.raises(RuntimeError, match="Cannot find any model weights"):
        kernel_calls(sharded(NVFP4, engine="sglang", tp=2).serve_command, rank=0)
