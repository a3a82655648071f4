"""Weights that came from shards are never discarded or overwritten."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.managers.io_struct import CheckWeightsReqInput, ReleaseMemoryOccupationReqInput
from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

from moeconv import Refusal
from moeconv.engines.serving import padded_serve_command
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe
from tests.engines.harness.sglang_rank import expert_layers, kernel_call, started

NVFP4 = Recipe("nvfp4")
SAVER = "--enable-memory-saver"


def manager(loaded):
    """The scheduler's own, with this model and no memory to release."""
    runner, updater = mock.Mock(model=loaded), SimpleNamespace(get_model=lambda: loaded)
    runner.weight_updater.load_rejection = lambda op: WeightUpdater.load_rejection(updater, op)
    worker = mock.Mock(model_runner=runner, weight_update_runners=lambda: [("target", runner)])
    return weight_updater.SchedulerWeightUpdaterManager(
        tp_worker=worker,
        draft_worker=None,
        memory_saver_adapter=mock.Mock(),
        flush_cache=mock.Mock(),
        is_fully_idle=lambda **_: True,
    )


@pytest.fixture
def released(monkeypatch):
    """Asks for a release, and gives the kinds of memory that were given up."""
    monkeypatch.setattr(weight_updater, "control_request_all_gather_object", lambda x: [x])
    monkeypatch.setattr(weight_updater, "control_request_barrier", lambda: None)

    def release(loaded, tags):
        found = manager(loaded)
        reply = found.release_memory_occupation(ReleaseMemoryOccupationReqInput(tags=tags))
        assert reply.success or "--enable-weights-cpu-backup" in reply.message
        return {call.args[0] for call in found.memory_saver_adapter.pause.mock_calls}

    return release


def test_weights_are_released_only_if_they_come_back(model, sharded, released):
    out = sharded(NVFP4, engine="sglang", tp=1)
    with started(f"{out.serve_command} {SAVER}", rank=0) as loaded:
        assert not released(loaded, None) and not released(loaded, ["kv_cache", "weights"])
        assert released(loaded, ["kv_cache"]) == {"kv_cache"}
    with started(f"{out.serve_command} {SAVER} --enable-weights-cpu-backup", rank=0) as loaded:
        assert "weights" in released(loaded, None)
    ordinary = padded_serve_command(out.manifest, str(model(NVFP4).folder))
    with started(f"{ordinary} {SAVER}", rank=0) as loaded:
        assert "weights" in released(loaded, None)
        assert manager(loaded)._weight_update_error("update") is None


@pytest.mark.parametrize("backend", ["trtllm", "portable"])
def test_an_update_is_refused_with_the_weights_whole_or_else_stops_the_server(
    model, sharded, backend
):
    command = sharded(NVFP4, engine="sglang", backend=backend, arch="sm100").serve_command
    with started(f"{command} --moe-runner-backend flashinfer_trtllm", rank=0) as loaded:
        found, request = manager(loaded), mock.Mock(selector="all")
        replies = [
            found.update_weights_from_disk(request),
            found.update_weights_from_ipc(request),
            found.begin_weight_update(request),  # which the other kinds of update need
            found.check_weights(CheckWeightsReqInput(action="reset_tensors")),
        ]
        assert all(not r.success and "cannot be reloaded" in r.message for r in replies)
        calls = [kernel_call(layer) for layer in expert_layers(loaded)]
        assert kernels.error(model(NVFP4), [calls]) < 1e-5
        assert not getattr(loaded, "_weights_invalid_error", None)

        with pytest.raises(Refusal, match="cannot be reloaded"):
            loaded.load_weights([])
        from sglang.srt.model_executor.model_runner import ModelRunner

        with pytest.raises(RuntimeError, match="Restart the server"):
            ModelRunner.forward(SimpleNamespace(model=loaded), None)


@pytest.mark.parametrize("dialect", ["nvfp4", "fp8_tensor"])
def test_saved_state_keeps_ups_own_scale(model, sharded, tmp_path, dialect):
    """SGLang lays a model out first, and then copies the saved tensors into it."""
    recipe = Recipe(dialect, intermediate=256, up_to_gate=1 / 1.5)
    with started(sharded(recipe, engine="sglang").serve_command, rank=0) as loaded:
        state = {name: tensor.clone() for name, tensor in loaded.state_dict().items()}
    equal = Recipe(dialect, intermediate=256)
    with started(sharded(equal, engine="sglang").serve_command, rank=0) as copy, torch.no_grad():
        for name, tensor in copy.state_dict().items():
            tensor.copy_(state[name])
        calls = [kernel_call(layer) for layer in expert_layers(copy)]
    assert kernels.error(model(recipe), [calls]) < 1e-5
