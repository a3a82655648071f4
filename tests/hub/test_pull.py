import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download

import moeconv
from moeconv import CheckFailed, Refusal, Unavailable
from moeconv.io.header import read_entries
from moeconv.shards.workspace import claim
from moeconv.stores.store import Folder
from tests.hub.faults import REPO, contents, corrupt, downloaded, fetch_ranks, flipped, refuse

FILE = "rank-1/layer-001.safetensors"


def test_pull_gives_back_what_was_pushed(hub, shards, tmp_path):
    pushed = moeconv.push(shards, REPO)
    pulled = moeconv.pull(REPO, "out")
    assert pulled.commit == pushed.commit and contents(tmp_path / "out") == contents(shards)
    assert not contents(hub.home), "a second copy would double the disk needed"
    assert moeconv.inspect(REPO).manifest == pulled.manifest


def test_some_ranks_are_an_output_that_says_what_is_absent(hub, source, convert, tmp_path):
    hub.add(REPO, convert(verify=True))
    moeconv.pull(REPO, "out", ranks="0,1")
    assert contents(tmp_path / "out") == contents(convert(verify=True, ranks="0,1"))
    assert not any("rank-2" in r.path or "rank-3" in r.path for r in hub.requests)
    assert moeconv.verify("out", source).absent_ranks == [2, 3]
    assert len(moeconv.load_rank("out", 1, "cpu")) == 2
    with pytest.raises(Refusal, match="Rank 2 is absent"):
        moeconv.load_rank("out", 2, "cpu")

    hub.requests.clear()
    moeconv.pull(REPO, "out", ranks=[1, 2, 3])
    assert {name.split("/")[0] for name in downloaded(hub)} == {"rank-2", "rank-3"}
    assert contents(tmp_path / "out") == contents(convert(verify=True))


def test_half_a_model_is_pulled_only_when_its_ranks_are_named(hub, convert, tmp_path):
    hub.add(REPO, convert(ranks="0,1"))
    with pytest.raises(CheckFailed, match="lacks ranks 2-3.*--ranks 0-1") as failed:
        moeconv.pull(REPO, "out")
    assert failed.value.code == "missing_ranks" and not (tmp_path / "out").exists()
    assert moeconv.pull(REPO, "out", ranks="0-1").manifest.present_ranks == [0, 1]


def test_the_record_of_changed_values_follows_the_ranks(hub, source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    weights = folder / "model-00001-of-00002.safetensors"
    entries = {entry.name: entry for entry in read_entries(Folder(folder), weights.name)}
    with open(weights, "r+b") as file:
        for name, scale in (("0.down", 0), ("3.down", 0), ("1.up", 1e-3), ("2.up", 2e-3)):
            file.seek(entries[f"model.layers.0.mlp.experts.{name}_proj.weight_scale_2"].offset)
            file.write(np.float32(scale).tobytes())
    options = {"ep": 2, "backend": "cutlass", "allow_lossy": True, "verify": False}
    options["allow"] = ["zero_scale"]
    whole = moeconv.shard(folder, "whole", **options).manifest
    part = moeconv.shard(folder, "part", ranks="1", **options).manifest
    assert whole.lossy != part.lossy and whole.warnings != part.warnings
    hub.add(REPO, tmp_path / "whole")
    assert moeconv.pull(REPO, "out", ranks="1").manifest == part
    assert moeconv.pull(REPO, "out", ranks="0").manifest == whole


def test_a_push_made_meanwhile_is_not_mixed_in(hub, convert, tmp_path):
    commit = hub.add(REPO, convert())
    hub.after = lambda request, _: request.route == "info" and hub.add(REPO, convert(tp=2)) and None
    assert moeconv.pull(REPO, "out").commit == commit != hub.repos[REPO].branches["main"]
    assert contents(tmp_path / "out") == contents(convert())


def test_a_corrupted_download_is_made_again_and_then_fails(hub, shards, tmp_path):
    hub.add(REPO, shards)
    corrupt(hub, FILE, times=3)
    with pytest.raises(CheckFailed, match=f"{FILE} .* does not match its checksum"):
        moeconv.pull(REPO, "out")
    assert not (tmp_path / "out" / FILE).exists() and not (tmp_path / "out/moeconv.json").exists()
    moeconv.pull(REPO, "out")
    assert contents(tmp_path / "out") == contents(shards)


def test_an_unfinished_pull_keeps_its_sound_files(hub, shards, tmp_path):
    hub.add(REPO, shards)
    refuse(hub, "rank-2")
    with pytest.raises(Refusal, match="403"):
        moeconv.pull(REPO, "out", workers=1)
    with pytest.raises(Refusal, match="unfinished"):
        moeconv.verify("out")
    (tmp_path / "out" / FILE).write_bytes(flipped((shards / FILE).read_bytes()))
    hub.before = lambda request: None
    hub.requests.clear()
    moeconv.pull(REPO, "out")
    assert [name[:6] for name in downloaded(hub)] == ["rank-1", *["rank-2"] * 2, *["rank-3"] * 2]
    assert contents(tmp_path / "out") == contents(shards)


def test_other_shards_stay_whole_until_their_replacement_is(hub, convert, shards):
    hub.add(REPO, convert(tp=2))
    (shards / "notes.txt").write_text("mine")
    with pytest.raises(Refusal, match="holds other shards"):
        moeconv.pull(REPO, shards)
    refuse(hub, "rank-1")
    with pytest.raises(Refusal, match="403"):
        moeconv.pull(REPO, shards, overwrite=True)
    assert moeconv.verify(shards).ranks == [0, 1, 2, 3]
    hub.before = lambda request: None
    moeconv.pull(REPO, shards, overwrite=True)
    assert contents(shards) == {**contents(convert(tp=2)), "notes.txt": b"mine"}


def test_local_damage_is_found_and_mended_by_one_download(hub, convert, shards):
    hub.add(REPO, shards)
    (shards / FILE).write_bytes(flipped((shards / FILE).read_bytes()))
    with pytest.raises(CheckFailed, match="--overwrite"):
        moeconv.pull(REPO, shards)
    moeconv.pull(REPO, shards, overwrite=True)
    assert downloaded(hub) == [FILE] and contents(shards) == contents(convert())


@pytest.mark.parametrize(("data", "message"), [(None, "is missing"), (b"short", "has 5 bytes")])
def test_a_damaged_repository_is_found_before_a_download(hub, shards, tmp_path, data, message):
    hub.add(REPO, shards)
    hub.repos[REPO].commit("main", {FILE: data})
    with pytest.raises(CheckFailed, match=f"{FILE} {message}"):
        moeconv.pull(REPO, "out")
    assert not downloaded(hub) and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["../x", "rank-0/../../x", ".moeconv-work/lock", "{tmp}/x"])
def test_a_manifest_cannot_name_a_file_outside_the_output(hub, shards, tmp_path, name):
    name, manifest = name.format(tmp=tmp_path), json.loads((shards / "moeconv.json").read_text())
    manifest["files"][name] = manifest["files"]["LICENSE"]
    (shards / "moeconv.json").write_text(json.dumps(manifest))
    hub.add(REPO, shards)
    hub.repos[REPO].commit("main", {name: (shards / "LICENSE").read_bytes()})
    pull, push = lambda: moeconv.pull(REPO, "out"), lambda: moeconv.push(shards, "team/copy")
    for command in (pull, push, lambda: fetch_ranks(REPO, [0])):
        with pytest.raises(Refusal, match="outside an output's layout"):
            command()
    assert {path.name for path in tmp_path.iterdir()} == {"shards", hub.home.name}
    assert not any(hub.home.rglob("x"))


def test_pull_refuses_a_checkpoint_a_busy_folder_and_a_full_disk(
    hub, source, shards, tmp_path, monkeypatch
):
    hub.add("team/model", source)
    hub.add(REPO, shards)
    with pytest.raises(Refusal, match="holds no shards"):
        moeconv.pull("team/model", "out")
    with pytest.raises(Refusal, match="There is no rank 4"):
        moeconv.pull(REPO, "out", ranks="4")
    with claim(tmp_path / "out"), pytest.raises(Refusal, match="Another moeconv"):
        moeconv.pull(REPO, "out")
    monkeypatch.setattr("moeconv.io.space.free_bytes", lambda folder: 1000)
    with pytest.raises(Unavailable, match="Free some space"):
        moeconv.pull(REPO, "out")
    assert not downloaded(hub) and not (tmp_path / "out").exists()


def test_an_engine_fetches_only_its_rank_and_can_start_again_offline(hub, shards, monkeypatch):
    commit = hub.add(REPO, shards, branch="tp4")
    hf_hub_download(REPO, "config.json", revision="tp4")  # as the engine does first
    corrupt(hub, FILE, times=1)
    folder = fetch_ranks(REPO, [1], "tp4")
    unwanted = ("origin/", "rank-0/", "rank-2/", "rank-3/")
    wanted = {
        name: data for name, data in contents(shards).items() if not name.startswith(unwanted)
    }
    assert folder.name == commit and contents(folder) == wanted
    assert len(moeconv.load_rank(folder, 1, "cpu")) == 2

    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_ranks(REPO, [1], "tp4") == fetch_ranks(REPO, [], commit) == folder
    with pytest.raises(Unavailable, match=r"rank-2/.* is missing.* HF_HUB_OFFLINE"):
        fetch_ranks(REPO, [2], "tp4")
    assert not hub.requests
