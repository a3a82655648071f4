"""Reloading and updating a model that came from shards, through the scheduler's own requests."""

import dataclasses
import shutil
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.model_executor.model_runner_components import weight_updater

from moeconv import Refusal
from moeconv.serve.sglang import loader
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.releases import before
from tests.engines.harness.sglang_rank import (
    expert_layers,
    kernel_call,
    only_experts_laid_out,
    started,
)
from tests.engines.harness.stock import stock_command
from tests.engines.in_sglang.test_fusion import in_order  # noqa: F401

NVFP4 = Recipe("nvfp4", intermediate=256)
FUSE = "--enforce-shared-experts-fusion"


def built(kind, **given):
    """With a mock for each other field that this release requires."""
    required = (
        field.name
        for field in dataclasses.fields(kind)
        if field.init and field.default is field.default_factory is dataclasses.MISSING
    )
    return kind(**{name: mock.Mock() for name in required} | given)


@pytest.fixture
def scheduler(monkeypatch):
    """Gives the scheduler's part that takes updates, for the model that was loaded last."""
    monkeypatch.setattr(weight_updater, "get_available_gpu_memory", lambda *_, **__: 0)
    configs, load = [], loader.ShardLoader.load_model

    def load_model(self, **given):
        configs.append(given["model_config"])
        return load(self, **given)

    def of(loaded):
        runner = mock.Mock(model=loaded, load_config=LoadConfig())
        runner.weight_updater = built(
            weight_updater.WeightUpdater,
            device="cpu",
            model_config=configs[-1],
            get_model=lambda: loaded,
            get_model_runner=lambda: runner,
        )
        worker = mock.Mock(model_runner=runner, weight_update_runners=lambda: [("target", runner)])
        return built(
            SchedulerWeightUpdaterManager,
            tp_worker=worker,
            draft_worker=None,
            scheduler=mock.Mock(),
        )

    monkeypatch.setattr(loader.ShardLoader, "load_model", load_model)
    return of


def update(manager, path):
    request = io_struct.UpdateWeightFromDiskReqInput(model_path=str(path), load_format="auto")
    return manager.update_weights_from_disk(request)


def state(loaded):
    """But for the KV cache's scales, which the steps that need a GPU would set."""
    named = (
        each for each in loaded.named_parameters() if not each[0].endswith(("k_scale", "v_scale"))
    )
    return {key: torch.cat([p.data.flatten()]).view(torch.uint8) for key, p in named}


def discard(loaded):
    """As releasing and resuming the memory does. SGLang itself keeps the buffers."""
    for parameter in loaded.parameters():
        parameter.data.untyped_storage().fill_(0)


def error(model, loaded):
    return kernels.error(model, [[kernel_call(layer) for layer in expert_layers(loaded)]])


def with_other_experts(model, folder):
    tensors = load_file(model.folder / "model.safetensors")
    for key in tensors:
        if key.endswith("down_proj.weight_scale_2"):
            tensors[key] *= 2
    shutil.copytree(model.folder, folder, dirs_exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    return dataclasses.replace(model, folder=folder, answers=[2 * each for each in model.answers])


@pytest.mark.parametrize(
    ("recipe", "backend", "flags"),
    [
        (Recipe("nvfp4", up_to_gate=1.5), "trtllm", "flashinfer_trtllm"),
        (Recipe("nvfp4", hidden=384), "trtllm", "flashinfer_trtllm"),
        (Recipe("nvfp4"), "portable", "flashinfer_trtllm"),
        (Recipe("nvfp4", "deepseek_v3"), "cutlass", f"flashinfer_cutlass {FUSE}"),
        (Recipe("fp8_block", "deepseek_v3", intermediate=384), "portable", f"triton {FUSE}"),
        (Recipe("fp8_block", intermediate=384), "trtllm", "flashinfer_trtllm"),
        (Recipe("mxfp4", "gpt_oss", intermediate=320, hidden=320), "trtllm", "flashinfer_mxfp4"),
        (Recipe("mxfp8", intermediate=320, quantized=()), "trtllm", "flashinfer_trtllm"),
    ],
    ids=name,
)
def test_a_reload_brings_back_discarded_weights(sharded, scheduler, recipe, backend, flags):
    path = sharded(recipe, engine="sglang", backend=backend, arch="sm100", tp=2).path
    command = f"sglang serve --model-path '{path}' --tp-size 2 --moe-runner-backend {flags}"
    with only_experts_laid_out(), started(command, rank=1) as loaded:
        first = state(loaded)
        discard(loaded)
        reply = update(scheduler(loaded), path)
        assert reply.success, reply.message
        torch.testing.assert_close(state(loaded), first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("recipe", "backend"),
    [
        (Recipe("fp8_block_ue8m0", intermediate=256), "deepgemm"),
        (Recipe("fp8_tensor", intermediate=256), "trtllm"),
        (Recipe("int4", intermediate=256, quantized=()), "trtllm"),
    ],
    ids=name,
)
def test_what_sglang_cannot_reload_is_refused_with_the_weights_whole(
    model, sharded, scheduler, recipe, backend
):
    out, source = sharded(recipe, engine="sglang", backend=backend), model(recipe)
    with started(out.serve_command, rank=0) as loaded:
        reply = update(scheduler(loaded), out.path)
        assert not reply.success and "Nothing was changed" in reply.message
        assert error(source, loaded) < 1e-5
    with (
        started(stock_command(out.manifest, source.folder), rank=0) as stock,
        pytest.raises((AttributeError, IndexError, RuntimeError, ValueError)),
    ):
        stock.load_weights(load_file(source.folder / "model.safetensors").items())


def test_weights_are_released_only_if_they_can_come_back(sharded, scheduler, monkeypatch):
    manager_module = sys.modules[SchedulerWeightUpdaterManager.__module__]
    for collective in "control_request_all_gather_object", "control_request_barrier":
        monkeypatch.setattr(manager_module, collective, lambda *x: x, raising=False)

    def releases(recipe, flags="", tags=None):
        command = f"{sharded(recipe, engine='sglang').serve_command} --enable-memory-saver {flags}"
        with started(command, rank=0) as loaded, mock.patch("torch.distributed.barrier"):
            manager = scheduler(loaded)
            manager.scheduler = None
            manager.release_memory_occupation(io_struct.ReleaseMemoryOccupationReqInput(tags=tags))
        return manager.memory_saver_adapter.pause.called

    fixed = Recipe("fp8_tensor", intermediate=256)
    assert releases(NVFP4) and releases(fixed, "--enable-weights-cpu-backup")
    if before("sglang", "1.0"):
        with pytest.raises(Refusal, match="--enable-weights-cpu-backup"):
            releases(fixed)
    else:
        assert not releases(fixed) and releases(fixed, tags=["kv_cache"])


def test_a_model_given_as_shards_refuses_other_weights_with_its_own_whole(
    model, sharded, scheduler
):
    out = sharded(NVFP4, engine="sglang")
    command = f"sglang serve --model-path '{out.path}' --moe-runner-backend flashinfer_trtllm"
    with started(command, rank=0) as loaded:
        manager, request = scheduler(loaded), mock.Mock(selector="all")
        assert update(manager, out.path).success
        replies = [
            update(manager, model(NVFP4).folder),
            manager.begin_weight_update(request),  # which the other kinds of update need
        ]
        assert all(not r.success and "with its own path" in r.message for r in replies)
        assert error(model(NVFP4), loaded) < 1e-5


@pytest.mark.parametrize("backend", ["trtllm", "portable"])
def test_with_the_variable_updates_are_as_in_stock(
    model, sharded, scheduler, tmp_path, monkeypatch, backend
):
    source = shutil.copytree(model(NVFP4).folder, tmp_path / "source")
    other = with_other_experts(model(NVFP4), tmp_path / "other")
    out = sharded(NVFP4, engine="sglang", backend=backend, arch="sm100")
    monkeypatch.setenv("MOECONV_SHARDS", str(out.path))
    command = f"sglang serve --model-path '{source}' --moe-runner-backend flashinfer_trtllm"
    with started(command, rank=0) as loaded:
        manager = scheduler(loaded)
        assert update(manager, other.folder).success and error(other, loaded) < 1e-5

        discard(loaded)
        with mock.patch.object(loader, "RankLoad", wraps=loader.RankLoad) as from_shards:
            assert update(manager, source).success and error(model(NVFP4), loaded) < 1e-5
        from_shards.assert_called_once()

        trained = with_other_experts(model(NVFP4), source)
        assert update(manager, source).success and error(trained, loaded) < 1e-5


@pytest.mark.parametrize("dialect", ["nvfp4", "fp8_tensor"])
def test_saved_state_keeps_ups_own_scale(model, sharded, tmp_path, dialect):
    """SGLang lays a model out first, and then copies the saved tensors into it."""
    recipe = Recipe(dialect, intermediate=256, up_to_gate=1 / 1.5)
    with started(sharded(recipe, engine="sglang").serve_command, rank=0) as loaded:
        saved = {key: tensor.clone() for key, tensor in loaded.state_dict().items()}
    equal = Recipe(dialect, intermediate=256)
    with started(sharded(equal, engine="sglang").serve_command, rank=0) as copy, torch.no_grad():
        for key, tensor in copy.state_dict().items():
            tensor.copy_(saved[key])
        calls = [kernel_call(layer) for layer in expert_layers(copy)]
    assert kernels.error(model(recipe), [calls]) < 1e-5
