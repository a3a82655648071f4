"""MOECONV_SHARDS, in front of an unchanged command."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.speculative import pp_draft_embedding

import moeconv
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe
from tests.engines.harness.sglang_rank import kernel_calls, started

NVFP4 = Recipe("nvfp4", intermediate=256)
WITH_DRAFT = Recipe("fp8_block", "deepseek_v3", intermediate=256, draft=True)


def command(model):
    return f"sglang serve --model-path '{model}' --moe-runner-backend flashinfer_trtllm"


@pytest.fixture
def with_shards(sharded, monkeypatch):
    return lambda recipe: monkeypatch.setenv(
        "MOECONV_SHARDS", str(sharded(recipe, engine="sglang").path)
    )


def test_no_weights_of_the_source_are_downloaded(model, hub, tmp_path, monkeypatch):
    hub.add(repo := "owner/unchanged", model(WITH_DRAFT).folder)
    out = moeconv.shard(repo, tmp_path / "out", engine="sglang", verify=False)
    for cached in [*hub.home.glob("hub/*/snapshots/*/*.safetensors")]:
        cached.resolve().unlink()
        cached.unlink(missing_ok=True)
    monkeypatch.setenv("MOECONV_SHARDS", str(out.path))
    drafting = f"{command(repo)} --speculative-algorithm NEXTN"
    calls = kernel_calls(drafting, rank=0) + kernel_calls(drafting, rank=0, draft=True)
    assert kernels.error(model(WITH_DRAFT), [calls]) < 1e-5
    with started(drafting, rank=0, draft=True) as draft:
        embedding = pp_draft_embedding.load_draft_embedding_from_checkpoint(
            draft, repo, revision=None, load_config=LoadConfig()
        )
    own = load_file(model(WITH_DRAFT).folder / "model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(embedding, own)
    assert not [*hub.home.glob("hub/*/snapshots/*/*.safetensors")]


def test_another_checkpoint_is_refused_as_the_model_and_loads_as_its_draft(
    model, with_shards, tmp_path, monkeypatch
):
    with_shards(WITH_DRAFT)
    other = shutil.copytree(model(WITH_DRAFT).folder, tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    tensors["model.layers.2.eh_proj.weight"] *= 7
    save_file(tensors, other / "model.safetensors")
    with pytest.raises(moeconv.MoeconvError, match="made from"):
        kernel_calls(command(other), rank=0)
    build = ModelConfig.from_server_args

    def config(*arguments, is_draft_model=False, **options):  # as the draft's worker asks for it
        options |= {"model_path": str(other)} if is_draft_model else {}
        return build(*arguments, is_draft_model=is_draft_model, **options)

    monkeypatch.setattr(ModelConfig, "from_server_args", staticmethod(config))
    flags = f"--speculative-algorithm NEXTN --speculative-draft-model-path '{other}'"
    with started(f"{command(model(WITH_DRAFT).folder)} {flags}", rank=0, draft=True) as draft:
        (weight,) = (p for name, p in draft.named_parameters() if "eh_proj" in name)
        assert (weight == 7).all()


@pytest.mark.parametrize(
    "flags",
    ["--load-format dummy", "--load-format npcache", "--model-checksum sums.json"],
)
def test_a_flag_that_would_pass_the_shards_by_is_refused(model, with_shards, flags):
    with_shards(NVFP4)
    with pytest.raises(moeconv.Refusal, match=f"with {flags.split()[0]}.* unset MOECONV_SHARDS"):
        kernel_calls(f"{command(model(NVFP4).folder)} {flags}", rank=0)


def test_the_source_is_not_prefetched(model, with_shards, monkeypatch):
    prefetch = pytest.importorskip("sglang.srt.utils.weight_page_cache_prefetch")
    monkeypatch.setattr(prefetch, "_checkpoint_shards", listed := mock.Mock(return_value=[]))
    prefetch._start_weight_page_cache_prefetch(str(model(NVFP4).folder))
    with_shards(NVFP4)
    prefetch._start_weight_page_cache_prefetch(str(model(NVFP4).folder))
    listed.assert_called_once()
