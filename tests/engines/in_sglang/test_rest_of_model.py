"""What SGLang looks up in a checkpoint outside its loader, it finds in shards too."""

import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.speculative import pp_draft_embedding

import moeconv
from tests.engines.harness.models import Recipe, reconfigured
from tests.engines.harness.sglang_rank import started


@pytest.fixture(params=["folder", "Hub"])
def served(request, hub):
    """Gives an output's location, revision and serve command."""

    def serve(out):
        if request.param == "folder":
            return str(out.path), None, out.serve_command
        pushed = moeconv.push(out.path, "owner/model", revision="shards")
        return "owner/model", pushed.commit, pushed.serve_command

    return serve


def test_llama_4_keeps_its_vision_tower(model, sharded, served, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang.kernels.ops.gemm.cutedsl_dual_gemm", mock.MagicMock())
    recipe = Recipe("nvfp4", "llama4", intermediate=256, quantized=())
    *_, command = served(sharded(recipe, engine="sglang"))
    name = "multi_modal_projector.linear_1.weight"
    with started(f"{command} --enable-multimodal", rank=0) as loaded:
        assert loaded.vision_model is not None
        own = load_file(model(recipe).folder / "model.safetensors")[name]
        assert torch.equal(loaded.get_parameter(name), own)


@pytest.mark.parametrize(("dialect", "is_fp4"), [("fp8_block", False), ("nvfp4", True)])
def test_deepseek_v4s_experts_are_taken_for_what_they_are(model, served, tmp_path, dialect, is_fp4):
    source = reconfigured(
        model(Recipe(dialect, "deepseek_v3", intermediate=256)),
        tmp_path / "source",
        model_type="deepseek_v4",
        architectures=["DeepseekV4ForCausalLM"],
        head_dim=512,
        index_head_dim=128,
        compress_ratios=[0, 0, 0],
        sliding_window=128,
    )
    out = moeconv.shard(source, tmp_path / "out", engine="sglang", verify=False)
    location, revision, _ = served(out)
    assert ModelConfig(str(source)).is_fp4_experts == is_fp4
    assert ModelConfig(location, revision=revision).is_fp4_experts == is_fp4


def test_a_later_pipeline_stage_finds_the_embedding_for_its_draft(model, sharded, served):
    recipe = Recipe("fp8_block", "deepseek_v3", intermediate=384, draft=True)
    location, revision, command = served(sharded(recipe, engine="sglang"))
    with started(f"{command} --speculative-algorithm NEXTN", rank=0, draft=True) as draft:
        embedding = pp_draft_embedding.load_draft_embedding_from_checkpoint(
            draft, location, revision=revision, load_config=LoadConfig()
        )
    own = load_file(model(recipe).folder / "model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(embedding, own)
