"""A checkpoint on the Hub, as the source of every command."""

import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

import moeconv
from moeconv import CheckFailed, Refusal, Unavailable
from moeconv.checkpoint.files.weights import read_weights
from moeconv.stores.hub.store import HubStore
from moeconv.stores.store import read
from moeconv.testing.synthetic import Synthetic
from tests.hub.faults import MODEL, contents, corrupt, downloaded, flipped
from tests.producers import exported

FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))


def shard(out="out", **options):
    return moeconv.shard(MODEL, out, **{"tp": 4, "verify": False, **options})


def test_inspect_and_plan_take_one_range_of_each_weight_file(hub, source):
    commit = hub.add(MODEL, source)
    for command in (moeconv.inspect, lambda where: moeconv.plan(where, tp=4)):
        hub.requests.clear()
        assert command(MODEL).to_json()["layers"] == command(source).to_json()["layers"]
        assert [request.sent for request in hub.seen("get")] == [2**16, 2**16]
        assert not downloaded(hub)
    assert (source / FIRST).stat().st_size > 10 * 2**16
    assert moeconv.inspect(MODEL).commit == commit


def test_long_headers_of_many_files_cost_one_request_each(hub, tmp_path):
    folder = Synthetic("nvfp4", 64, 32, 32, layers=20).write(tmp_path / "model")
    hub.add(MODEL, folder)
    headers = read_weights(HubStore(MODEL)).headers
    assert min(map(len, headers.values())) > 2**16
    assert len(hub.seen("get")) == len(headers) == 20
    assert all((folder / name).read_bytes().startswith(data) for name, data in headers.items())


def test_shard_gives_the_bytes_of_a_local_run_and_records_the_commit(hub, source, convert):
    commit = hub.add(MODEL, source)
    result = shard(verify=True)
    assert (result.manifest.source.id, result.manifest.source.commit) == (MODEL, commit)
    theirs, ours = contents(convert()), contents(result.path)
    assert theirs.pop("moeconv.json") != ours.pop("moeconv.json") and theirs == ours
    assert downloaded(hub) == [FIRST, SECOND]

    hub.repos[MODEL].commit("main", {FIRST: flipped((source / FIRST).read_bytes())})
    assert "bytes" in moeconv.verify("out", MODEL, methods=["bytes"]).methods
    assert downloaded(hub) == [FIRST, SECOND]


@pytest.mark.parametrize("name", ["qwen3_moe-int4", "qwen3_moe-fp8_channel"])
def test_other_formats_give_the_bytes_of_a_local_run(hub, name):
    hub.add(MODEL, source := exported(name).path)
    local = moeconv.shard(source, "local", tp=4, verify=False)
    assert shard().manifest.files == local.manifest.files


def test_pad_gives_the_bytes_of_a_local_run_and_records_the_commit(hub, source, tmp_path):
    commit = hub.add(MODEL, source, branch="release")
    assert moeconv.pad(MODEL, "a", tp=8, revision="release").source["commit"] == commit
    moeconv.pad(source, "b", tp=8)
    ours, theirs = contents(tmp_path / "a"), contents(tmp_path / "b")
    assert json.loads(ours.pop("moeconv-pad.json"))["source"] == {"id": MODEL, "commit": commit}
    del theirs["moeconv-pad.json"]
    assert ours == theirs


def test_other_weights_in_the_repository_are_never_asked_for(hub, source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    (folder / "original").mkdir()
    for name in ("consolidated.safetensors", "original/model.safetensors", "pytorch_model.bin"):
        save_file({"w": np.ones(9)}, folder / name)
    hub.add(MODEL, folder)
    shard()
    assert {r.path.rsplit("/", 1)[1] for r in hub.seen("get")} == {FIRST, SECOND}
    assert not any(request.path.endswith(".bin") for request in hub.requests)


def test_a_commit_made_meanwhile_is_not_mixed_in(hub, source):
    hub.add(MODEL, source)
    store, data = HubStore(MODEL), (source / FIRST).read_bytes()
    hub.repos[MODEL].commit("main", {FIRST: bytes(len(data))})
    assert read(store, FIRST, 100_000, 50) == data[100_000:100_050]
    store.fetch([FIRST])
    assert read(store, FIRST, 0, len(data)) == data
    assert len(hub.seen("info")) == 1


def test_reads_are_right_from_threads_and_after_pickling(hub, source, monkeypatch):
    monkeypatch.setattr("moeconv.stores.hub.store._KEPT_BLOCKS", 3)
    hub.add(MODEL, source)
    store, data = pickle.loads(pickle.dumps(HubStore(MODEL))), (source / FIRST).read_bytes()
    spans = np.sort(np.random.default_rng(0).integers(0, len(data), (24, 2))).tolist()
    spans += [[0, 0], [len(data) - 1, len(data)], [2**16, 2**17]]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda span: read(store, FIRST, span[0], span[1] - span[0]), spans))
    assert found == [data[start:stop] for start, stop in spans]

    store.fetch([SECOND])
    hub.requests.clear()
    copy = pickle.loads(pickle.dumps(store))
    assert read(copy, SECOND, 300_000, 9) == (source / SECOND).read_bytes()[300_000:300_009]
    assert not hub.requests
    shutil.rmtree(hub.home)
    with pytest.raises(Unavailable, match="all nodes share"):
        read(copy, SECOND, 0, 9)


@pytest.mark.parametrize(("file", "ranges"), [(FIRST, False), ("LICENSE", True)])
def test_a_corrupted_download_is_made_again(hub, source, convert, caplog, file, ranges):
    hub.add(MODEL, source)
    corrupt(hub, file, times=1, ranges=ranges)
    assert shard().manifest.files == moeconv.inspect(convert()).manifest.files
    assert f"{file} from {MODEL} does not match its checksum" in caplog.text


def test_a_download_that_stays_corrupted_fails_and_leaves_the_cache_clean(hub, source, tmp_path):
    hub.add(MODEL, source)
    corrupt(hub, FIRST, times=2)
    with pytest.raises(CheckFailed, match=f"{FIRST} .* does not match its checksum"):
        shard()
    assert not (tmp_path / "out/moeconv.json").exists()
    assert flipped((source / FIRST).read_bytes()) not in contents(hub.home).values()
    assert shard().manifest.present_ranks == [0, 1, 2, 3]


def test_a_corrupted_range_is_caught_once_the_file_is_whole(hub, source):
    hub.add(MODEL, source)
    first_scalar = 8 + int.from_bytes((source / FIRST).read_bytes()[:8], "little")
    corrupt(hub, FIRST, times=1, ranges=True, position=first_scalar)
    with pytest.raises(Unavailable, match=f"Part of {FIRST} .* was corrupted"):
        shard()
    assert shard().manifest.present_ranks == [0, 1, 2, 3]


def test_a_full_disk_is_found_before_a_download(hub, source, monkeypatch):
    hub.add(MODEL, source)
    monkeypatch.setattr("moeconv.stores.hub.download.free_bytes", lambda folder: 1000)
    with pytest.raises(Unavailable, match=r"needs .* MB.* HF_HUB_CACHE"):
        shard()
    assert not downloaded(hub)


def test_a_server_that_ignores_ranges_is_reported(hub, source):
    hub.add(MODEL, source)
    hub.before = lambda request: request.headers.__delitem__("Range")
    with pytest.raises(Unavailable, match="ignores range requests"):
        moeconv.inspect(MODEL)


def test_a_mistyped_folder_is_called_neither_a_folder_nor_a_repository(hub):
    with pytest.raises(Refusal, match="models/foo is neither a folder nor a repository"):
        moeconv.plan("models/foo")


def test_a_local_conversion_does_not_import_the_client(source, tmp_path):
    script = (
        "import sys, moeconv, moeconv.stores.hub, moeconv.cli.show;"
        "moeconv.shard(*sys.argv[1:], tp=2, verify=False);"
        "assert 'huggingface_hub' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, source, tmp_path / "out"], check=True)
