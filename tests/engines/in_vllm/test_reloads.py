"""Reloading, updating, preloading and copying a model that came from shards."""

import pickle
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader import ShardedStateLoader, get_model_loader
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.model_loader.utils import (
    build_model_from_processed_weights,
    process_weights_after_loading,
)
from vllm.preload.utils import collect_tensors
from vllm.utils.torch_utils import set_default_torch_dtype

import moeconv
from moeconv import Refusal
from moeconv.serve.vllm import copies
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe
from tests.engines.harness.vllm_rank import expert_layers, kernel_call, started

NVFP4 = Recipe("nvfp4")
EVEN = Recipe("nvfp4", intermediate=256)
UNEQUAL = Recipe("nvfp4", up_to_gate=1 / 1.5)
TRTLLM = "--moe-backend flashinfer_trtllm"


def weights(loaded):
    """The address and the bytes of each."""
    return {
        name: (p.data_ptr(), p.data.clone().flatten().view(torch.uint8))
        for name, p in loaded.named_parameters()
    }


def differing(one, other, addresses=True):
    return [
        name
        for name, (address, data) in one.items()
        if (addresses and address != other[name][0]) or not torch.equal(data, other[name][1])
    ]


def discard(loaded):
    """As sleep level 2 does."""
    for name, parameter in loaded.named_parameters():
        if "attn.attn" not in name:
            parameter.data.zero_()


def reload(loaded, path=None):
    reload_weights(get_current_vllm_config(), loaded, None, path, is_checkpoint_format=True)


@pytest.mark.parametrize(
    ("recipe", "backend", "flags"),
    [
        (NVFP4, "trtllm", ""),
        (UNEQUAL, "trtllm", ""),
        (NVFP4, "cutlass", ""),
        (NVFP4, "cutlass", TRTLLM),
        (NVFP4, "portable", TRTLLM),
        (Recipe("fp8_block", intermediate=256), "trtllm", ""),
        (Recipe("fp8_tensor"), "trtllm", ""),
        (Recipe("mxfp4", "gpt_oss", intermediate=256), "trtllm", ""),
    ],
    ids=lambda each: getattr(each, "dialect", each),
)
def test_a_reload_brings_back_every_byte_in_place(model, sharded, recipe, backend, flags):
    command = sharded(recipe, backend=backend, arch="sm100", tp=1).serve_command
    with started(f"{command} {flags}", rank=0) as loaded:
        before = weights(loaded)
        for _ in range(2):
            discard(loaded)
            assert differing(before, weights(loaded))
            reload(loaded)
            assert differing(before, weights(loaded)) == []
        calls = [kernel_call(layer) for layer in expert_layers(loaded)]
    assert kernels.error(model(recipe), [calls]) < 1e-5


@pytest.mark.parametrize("backend", ["trtllm", "portable"])
def test_so_does_a_direct_reload(sharded, backend):
    command = sharded(EVEN, backend=backend, arch="sm100", tp=1).serve_command
    with started(f"VLLM_RELOAD_MODE=direct {command} {TRTLLM}", rank=0) as loaded:
        before = weights(loaded)
        discard(loaded)
        reload(loaded)
        assert differing(before, weights(loaded)) == []


@pytest.mark.parametrize("in_place", [False, True], ids=["another path", "the same path"])
def test_a_trainers_new_weights_are_loaded_as_a_stock_server_would(model, tmp_path, in_place):
    source = shutil.copytree(model(EVEN).folder, tmp_path / "source")
    out = moeconv.shard(source, tmp_path / "out", launch=f"vllm serve {source}", gpu="B200")
    tuned = source if in_place else shutil.copytree(source, tmp_path / "tuned")
    with started(out.serve_command, rank=0) as loaded:
        before, tensors = weights(loaded), load_file(source / "model.safetensors")
        tensors["model.layers.1.mlp.experts.5.down_proj.weight"][100, 7] ^= 1
        save_file(tensors, tuned / "new.tmp")
        (tuned / "new.tmp").replace(tuned / "model.safetensors")
        reload(loaded, None if in_place else str(tuned))
        after = weights(loaded)
    assert len(differing(before, after)) == 1
    with started(f"vllm serve {tuned}", rank=0) as stock:
        assert differing(weights(stock), after, addresses=False) == []


def test_a_reload_by_hub_id_gives_the_newest_commit_as_a_stock_server_would(model, hub, tmp_path):
    source = shutil.copytree(model(EVEN).folder, tmp_path / "source")
    hub.add(repo := "owner/in-training", source)
    out = moeconv.shard(repo, tmp_path / "out", launch=f"vllm serve {repo}", gpu="B200")
    shutil.rmtree(hub.home / "hub")
    with started(out.serve_command, rank=0) as loaded:
        before, tensors = weights(loaded), load_file(source / "model.safetensors")
        reload(loaded, repo)
        assert not list(hub.home.rglob("*.safetensors"))
        tensors["model.layers.1.mlp.experts.5.down_proj.weight"][100, 7] ^= 1
        save_file(tensors, source / "model.safetensors")
        hub.add(repo, source)
        reload(loaded, repo)
        assert len(differing(before, weights(loaded))) == 1


def test_a_reload_outlives_the_shards_or_the_source(model, tmp_path):
    source = shutil.copytree(model(EVEN).folder, tmp_path / "source")
    out = moeconv.shard(source, tmp_path / "out", launch=f"vllm serve {source}", gpu="B200")
    with started(out.serve_command, rank=0) as loaded:
        before = weights(loaded)
        next((out.path / "rank-0").glob("*.safetensors")).unlink()
        discard(loaded)
        reload(loaded)
        assert differing(before, weights(loaded)) == []
        discard(loaded)
        reload(loaded, str(source.rename(tmp_path / "rotated")))
        assert differing(before, weights(loaded)) == []


def test_shards_that_were_replaced_are_refused_with_the_weights_whole(sharded, tmp_path):
    (link := tmp_path / "current").symlink_to(sharded(NVFP4, tp=1).path)
    with started(f"vllm serve {link}", rank=0) as loaded:
        before = weights(loaded)
        link.unlink()
        link.symlink_to(sharded(UNEQUAL, tp=1).path)
        with pytest.raises(Refusal, match="only be reloaded"):
            reload(loaded)
        assert differing(before, weights(loaded)) == []


def test_padded_shards_take_no_other_weights(model, sharded):
    out = sharded(NVFP4, backend="portable", tp=1)
    with pytest.raises(Refusal, match="Leave out --weight-transfer-config"):
        command = f"""{out.serve_command} --weight-transfer-config '{{"backend": "nccl"}}'"""
        started(command, rank=0).__enter__()
    with started(out.serve_command, rank=0) as loaded:
        before = weights(loaded)
        with pytest.raises(Refusal, match="Reload with the path that the server was started with"):
            reload(loaded, str(model(NVFP4).folder))
        assert differing(before, weights(loaded)) == []
        reload(loaded, str(out.path))
        assert differing(before, weights(loaded)) == []

        with pytest.raises(Refusal, match="can only be reloaded from them"):
            loaded.load_weights([])  # as a trainer's worker extension does
        for answer in loaded, loaded.compute_logits:
            with pytest.raises(Refusal, match="restart it"):
                answer(None)


def test_the_preload_daemon_gets_the_loader_and_the_weights(model, sharded):
    with started(sharded(NVFP4, tp=1).serve_command, rank=0):
        config = get_current_vllm_config()
        config.compilation_config.static_forward_context.clear()
        loader = get_model_loader(config.load_config)
        with set_default_torch_dtype(config.model_config.dtype):  # the daemon's own steps
            loaded = loader.create_model(config, config.model_config)
            loader.load_weights(loaded, config.model_config)
            process_weights_after_loading(loaded, config.model_config, torch.device("cpu"))
        calls = [kernel_call(layer) for layer in expert_layers(loaded)]
    assert kernels.error(model(NVFP4), [calls]) < 1e-5
    # Its process loads no plugins, and has only the pickled config.
    code = (
        "import pickle, sys\n"
        "from tests.engines.harness import vllm_rank\n"
        "vllm_rank.install()\n"
        "from vllm.model_executor.model_loader import get_model_loader\n"
        "get_model_loader(pickle.load(sys.stdin.buffer))"
    )
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(config.load_config), check=True)


def copy_of(loaded):
    config = get_current_vllm_config()
    config.compilation_config.static_forward_context.clear()
    tensors, kinds, aliases = collect_tensors(loaded)
    manifest = {"tensors": {name: {"is_param": kind == "param"} for name, kind in kinds.items()}}
    return build_model_from_processed_weights(
        config, config.model_config, "", tensors, manifest, aliases, {}, config.load_config
    )


def test_processed_weights_can_be_copied(model, sharded, tmp_path):
    with started(sharded(NVFP4, tp=1).serve_command, rank=0) as loaded:
        ShardedStateLoader.save_model(loaded, str(tmp_path))
        calls = [kernel_call(layer) for layer in expert_layers(copy_of(loaded))]
    assert kernels.error(model(NVFP4), [calls]) < 1e-5


def test_but_not_if_the_copy_would_lose_ups_own_scale(sharded, tmp_path):
    with started(sharded(UNEQUAL, tp=2).serve_command, rank=0) as loaded:
        with pytest.raises(Refusal, match="unequal gate and up scales"):
            ShardedStateLoader.save_model(loaded, str(tmp_path))
        with pytest.raises(RuntimeError, match="unequal_scales_cannot_be_copied"):
            copy_of(loaded)
        sharing = SimpleNamespace(model_share_config=SimpleNamespace(export=True))  # vLLM 0.36
        with pytest.raises(Refusal, match="no --model-share-config"):
            copies.forbid_copies(loaded, sharing)
    assert not list(tmp_path.iterdir())
