"""MOECONV_SHARDS in front of an unchanged command."""

import json
import logging
import shutil
from unittest import mock

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader import default_loader

import moeconv
from moeconv import Refusal
from moeconv.serve.vllm import loader
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe
from tests.engines.harness.vllm_rank import kernel_calls, started

EVEN = Recipe("nvfp4", intermediate=256)
WITH_DRAFT = Recipe("fp8_block", "deepseek_v3", intermediate=256, draft=True)
MTP = {"method": "mtp", "num_speculative_tokens": 1}


@pytest.fixture
def read(monkeypatch):
    """The files that vLLM's own loader reads."""
    reader, files = default_loader.safetensors_weights_iterator, []
    monkeypatch.setattr(
        default_loader,
        "safetensors_weights_iterator",
        lambda names, *rest, **options: files.extend(names) or reader(names, *rest, **options),
    )
    return files


def parameters(command, rank):
    with started(command, rank) as loaded:
        name = get_current_vllm_config().model_config.model
        return name, {n: p.data.flatten().view(torch.uint8) for n, p in loaded.named_parameters()}


@pytest.mark.parametrize("flags", ["", "--load-format fastsafetensors"])
def test_the_model_keeps_its_name_and_gets_a_stock_loads_bytes(model, sharded, read, flags):
    out, command = sharded(EVEN, tp=2), f"vllm serve '{model(EVEN).folder}' -tp 2 {flags}"
    with mock.patch.object(logging.getLogger("vllm.moeconv"), "info") as info:
        name, ours = parameters(f"MOECONV_SHARDS='{out.path}' {command}", rank=1)
    assert read and all(file.startswith(f"{out.path}/common/") for file in read)
    assert str(out.path) in info.call_args_list[0].args
    stock_name, stock = parameters(f"MOECONV_SHARDS= {command}", rank=1)
    assert name == stock_name and not read[-1].startswith(str(out.path))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


def test_stale_shards_stop_the_start(model, sharded, tmp_path):
    tuned = shutil.copytree(model(EVEN).folder, tmp_path / "tuned")
    tensors = load_file(tuned / "model.safetensors")
    tensors["model.layers.1.self_attn.o_proj.weight"].view(torch.uint8).bitwise_xor_(1)
    save_file(tensors, tuned / "model.safetensors")
    with pytest.raises(Refusal, match="was not made from .* differ in model.safetensors"):
        kernel_calls(f"MOECONV_SHARDS='{sharded(EVEN, tp=2).path}' vllm serve {tuned} -tp 2", 0)


def test_padded_shards_must_replace_the_model_and_the_advice_works(model, sharded):
    recipe = Recipe("nvfp4")
    out = sharded(recipe, tp=1, backend="trtllm", align=256)
    with pytest.raises(Refusal, match="padded or repaired config") as refused:
        kernel_calls(f"MOECONV_SHARDS='{out.path}' vllm serve '{model(recipe).folder}'", 0)
    advised = refused.value.remedy.split("`")[1]
    assert kernels.error(model(recipe), [kernel_calls(advised, 0)]) < 1e-5


def test_a_load_format_that_would_pass_over_the_shards_is_refused(model, sharded):
    command = f"vllm serve '{model(EVEN).folder}' -tp 2 --load-format sharded_state"
    with pytest.raises(Refusal, match="'sharded_state' cannot read"):
        kernel_calls(f"MOECONV_SHARDS='{sharded(EVEN, tp=2).path}' {command}", 0)


@pytest.mark.parametrize("own", [True, False], ids=["its own", "another"])
def test_a_draft(model, sharded, read, tmp_path, own):
    out, source = sharded(WITH_DRAFT, tp=1), model(WITH_DRAFT).folder
    other = {} if own else {"model": str(shutil.copytree(source, tmp_path / "draft"))}
    command = f"vllm serve '{source}' --speculative-config '{json.dumps(MTP | other)}'"
    command = f"MOECONV_SHARDS='{out.path}' {command}"
    draft = kernel_calls(command, 0, draft=True)
    assert read and all(file.startswith(str(out.path if own else tmp_path)) for file in read)
    assert kernels.error(model(WITH_DRAFT), [kernel_calls(command, 0) + draft]) < 1e-5


def test_on_the_hub_no_weights_of_the_source_are_downloaded(model, hub, tmp_path):
    hub.add("owner/model", model(EVEN).folder)
    out = moeconv.shard("owner/model", tmp_path / "out", verify=False)
    moeconv.push(out.path, "owner/shards", revision="tp1")
    shutil.rmtree(hub.home / "hub")
    calls = kernel_calls("MOECONV_SHARDS=owner/shards@tp1 vllm serve owner/model", 0)
    assert kernels.error(model(EVEN), [calls]) < 1e-5
    assert not list((hub.home / "hub/models--owner--model").rglob("*.safetensors"))


def test_a_kv_store_never_knows_two_models_by_one_name(sharded, tmp_path):
    out = sharded(Recipe("nvfp4"), tp=1)
    store = json.dumps({"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"})
    flag = f"--kv-transfer-config '{store}'"
    with pytest.raises(Refusal, match="read each other's KV") as refused:
        kernel_calls(f"vllm serve '{out.path}' {flag}", 0)
    link = out.path.with_name(f"model-{out.manifest.source.fingerprint[:12]}")
    assert str(link) in refused.value.remedy
    link.symlink_to(out.path)
    assert kernel_calls(f"vllm serve '{link}' {flag}", 0)


def test_a_whole_model_as_the_draft_gets_its_experts(model, sharded):
    source = model(EVEN).folder
    draft = json.dumps(MTP | {"method": "draft_model", "model": str(source)})
    command = f"vllm serve '{source}' --speculative-config '{draft}'"
    calls = kernel_calls(f"MOECONV_SHARDS='{sharded(EVEN, tp=1).path}' {command}", 0, draft=True)
    assert kernels.error(model(EVEN), [calls]) < 1e-5


def test_a_draft_at_another_revision_is_not_taken_from_the_shards(model, hub, read, tmp_path):
    hub.add("owner/drafting", model(WITH_DRAFT).folder)
    out = moeconv.shard("owner/drafting", tmp_path / "out", verify=False)
    newer = shutil.copytree(model(WITH_DRAFT).folder, tmp_path / "newer")
    (newer / "README.md").write_text("A better draft.")
    hub.add("owner/drafting", newer, branch="better")
    draft = json.dumps(MTP | {"model": "owner/drafting", "revision": "better"})
    command = f"vllm serve owner/drafting --speculative-config '{draft}'"
    assert kernel_calls(f"MOECONV_SHARDS={out.path} {command}", 0, draft=True)
    assert read and not any(file.startswith(str(out.path)) for file in read)


def test_the_draft_of_a_pinned_model_is_taken_from_the_shards(model, hub, tmp_path):
    hub.add("owner/pinned", model(WITH_DRAFT).folder)
    out = moeconv.shard("owner/pinned", tmp_path / "out", verify=False)
    shutil.rmtree(hub.home / "hub")
    command = f"vllm serve owner/pinned --revision {out.manifest.source.commit}"
    command = f"MOECONV_SHARDS={out.path} {command} --speculative-config '{json.dumps(MTP)}'"
    assert kernel_calls(command, 0, draft=True)
    assert not list(hub.home.rglob("*.safetensors"))


def test_a_worker_goes_by_the_commit_that_vllm_resolved(model, hub, tmp_path, monkeypatch):
    """On another node, whose cache has `main` where it was when the shards were made."""
    hub.add(repo := "owner/moving", model(EVEN).folder)
    out = moeconv.shard(repo, tmp_path / "out", verify=False)
    hf_hub_download(repo, "config.json")  # for an earlier start
    newer = shutil.copytree(model(EVEN).folder, tmp_path / "newer")
    (newer / "README.md").write_text("Trained for longer.")
    hub.add(repo, newer)
    load = loader.ShardLoader.load_model

    def on_that_node(*arguments, **options):
        (hub.home / "hub/models--owner--moving/refs/main").write_text(out.manifest.source.commit)
        return load(*arguments, **options)

    monkeypatch.setattr(loader.ShardLoader, "load_model", on_that_node)
    with pytest.raises(Refusal, match=f"at commit {out.manifest.source.commit}, but"):
        kernel_calls(f"MOECONV_SHARDS={out.path} vllm serve {repo}", 0)


def test_a_server_of_only_the_encoder_starts(model, sharded):
    recipe = Recipe("nvfp4", "llama4", intermediate=256)
    command = f"vllm serve '{model(recipe).folder}' --mm-encoder-only"
    assert kernel_calls(f"MOECONV_SHARDS='{sharded(recipe, tp=1).path}' {command}", 0) == []
