"""Shards are served for the model that they were made from, and for no other."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

import moeconv
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.weights import read_weights
from moeconv.serve.discovery import split_revision
from moeconv.serve.source_check import source_problem
from moeconv.shards.reading import Shards
from moeconv.shards.source_digests import source_digests
from moeconv.stores.store import Folder
from tests.bucket.conftest import bucket, minio, relay, server  # noqa: F401
from tests.bucket.objects import upload
from tests.checkpoint.folders import FIRST, SECOND, Source, ones, serialize
from tests.outputs import edit_manifest, modified_times

ATTENTION = "model.layers.1.self_attn.o_proj.weight"


@pytest.fixture
def source(tmp_path):
    source = Source.make(tmp_path / "source", experts=16, hidden=512, intermediate=256)
    tensors = source.tensors() | {ATTENTION: ones(512, 512)}
    second = {name: tensors.pop(name) for name in list(tensors) if ".layers.1." in name}
    source.store({FIRST: tensors, SECOND: second})
    return source


def problem(out, model, revision=None):
    return source_problem(Shards.open(out.path), str(model), revision)


def fine_tune(source, part):
    """One bit in every 64 bytes of these tensors. Sizes and headers stay."""
    tensors, files = source.tensors(), source.json("model.safetensors.index.json")["weight_map"]
    for name, (dtype, shape, raw) in tensors.items():
        if part in name and name.endswith(".weight"):
            tuned = bytearray(raw)
            tuned[::64] = bytes(byte ^ 1 for byte in raw[::64])
            tensors[name] = dtype, shape, bytes(tuned)
    source.store({f: {n: tensors[n] for n in files if files[n] == f} for f in (FIRST, SECOND)})


@pytest.mark.parametrize("part", [ATTENTION, "layers.1.mlp.experts"])
def test_a_fine_tune_of_only_the_attention_or_only_the_experts_is_caught(source, part):
    out = source.shard()
    fine_tune(source, "no tensor")
    assert problem(out, source.path) is None
    fine_tune(source, part)
    assert problem(out, source.path).cause.endswith(f"they differ in {SECOND}.")
    assert "with --overwrite" in problem(out, source.path).remedy
    assert problem(source.shard(overwrite=True), source.path) is None


def test_a_copy_is_the_same_model_however_its_config_is_spelled(source, tmp_path):
    out, copy = source.shard(), Source(shutil.copytree(source.path, tmp_path / "copy"))
    settings = dict(reversed(copy.json().items()))
    (copy / "config.json").write_text(json.dumps(settings, indent=8), encoding="utf-8-sig")
    assert problem(out, copy.path) is None


def test_an_edited_config_is_caught_and_the_advice_converts_nothing(source):
    before = modified_times((out := source.shard()).path)
    source.configure(rope_theta=5)
    assert "differ in config.json" in problem(out, source.path).cause
    source.shard()
    assert problem(out, source.path) is None and modified_times(out.path) == before


def test_earlier_shards_get_their_digests_from_a_rerun(source):
    before = modified_times((out := source.shard()).path)
    edit_manifest(out.path, lambda manifest: manifest.pop("source_digests"))
    assert "Run the same `moeconv shard` again" in problem(out, source.path).remedy
    source.shard()
    assert problem(out, source.path) is None and modified_times(out.path) == before


def test_resharded_shards_are_of_the_first_source(source, tmp_path):
    out = moeconv.shard(source.shard().path, tmp_path / "again", tp=1, verify=False)
    assert problem(out, source.path) is None
    assert "is itself shards" in problem(out, source.shard().path).cause


def test_little_of_the_source_is_read(source, monkeypatch):
    out, sizes, read_into = source.shard(), [], Folder.read_into

    def counting(store, name, offset, buffer):
        sizes.append(buffer.nbytes)
        read_into(store, name, offset, buffer)

    monkeypatch.setattr(Folder, "read_into", counting)
    assert problem(out, source.path) is None
    assert sum(sizes) < sum((source / file).stat().st_size for file in (FIRST, SECOND)) / 20


def test_on_the_hub_the_commit_decides(source, hub, tmp_path):
    hub.add("owner/model", source.path)
    out = moeconv.shard("owner/model", tmp_path / "out", verify=False)
    hf_hub_download("owner/model", "config.json")  # as an engine has by then
    hub.requests.clear()
    assert problem(out, "owner/model") is None and not hub.requests
    assert problem(out, source.path) is None

    (source / "README.md").write_text("New words.")
    hub.add("owner/model", source.path)
    shutil.rmtree(hub.home / "hub")
    assert f"at commit {out.manifest.source.commit}" in problem(out, "owner/model").cause
    assert problem(out, "owner/model", out.manifest.source.commit) is None
    moeconv.shard("owner/model", out.path, verify=False)
    assert problem(out, "owner/model") is None


@pytest.mark.parametrize("edited", [SECOND, "config.json"])
def test_a_commit_does_not_vouch_for_an_edited_snapshot(source, hub, tmp_path, edited):
    hub.add("owner/model", source.path)
    out = moeconv.shard("owner/model", tmp_path / "out", verify=False)
    snapshot = Path(snapshot_download("owner/model"))
    assert problem(out, snapshot) is None
    fine_tune(source, ATTENTION)
    source.configure(rope_theta=5)
    (snapshot / edited).unlink()
    shutil.copy(source / edited, snapshot)
    for name in snapshot, "owner/model":
        assert problem(out, name).cause.endswith(f"they differ in {edited}.")


def test_shards_of_a_folder_are_compared_with_the_hub_by_samples(source, hub):
    out = source.shard()
    hub.add("owner/model", source.path)
    fine_tune(source, ATTENTION)
    hub.add("owner/tuned", source.path)
    assert problem(out, "owner/model") is None and problem(out, "owner/tuned")
    assert not list(hub.home.rglob("*.safetensors"))


@pytest.mark.parametrize("offline", [False, True], ids=["online", "offline"])
def test_weights_in_the_hub_cache_are_sampled_there(source, hub, monkeypatch, offline):
    out = source.shard()
    hub.add("owner/model", source.path)
    fine_tune(source, ATTENTION)
    hub.add("owner/tuned", source.path)
    for repo in "owner/model", "owner/tuned":
        snapshot_download(repo)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    hub.requests.clear()
    assert problem(out, "owner/model") is None and problem(out, "owner/tuned")
    assert not hub.requests


def test_a_fine_tune_is_caught_beside_the_files_that_it_replaces(source, bucket):  # noqa: F811
    """As `aws s3 sync` leaves them, if the new files have other names."""
    out = source.shard()
    assert problem(out, upload(source.path, bucket)) is None
    fine_tune(source, ATTENTION)
    source.store({"model-00001-of-00001.safetensors": source.tensors()})
    assert "was not made from" in problem(out, upload(source.path, bucket)).cause


def test_the_digests_never_change(tmp_path):
    """Shards that are already written hold them."""
    tensors = {
        f"layers.0.experts.{n}.w": ("U8", [9000], bytes((n * i) % 251 for i in range(9000)))
        for n in range(12)
    }
    (tmp_path / "model.safetensors").write_bytes(serialize(tensors | {"norm": ones(8)}))
    store = Folder(tmp_path)
    assert source_digests(store, Config({"config.json": {"a": 1.0}}), read_weights(store)) == {
        "config.json": "8f1c29f50aa952dbd475f930065b4b4f",
        "model.safetensors": "032d4bbf580f3b482e085f032e9dba57",
    }


def test_a_location_may_name_a_revision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a@b").mkdir()
    assert split_revision("org/repo@refs/pr/1") == ("org/repo", "refs/pr/1")
    for folder in "a@b", "/models/a@b", "org/repo":
        assert split_revision(folder) == (folder, None)
