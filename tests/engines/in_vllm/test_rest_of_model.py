"""What is not a routed expert reaches vLLM from shards as it does from their source."""

import json

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from vllm.transformers_utils.config import checkpoint_has_lm_head

import moeconv
from tests.engines.harness.dialects import DIALECTS
from tests.engines.harness.models import Recipe, add_experts, family_config, reconfigured
from tests.engines.harness.vllm_rank import started

NVFP4 = Recipe("nvfp4")


@pytest.mark.parametrize("place", ["folder", "Hub", "Hub cache"])
def test_an_lm_head_that_the_config_calls_tied_is_loaded(model, hub, tmp_path, monkeypatch, place):
    source = reconfigured(model(NVFP4), tmp_path / "source", tie_word_embeddings=True)
    out = moeconv.shard(source, tmp_path / "out", verify=False)
    command = (out if place == "folder" else moeconv.push(out.path, "owner/tied")).serve_command
    if place == "Hub cache":
        with started(command, rank=0):
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint_has_lm_head.cache_clear()
    own = load_file(source / "model.safetensors")["lm_head.weight"]
    with started(command, rank=0) as loaded:
        assert torch.equal(loaded.lm_head.weight, own)


def test_minimax_m3s_shared_expert_is_padded_with_the_routed_ones(tmp_path):
    recipe, tensors = Recipe("nvfp4", "minimax_m3_vl_text", intermediate=384), {}
    for block in (f"model.layers.{n}.block_sparse_moe" for n in range(2)):
        add_experts(tensors, f"{block}.experts", recipe, torch.ones(1, 256))
        for role, shape in {"gate": (384, 256), "up": (384, 256), "down": (256, 384)}.items():
            tensors[f"{block}.shared_experts.{role}_proj.weight"] = torch.ones(shape).bfloat16()
        tensors[f"{block}.gate.weight"] = torch.ones(8, 256)
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[name] = torch.ones(256, 256).bfloat16()
    config = json.loads(family_config(recipe.family, 256, 384, 8).to_json_string(use_diff=False))
    config |= {"architectures": ["MiniMaxM3SparseForCausalLM"], "dtype": "bfloat16"}
    kept = ["*shared_experts*", "*self_attn*", "*gate", "lm_head"]
    config["quantization_config"] = DIALECTS["nvfp4"][1](kept)
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text(json.dumps(config))
    for role, name in {"gate": "w1", "up": "w3", "down": "w2"}.items():
        tensors = {
            n.replace(f"{role}_proj", name) if ".experts." in n else n: t
            for n, t in tensors.items()
        }
    save_file(tensors, source / "model.safetensors")

    out = moeconv.shard(source, tmp_path / "out", align=256, verify=False)
    with started(out.serve_command, rank=0) as loaded:
        down = loaded.get_parameter(
            "model.layers.1.block_sparse_moe.shared_experts.down_proj.weight"
        )
    assert down.float().sum(0).tolist() == [256] * 384 + [0] * 128
