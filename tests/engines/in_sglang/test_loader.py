from types import SimpleNamespace
from unittest import mock

import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.model_loader import loader

import moeconv
from moeconv.serve import read_ahead
from moeconv.serve.sglang import layers
from moeconv.serve.sglang.loader import ShardLoader
from moeconv.serve.shared_check import Share
from tests.engines.harness import sglang_rank
from tests.engines.harness.either_engine import NVFP4, LoaderTests
from tests.hub.standin import error


class TestLoader(LoaderTests):
    engine, rank = "sglang", sglang_rank
    override = "--json-model-override-args"
    experts_class = "moeconv.serve.sglang.layers.FusedMoE"
    two_stages = "--pp-size 2"
    with_draft = "--speculative-algorithm NEXTN"


def test_a_failed_load_stops_reading_ahead(sharded, monkeypatch):
    monkeypatch.setattr(read_ahead, "ReadAhead", ahead := mock.Mock())
    monkeypatch.setattr(layers, "layer_bindings", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        sglang_rank.kernel_calls(sharded(NVFP4, engine="sglang", tp=2).serve_command, rank=1)
    ahead.return_value.stop.assert_called_once()


@pytest.mark.parametrize(
    ("sizes", "ranks", "use_ray"),
    [
        ((2, 2, 1, 1), [(None, pp, tp) for pp in range(2) for tp in range(2)], False),
        ((4, 1, 1, 2), [(None, 0, 2), (None, 0, 3)], False),
        ((2, 2, 1, 2), [(None, 1, 0), (None, 1, 1)], False),
        ((2, 1, 2, 1), [(dp, 0, tp) for dp in range(2) for tp in range(2)], False),
        ((2, 1, 1, 1), [(tp, 0, tp) for tp in range(2)], False),
        ((4, 1, 1, 1), [(None, 0, 3)], True),
    ],
    ids=["one node", "two", "a stage on each", "replicas", "attention DP", "Ray"],
)
def test_the_ranks_that_surely_share_a_node_have_every_share(monkeypatch, sizes, ranks, use_ray):
    names = "tp_size", "pp_size", "dp_size", "nnodes", "dp_rank", "pp_rank", "tp_rank"
    monkeypatch.setattr(layers, "get_device", lambda: SimpleNamespace(use_ray=use_ray))
    for index, rank in enumerate(ranks):
        parallel = SimpleNamespace(**dict(zip(names, sizes + rank, strict=True)))
        monkeypatch.setattr(layers, "get_parallel", mock.Mock(return_value=parallel))
        assert layers.share() == Share(index, len(ranks))


@pytest.mark.parametrize("weights_in", ["the Hub cache", "--download-dir", "neither"])
def test_with_the_hub_down_another_model_gets_sglangs_loader(model, hub, tmp_path, weights_in):
    hub.add(repo := "owner/while-down", model(NVFP4).folder)
    hf_hub_download(repo, "config.json")
    download_dir = str(tmp_path / "weights") if weights_in == "--download-dir" else None
    if weights_in != "neither":
        snapshot_download(repo, cache_dir=download_dir)
    config = ModelConfig(str(model(NVFP4).folder))
    config.model_path = repo
    hub.before = lambda request: error(503, "Down")
    hub.requests.clear()
    for _ in range(2):
        chosen = loader.get_model_loader(LoadConfig(download_dir=download_dir), config)
        assert not isinstance(chosen, ShardLoader)
    assert len(hub.requests) == (weights_in == "neither")


def test_shards_that_are_taken_for_another_model_do_not_load(sharded, hub):
    command = moeconv.push(sharded(NVFP4, engine="sglang", tp=1).path, "owner/shy").serve_command
    with (
        mock.patch("moeconv.stores.hub.probe.get_hf_file_metadata", side_effect=ConnectionError),
        pytest.raises(RuntimeError, match="Cannot find any model weights"),
    ):
        sglang_rank.kernel_calls(command, rank=0)
