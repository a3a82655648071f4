from glob import glob
from pathlib import Path

import pytest
from vllm.config import ParallelConfig
from vllm.model_executor.layers.quantization import fp8, modelopt
from vllm.model_executor.model_loader import base_loader, default_loader, runai_streamer_loader

import moeconv
from moeconv import CheckFailed, Refusal
from moeconv.serve import rank_load
from moeconv.serve.shared_check import Share
from moeconv.serve.vllm import layers
from moeconv.serve.vllm.rank_load import VllmRankLoad
from tests.engines.harness import kernels, vllm_rank
from tests.engines.harness.either_engine import NVFP4, LoaderTests
from tests.engines.harness.models import Recipe, reconfigured


class TestLoader(LoaderTests):
    engine, rank = "vllm", vllm_rank
    override = "--hf-overrides"
    experts_class = "moeconv.serve.vllm.layers.RoutedExperts"
    two_stages = "--pipeline-parallel-size 2"
    with_draft = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""


@pytest.mark.parametrize(
    ("dialect", "backend", "module", "conversion", "layers_converted"),
    [
        ("nvfp4", "trtllm", modelopt, "convert_to_nvfp4_moe_kernel_format", 1),
        ("fp8_block", "trtllm", fp8, "convert_to_fp8_moe_kernel_format", 1),
        ("nvfp4", "cutlass", modelopt, "convert_to_nvfp4_moe_kernel_format", 2),
    ],
    ids=["nvfp4", "fp8_block", "no such mode"],
)
def test_only_the_first_layer_is_converted_where_vllm_has_an_already_processed_mode(
    sharded, monkeypatch, dialect, backend, module, conversion, layers_converted
):
    convert, calls = getattr(module, conversion), []
    monkeypatch.setattr(module, conversion, lambda **kw: calls.append(kw) or convert(**kw))
    out = sharded(Recipe(dialect, intermediate=256), backend=backend, arch="sm100", tp=2)
    assert len(vllm_rank.kernel_calls(out.serve_command, rank=0)) == 2
    assert len(calls) == layers_converted


def test_the_costly_conversion_of_per_tensor_fp8_gets_one_expert(sharded, monkeypatch):
    recipe, module = Recipe("fp8_tensor"), modelopt
    conversion = "process_fp8_weight_tensor_strategy_moe"
    convert, experts = getattr(module, conversion), []

    def noting(*arguments, **options):
        experts.append(len(arguments[0] if arguments else options["w13_weight"]))
        return convert(*arguments, **options)

    monkeypatch.setattr(module, conversion, noting)
    vllm_rank.kernel_calls(sharded(recipe, tp=2).serve_command, rank=0)
    assert experts == [1, 1] and getattr(module, conversion) is noting


def test_an_offloaded_layer_is_filled_before_it_is_moved_back(model, sharded, monkeypatch):
    fill, filled = rank_load.fill_layers, []
    monkeypatch.setattr(rank_load, "fill_layers", lambda *a: filled.append(len(a[1])) or fill(*a))
    command = sharded(NVFP4, tp=1).serve_command
    vllm_rank.kernel_calls(command, rank=0)
    monkeypatch.setattr(VllmRankLoad, "is_in_host_memory", lambda *_: True)
    assert kernels.error(model(NVFP4), [vllm_rank.kernel_calls(command, rank=0)]) < 1e-5
    assert filled == [2, 1, 1]


def test_an_engine_that_never_runs_its_step_is_stopped(sharded, monkeypatch):
    monkeypatch.setattr(base_loader, "process_weights_after_loading", lambda *_: None)
    with pytest.raises(CheckFailed, match="never ran its layout step for model.layers.0"):
        vllm_rank.kernel_calls(sharded(NVFP4, tp=2).serve_command, rank=0)


@pytest.mark.parametrize("name", ["fastsafetensors", "instanttensor", "runai_streamer"])
def test_common_can_be_read_by_another_of_vllms_loaders(sharded, monkeypatch, name):
    """The libraries need a GPU, so vLLM's plain reader answers for them."""
    owner = runai_streamer_loader if name == "runai_streamer" else default_loader
    read = []

    def reader(files, *_, **__):
        read.extend(Path(file).parent.name for file in files)
        return default_loader.safetensors_weights_iterator(files, False)

    monkeypatch.setattr(
        owner, f"{name.replace('streamer', 'safetensors')}_weights_iterator", reader
    )
    monkeypatch.setattr(
        runai_streamer_loader, "list_safetensors", lambda path: glob(f"{path}/*.safetensors")
    )
    option = f"""--model-loader-extra-config '{{"common_format": "{name}"}}'"""
    assert vllm_rank.kernel_calls(f"{sharded(NVFP4, tp=2).serve_command} {option}", rank=0)
    assert set(read) == {"common"}


def test_common_is_never_left_unread(sharded):
    option = """--model-loader-extra-config '{"common_format": "dummy"}'"""
    with pytest.raises(Refusal, match=r"load format 'dummy' cannot.*instanttensor"):
        vllm_rank.kernel_calls(f"{sharded(NVFP4, tp=2).serve_command} {option}", rank=0)


def shares(ranks, replicas=(0,), **settings):
    """Those of some of a server's workers."""
    parallel = ParallelConfig(distributed_executor_backend="mp")
    vars(parallel).update(settings)
    for parallel.data_parallel_rank_local in replicas:
        for parallel.rank in ranks:
            yield layers.share(parallel)


DP4 = {"data_parallel_size": 4, "world_size": 2}


@pytest.mark.parametrize(
    ("ranks", "replicas", "settings"),
    [
        (range(4), [0], {"world_size": 4}),
        (range(4, 8), [0], {"world_size": 8, "nnodes": 2}),
        (range(2), range(4), DP4 | {"data_parallel_size_local": 4}),
        (range(2), range(2), DP4 | {"data_parallel_size_local": 2}),
        (range(2), [3], DP4 | {"data_parallel_size_local": 1}),
        (range(2), [1], DP4 | {"data_parallel_size_local": 4, "data_parallel_backend": "ray"}),
        ([3], [0], {"world_size": 4, "distributed_executor_backend": "ray"}),
        ([3], [0], {"world_size": 4, "distributed_executor_backend": "external_launcher"}),
    ],
    ids=["one node", "two", "DP", "DP on two", "own DP", "DP by Ray", "Ray", "torchrun"],
)
def test_the_workers_that_surely_share_a_node_have_every_share(ranks, replicas, settings):
    found = list(shares(ranks, replicas, **settings))
    assert found == [Share(index, len(found)) for index in range(len(found))]


def test_from_the_hub_no_ranks_header_is_read_for_the_dtype(model, hub, tmp_path):
    source = reconfigured(model(NVFP4), tmp_path / "source", dtype=None, torch_dtype=None)
    out = moeconv.shard(source, tmp_path / "out", tp=2, verify=False)
    command = moeconv.push(out.path, "owner/no-dtype").serve_command
    for fetched in ("common/", "rank-0/"), ():
        hub.requests.clear()
        assert vllm_rank.kernel_calls(command, rank=0)
        paths = " ".join(request.path for request in hub.requests)
        assert (
            tuple(f for f in ("common/", "rank-0/", "rank-1/", "origin/") if f in paths) == fetched
        )
