"""The commands that read a bucket, and those that write a checkpoint to one."""

import shutil

import pytest

import moeconv
from moeconv.errors import CheckFailed, Refusal, Unavailable
from moeconv.io.header import read_entries
from moeconv.stores.store import Folder
from moeconv.testing.synthetic import Synthetic
from tests.bucket import objects
from tests.bucket.models import files
from tests.hub.conftest import hub  # noqa: F401 (a fixture)

FIRST = "model-00001-of-00002.safetensors"


@pytest.fixture
def put(server, relay):
    return lambda folder: objects.upload(folder, server.new_prefix())


def spoilt(folder, tensor, fill):
    """The first file's bytes, with the whole of one tensor overwritten."""
    entry = next(e for e in read_entries(Folder(folder), FIRST) if e.name.endswith(tensor))
    data = bytearray((folder / FIRST).read_bytes())
    data[entry.offset : entry.offset + entry.nbytes] = fill * entry.nbytes
    return bytes(data)


def test_plan_and_inspect_read_only_headers(made, put, relay):
    source, shards = put(made / "model"), put(made / "shards")
    plans = [moeconv.plan(place, tp=2).to_json()["layers"] for place in (source, made / "model")]
    assert plans[0] == plans[1] and moeconv.inspect(source).to_json()["kind"] == "checkpoint"
    assert shards in moeconv.inspect(shards).serve_command
    weights = sum(path.stat().st_size for path in (made / "model").glob("*.safetensors"))
    assert 0 < relay.fetched("safetensors") < weights / 5


def test_verify_reads_only_a_share_and_notices_another_source(made, put, relay):
    source, shards = put(made / "model"), put(made / "shards")
    assert moeconv.verify(shards, ranks=1).ranks == [1]
    assert relay.fetched("rank-1/") and not relay.fetched("rank-0/")
    assert moeconv.verify(shards, source, record=True).methods[1:] == ["bytes", "reference"]
    assert ("bytes", "all") in {
        (r.method, r.scope) for r in moeconv.inspect(shards).manifest.verification
    }
    objects.put(source, FIRST, spoilt(made / "model", "2.down_proj.weight", b"\x11"))
    with pytest.raises(CheckFailed) as raised:
        moeconv.verify(shards, source)
    assert ("bytes", 2) in {(each.method, each.expert) for each in raised.value.report.failures}


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4"])
def test_verify_reads_a_source_in_a_bucket_by_name_too(put, tmp_path, out, monkeypatch, model_type):
    model = Synthetic("nvfp4", 4, 256, 256, 1, model_type).write(tmp_path / "model")
    moeconv.shard(model, out, tp=1, workers=1, verify=False)
    moeconv.verify(out, source := put(model))
    monkeypatch.setattr("moeconv.checks.by_name._agrees", lambda named, *_: not named.ndim)
    with pytest.raises(CheckFailed, match="as the safetensors library"):
        moeconv.verify(out, source)


@pytest.mark.parametrize(
    ("tensor", "code"), [("1.up_proj.weight", "zero_run"), ("1.up_proj.weight_scale", "zero_scale")]
)
def test_a_damaged_source_in_a_bucket_is_refused_by_pad(made, put, out, tensor, code):
    objects.put(source := put(made / "model"), FIRST, spoilt(made / "model", tensor, b"\0"))
    with pytest.raises(Refusal) as raised:
        moeconv.pad(source, out, tp=8)
    assert raised.value.code == code


def test_merge_gives_the_source_from_and_to_a_bucket(made, put, bucket, relay, out):
    shards = put(made / "shards")
    moeconv.merge(shards, out)
    assert moeconv.merge(shards, bucket).path == bucket
    assert objects.contents(bucket, hidden=True) == files(out) == files(made / "model")
    assert [r.path for r in relay.matching("PUT") if "/." not in r.path][-1].endswith("config.json")
    assert moeconv.merge(shards, bucket).bytes_written == 0
    with pytest.raises(CheckFailed, match="not what these shards give"):
        moeconv.merge(made / "other-shards", bucket)


def test_a_merge_that_was_cut_off_is_unfinished_and_resumes(made, bucket, relay, monkeypatch):
    monkeypatch.setenv("MOECONV_BUCKET_TIMEOUT", "0.3")
    last = f"{bucket.rpartition('/')[2]}/config.json"
    relay.fail("503", "PUT", last, times=1000)
    with pytest.raises(Unavailable, match="503"):
        moeconv.merge(made / "shards", bucket)
    with pytest.raises(Refusal, match="unfinished"):
        moeconv.plan(bucket)
    monkeypatch.delenv("MOECONV_BUCKET_TIMEOUT")
    relay.hook, relay.requests = lambda _: None, []
    moeconv.merge(made / "shards", bucket)
    assert relay.stored("safetensors") == 0 and objects.contents(bucket) == files(made / "model")


def test_pad_writes_to_a_bucket_what_it_writes_to_a_folder(made, put, bucket, out):
    source = put(made / "model")
    assert moeconv.pad(source, bucket, tp=8).padded_intermediate > 256
    moeconv.pad(made / "model", out, tp=8)
    assert objects.contents(bucket, hidden=True) == files(out)
    assert moeconv.verify(bucket, source).methods == ["checksums", "bytes"]
    assert moeconv.pad(source, bucket, tp=8).bytes_written == 0
    with pytest.raises(Refusal, match="another source"):
        moeconv.pad(made / "other-model", bucket, tp=8)


def test_shards_pass_between_the_hub_and_a_bucket(made, put, bucket, hub, tmp_path):  # noqa: F811
    moeconv.push(put(made / "shards"), "me/shards")
    moeconv.pull("me/shards", bucket)
    assert objects.contents(bucket) == files(made / "shards")
    assert not [*tmp_path.rglob("layer*.safetensors")]
    damaged = shutil.copytree(made / "shards", tmp_path / "damaged")
    file = next(damaged.glob("rank-1/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(CheckFailed, match=file.name):
        moeconv.push(put(damaged), "me/damaged")
