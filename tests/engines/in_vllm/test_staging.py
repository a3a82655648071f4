"""Experts that are read while the model is built take no more memory, and are the same."""

import shutil
from unittest import mock

import pytest
import torch

import moeconv
from moeconv.engines.loader import rank_load, read_ahead, staging
from moeconv.engines.loader.handoff import Handoff
from moeconv.engines.serving import serve_command
from moeconv.engines.vllm import loader
from tests.engines.harness import kernels, vllm_rank
from tests.engines.harness.either_engine import NVFP4
from tests.engines.harness.models import Recipe

FIRST, LAST = (f"model.layers.{n}.mlp.experts" for n in (0, 1))


@pytest.fixture
def reads(monkeypatch):
    """The layers that were staged, and those that were filled from their files, with tensors."""
    found = {"staged": {}, "filled": {}}
    for module, name, kind in (staging, "Fill", "staged"), (rank_load, "fill_layers", "filled"):
        fill = getattr(module, name)

        def noting(output, wanted, *rest, layers=found[kind], fill=fill):
            layers.update({slots.prefix: tensors for slots, tensors in wanted.items()})
            return fill(output, wanted, *rest)

        monkeypatch.setattr(module, name, noting)
    return found


def held(tensors):
    """In whole kB, so without the elements that stand for vacated weights."""
    return sum(tensor.untyped_storage().nbytes() // 1000 for tensor in tensors if tensor.ndim > 2)


@pytest.mark.parametrize("parallel", [{"tp": 2}, {"dp": 2, "ep": 2}], ids=["tp", "dp"])
def test_all_layers_but_the_last_are_staged(model, sharded, reads, parallel):
    command = sharded(NVFP4, **parallel).serve_command
    calls = [vllm_rank.kernel_calls(command, rank) for rank in range(2)]
    assert kernels.error(model(NVFP4), calls) < 1e-5
    assert ([*reads["staged"]], [*reads["filled"]]) == ([FIRST], [LAST])


def test_no_layer_is_held_twice_but_in_the_last_ones_room(sharded, reads, monkeypatch):
    settle, build, built, totals = Handoff.settle_scalars, loader.ShardLoader.create_model, [], []

    def weights():
        return [p for layer in vllm_rank.expert_layers(built[0]) for p in layer.parameters()]

    def building(*arguments, **options):
        built.append(build(*arguments, **options))
        totals.append(held(weights()))
        return built[0]

    def after_a_step(handoff):
        totals.append(held(weights()) + held(reads["staged"][FIRST].values()))
        settle(handoff)

    monkeypatch.setattr(loader.ShardLoader, "create_model", building)
    monkeypatch.setattr(Handoff, "settle_scalars", after_a_step)
    with vllm_rank.started(sharded(NVFP4, tp=2).serve_command, rank=0):
        assert totals == [0, held(weights()), held(weights())]


def test_torchs_cache_is_emptied_after_each_layer_is_vacated(monkeypatch):
    first, second, parent = (
        torch.nn.Conv1d(64, 64, 4),
        torch.nn.Conv1d(64, 64, 4),
        torch.nn.Module(),
    )
    weights, held_then = [first.weight.data, second.weight.data], []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: held_then.append(held(weights)))
    no_layers = mock.Mock(**{"manifest.layers": {}})
    with staging.Staging(no_layers, 0, torch.device("cpu"), 1).vacating((torch.nn.Conv1d,)):
        parent.first, parent.second = first, second
    assert held_then == [65, 0]


def test_experts_that_the_engine_places_otherwise_are_read_again(sharded, reads):
    recipe = Recipe("nvfp4", "deepseek_v3", intermediate=256, quantized=())
    command = sharded(recipe, backend="cutlass", tp=2, ep=2).serve_command
    placed = f"{command} --expert-placement-strategy round_robin"
    staged_too = vllm_rank.kernel_calls(placed, rank=1)
    assert len(reads["filled"]) == 2 and [held(t.values()) for t in reads["staged"].values()] == [0]
    with mock.patch.object(loader, "_all_on_gpu", lambda _: False):
        pairs = zip(staged_too, vllm_rank.kernel_calls(placed, rank=1), strict=True)
    assert [kernels.differences(*pair) for pair in pairs] == [[], []]


def test_a_failed_read_is_never_used(model, sharded, monkeypatch):
    monkeypatch.setattr(staging, "Fill", lambda *_: mock.Mock(**{"run.side_effect": OSError}))
    calls = vllm_rank.kernel_calls(sharded(NVFP4, tp=1).serve_command, rank=0)
    assert kernels.error(model(NVFP4), [calls]) < 1e-5


def test_a_model_that_zeroes_its_weights_as_it_is_built_still_meets_its_refusal(sharded):
    out = sharded(Recipe("nvfp4", "kimi_k3", intermediate=384), tp=2, ep=2)
    command = out.serve_command.replace("--enable-expert-parallel", "")
    with pytest.raises(moeconv.Refusal, match="the experts' TP size is 1"):
        vllm_rank.kernel_calls(command, rank=0)


def test_a_refusal_frees_what_was_staged(sharded, reads, tmp_path):
    out = sharded(NVFP4, tp=1)
    folder = shutil.copytree(out.path, tmp_path / "copy", ignore=shutil.ignore_patterns("common"))
    with pytest.raises(moeconv.CheckFailed, match="common/.* is missing"):
        vllm_rank.kernel_calls(serve_command(out.manifest, str(folder)), rank=0)
    assert held(reads["staged"][FIRST].values()) == 0


@pytest.mark.parametrize(
    "flags", ["--cpu-offload-gb 1", "--offload-group-size 2", "--enable-sleep-mode"]
)
def test_weights_that_leave_the_gpu_are_only_read_ahead(sharded, reads, monkeypatch, flags):
    monkeypatch.setattr(read_ahead, "ReadAhead", ahead := mock.Mock())
    allocator = "vllm.platforms.interface.Platform.is_cumem_allocator_available"
    monkeypatch.setattr(allocator, lambda _: True)
    assert vllm_rank.kernel_calls(f"{sharded(NVFP4, tp=2).serve_command} {flags}", rank=1)
    assert not reads["staged"]
    assert ahead.mock_calls == [mock.call(mock.ANY, 1), mock.call().stop(), mock.call().stop()]
