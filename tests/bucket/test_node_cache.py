"""What a node keeps of shards in a bucket, and `load_rank` from one."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moeconv
from moeconv.serve import node_cache
from moeconv.serve.discovery import open_shards
from moeconv.serve.shared_check import fetch_shared
from moeconv.serve.source_check import source_problem
from moeconv.shards.reading import Shards
from moeconv.testing.synthetic import Synthetic
from tests.bucket.objects import put, upload

COMMON = "common/model-00001.safetensors"
_FETCH = f"""
import sys
from moeconv.serve.discovery import open_shards
open_shards(sys.argv[1], None).fetch([{COMMON!r}])
"""


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    def shard(experts):
        folder = tmp_path_factory.mktemp("model")
        source = Synthetic("nvfp4", experts, 256, 128).write(folder / "source")
        return moeconv.shard(source, folder / "out", tp=2, verify=False).path

    return [*map(shard, (2, 4, 8))]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(node_cache.VARIABLE, str(tmp_path))
    return tmp_path / f"moeconv-{os.getuid()}"


def fetched(url):
    fetch_shared(output := open_shards(url, None))
    return output.path


def test_ranks_that_start_together_fetch_common_once(outputs, bucket, relay, cache):
    upload(outputs[0], bucket)
    relay.delay = 0.03
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(fetched, [bucket] * 4))
    assert (folder / COMMON).read_bytes() == (outputs[0] / COMMON).read_bytes()
    assert relay.fetched("common/") == (folder / COMMON).stat().st_size
    assert cache.stat().st_mode & 0o777 == 0o700


def test_a_killed_start_blocks_nothing_and_only_idle_outputs_are_removed(outputs, bucket, relay):
    upload(outputs[0], bucket)
    asked = threading.Event()
    relay.hook = lambda request: (asked.set() or "stall") if COMMON in request.path else None
    with subprocess.Popen([sys.executable, "-c", _FETCH, bucket]) as killed:
        assert asked.wait(120)
        killed.kill()
    relay.hook = lambda request: None
    idle = open_shards(bucket, None).path
    assert idle.exists() and not (idle / COMMON).exists()

    in_use, newest = (fetched(upload(output, bucket)) for output in outputs[1:])
    assert not idle.exists()
    for folder, output in zip((in_use, newest), outputs[1:], strict=True):
        assert (folder / "config.json").read_bytes() == (output / "config.json").read_bytes()


def test_what_a_crash_left_is_fetched_anew(outputs, bucket):
    folder = fetched(upload(outputs[0], bucket))
    (folder / COMMON).rename(folder / "common" / f".{COMMON.partition('/')[2]}")
    (folder / "config.json").write_bytes(bytes((folder / "config.json").stat().st_size))
    assert fetched(bucket) == folder
    for name in (COMMON, "config.json"):
        assert (folder / name).read_bytes() == (outputs[0] / name).read_bytes()


def test_a_cache_that_may_be_anothers_is_refused(outputs, bucket, cache, tmp_path, monkeypatch):
    (tmp_path / "theirs").mkdir()
    cache.symlink_to(tmp_path / "theirs")
    with pytest.raises(moeconv.Refusal, match=f"Set {node_cache.VARIABLE}"):
        fetched(upload(outputs[0], bucket))
    monkeypatch.setenv(node_cache.VARIABLE, str(tmp_path / "own"))
    assert (fetched(bucket) / COMMON).exists()


@pytest.mark.parametrize("server", ["minio", "azurite"], indirect=True)
def test_load_rank_streams_its_own_bytes_once(outputs, bucket, relay, cache):
    ours = moeconv.load_rank(upload(outputs[2], bucket), 1).load()
    for prefix, layer in moeconv.load_rank(outputs[2], 1).items():
        for name, tensor in layer.tensors.items():
            both = (t.reshape(-1).view(torch.uint8) for t in (tensor, ours[prefix].tensors[name]))
            assert torch.equal(*both)
    own = sum(file.stat().st_size for file in outputs[2].glob("rank-1/*"))
    assert relay.fetched(".safetensors") == own and not cache.exists()


def test_every_file_of_a_source_is_sampled(tmp_path, bucket):
    source = Synthetic("nvfp4", 2, 64, 64, layers=20).write(tmp_path / "source")
    output = Shards.open(moeconv.shard(source, tmp_path / "out", verify=False).path)
    assert source_problem(output, upload(source, bucket), None) is None
    tuned = sorted(source.glob("*.safetensors"))[1]
    put(bucket, tuned.name, tuned.read_bytes()[:-4096] + bytes(4096))
    assert source_problem(output, bucket, None).cause.endswith(f"differ in {tuned.name}.")
