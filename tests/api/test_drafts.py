"""A draft's (MTP) experts are sliced if they are like the model's, and else stay in common/."""

import json
import struct
import subprocess

import pytest
from safetensors import safe_open

import moeconv
from moeconv.convert.draft_tensors import draft_tensors
from moeconv.shards.reading import Shards
from tests.checkpoint.folders import Source, shards
from tests.promises import released

OWN, DRAFT = "model.layers.0.mlp.experts", "model.layers.1.mlp.experts"


def drafting(folder, name="model.layers.1.", **options):
    source = Source.make(folder, **options)
    source.rename("model.layers.1.", name)
    source.configure(num_hidden_layers=1, num_nextn_predict_layers=1)
    return source


@pytest.fixture
def source(tmp_path):
    return drafting(tmp_path / "source")


def common(out):
    files = (safe_open(file, "pt") for file in out.path.glob("common/*"))
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize("name", ["model.layers.1.", "mtp.layers.0.", "model.mtp_layers.0."])
@pytest.mark.parametrize("options", [{"tp": 2}, {"tp": 2, "ep": 2, "backend": "portable"}], ids=len)
def test_it_is_sliced_and_every_command_follows(tmp_path, name, options):
    source, prefix = drafting(tmp_path / "source", name), f"{name}mlp.experts"
    out = source.shard(**options)
    assert out.manifest.drafts == [prefix] and list(out.manifest.layers) == [OWN, prefix]
    assert not out.manifest.passed_through and not any(".experts." in n for n in common(out))
    assert moeconv.verify(out.path, source=source.path).ok
    assert Source(moeconv.merge(out.path, tmp_path / "merged").path).tensors() == source.tensors()
    other = {"tp": 1, "backend": "trtllm", "verify": False}
    again = moeconv.shard(out.path, tmp_path / "again", **other)
    assert shards(again) == shards(moeconv.shard(source.path, tmp_path / "direct", **other))


def test_its_slices_are_those_of_the_same_layer_in_a_model(source, tmp_path):
    ours, plain = source.shard(), Source.make(tmp_path / "plain").shard()
    for file in ("rank-0/layer-001.safetensors", "rank-1/layer-001.safetensors"):
        assert (ours.path / file).read_bytes() == (plain.path / file).read_bytes()


def test_its_tensors_come_back_as_a_padded_checkpoint_has_them(source, tmp_path):
    out, padded = (
        source.shard(),
        moeconv.pad(source.path, tmp_path / "padded", tp=2, backend="trtllm"),
    )
    expected = {n: t for n, t in Source(padded.path).tensors().items() if n.startswith(DRAFT)}
    assert expected[f"{DRAFT}.0.up_proj.weight"][1][0] > 96
    found = {
        name: (list(t.shape), bytes(t.reshape(-1).untyped_storage()))
        for name, t in draft_tensors(Shards.open(out.path))
    }
    assert found == {name: tensor[1:] for name, tensor in expected.items()}
    record = json.loads((padded.path / "moeconv-pad.json").read_text())
    assert record["fingerprint"] == out.manifest.source.fingerprint


def scalar(value):
    return "F32", [], struct.pack("<f", value)


@pytest.mark.parametrize("fault", ["another format", "uncalibrated", "an outlier"])
def test_one_that_could_not_be_converted_stays_in_common(source, tmp_path, fault):
    own = [name for name in source.tensors() if name.startswith(DRAFT)]
    if fault == "another format":
        other = Source.make(tmp_path / "other", "fp8_tensor").tensors()
        source.change(dict.fromkeys(own) | {n: t for n, t in other.items() if n.startswith(DRAFT)})
    elif fault == "uncalibrated":
        source.change({name: scalar(0) for name in own if name.endswith("input_scale")})
    else:
        source.change({f"{DRAFT}.0.down_proj.input_scale": scalar(1e12)})
    out = source.shard(allow=["module_mismatch"])
    assert (out.manifest.passed_through, out.manifest.format_version) == ({DRAFT: "draft"}, 1)
    assert f"{DRAFT}.1.up_proj.weight" in common(out)
    assert moeconv.verify(out.path, source=source.path).ok


@pytest.mark.parametrize("commit", released.RELEASES)
def test_releases_refuse_sliced_drafts_and_their_own_still_open(source, tmp_path, commit, capfd):
    release, old = released.unpack(commit, tmp_path / "release"), tmp_path / "old"
    new, options = source.shard(), {"tp": 2, "verify": False}
    with pytest.raises(subprocess.CalledProcessError):
        released.call(release, ("shard", [source.path, old], options), ("verify", [new.path], {}))
    assert "from a newer moeconv" in capfd.readouterr().err
    assert not moeconv.shard(source.path, old, **options).manifest.drafts  # it is still its own
    assert moeconv.verify(old, source=source.path).ok
    assert Source(moeconv.merge(old, tmp_path / "merged").path).tensors() == source.tensors()


def test_a_nodes_bytes_are_those_of_the_files_that_it_reads(tmp_path):
    source = drafting(tmp_path / "source", experts=16)
    out, planned = source.shard(tp=16, ep=16), moeconv.plan(source.path, tp=16, ep=16)
    read = [f"rank-{rank}/layer-000.safetensors" for rank in range(8)]
    read += [name for name in out.manifest.files if not name.startswith(("rank-", "origin/"))]
    assert planned.to_json()["node_bytes"] == sum((out.path / name).stat().st_size for name in read)
