"""Weights that came from shards are never discarded, overwritten or copied wrongly."""

from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader import ShardedStateLoader
from vllm.model_executor.model_loader.base_loader import get_bound_model_loader
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.model_loader.reload.lifecycle import start_reload
from vllm.model_executor.model_loader.utils import build_model_from_processed_weights
from vllm.model_executor.model_loader.weight_cache.utils import collect_tensors
from vllm.plugins import load_general_plugins
from vllm.v1.engine.core import CheckpointState, EngineCore

from moeconv import Refusal
from moeconv.serve.vllm import guards
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe
from tests.engines.harness.vllm_rank import expert_layers, kernel_call, started

NVFP4 = Recipe("nvfp4")
UNEQUAL = Recipe("nvfp4", up_to_gate=1 / 1.5)


def core(load_format):
    """Stands for an EngineCore, and notes what it does to its scheduler and workers."""
    load_general_plugins()
    config = SimpleNamespace(load_config=SimpleNamespace(load_format=load_format))
    found = mock.Mock(vllm_config=config, _checkpoint_state=CheckpointState.RUNNING)
    found.pause_scheduler.return_value = None
    return found


def test_sleep_level_2_is_refused_before_the_scheduler_is_paused():
    ours = core("moeconv")
    for arguments, options in ((2, "abort", True), {}), ((), {"level": 2}):
        with pytest.raises(Refusal, match="Sleep level 2 would discard.*Use level 1"):
            EngineCore.sleep(ours, *arguments, **options)
    assert not ours.mock_calls


@pytest.mark.parametrize(("load_format", "level"), [("moeconv", 1), ("auto", 2)])
def test_any_other_sleep_goes_through(load_format, level):
    EngineCore.sleep(found := core(load_format), level)
    found.model_executor.sleep.assert_called_once_with(level)


@pytest.mark.parametrize(
    "method",
    ["reload_weights", "reset_weights", "init_weight_transfer_engine", "start_weight_update"],
)
def test_no_request_to_overwrite_the_weights_reaches_a_worker(method):
    with pytest.raises(Refusal, match="cannot be reloaded"):
        EngineCore.collective_rpc(ours := core("moeconv"), method)
    EngineCore.collective_rpc(ours, "compute_weight_checksums")
    EngineCore.collective_rpc(other := core("auto"), method)
    assert len(ours.mock_calls) == len(other.mock_calls) == 1


@pytest.mark.parametrize("backend", ["trtllm", "portable"])
def test_a_worker_refuses_with_its_weights_whole_or_else_answers_no_more(model, sharded, backend):
    command = sharded(NVFP4, backend=backend, arch="sm100").serve_command
    with started(f"{command} --moe-backend flashinfer_trtllm", rank=0) as loaded:
        config, loader = get_current_vllm_config(), get_bound_model_loader(loaded)
        loader.on_sleep(1)
        with pytest.raises(Refusal, match="Sleep level 2"):
            loader.on_sleep(2)
        for weights, path in (None, None), (None, "elsewhere"), ([], None):
            with pytest.raises(Refusal, match="cannot be reloaded"):
                reload_weights(config, loaded, weights, path, is_checkpoint_format=True)
        calls = [kernel_call(layer) for layer in expert_layers(loaded)]
        assert kernels.error(model(NVFP4), [calls]) < 1e-5
        assert loaded.compute_logits.__self__ is loaded

        with mock.patch(f"{start_reload.__module__}._weight_update_active", False):
            start_reload(loaded)  # as a trainer's worker extension does
            with pytest.raises(Refusal, match="cannot be reloaded"):
                loaded.load_weights([])
        for answer in loaded, loaded.compute_logits:
            with pytest.raises(Refusal, match="Restart the server"):
                answer(None)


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
            guards.forbid_copies(loaded, sharing)
    assert not list(tmp_path.iterdir())
