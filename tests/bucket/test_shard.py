"""`shard` from and to a bucket gives what it gives between folders, and fetches each byte once."""

import json
import os
import tempfile
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import pytest
import torch

import moeconv
from moeconv.io import scratch
from moeconv.io.writer import FileWriter
from moeconv.runtime import processes
from moeconv.testing.synthetic import Synthetic
from tests.bucket.objects import contents, upload
from tests.bucket.servers import ACCESS_KEY, SECRET_KEY
from tests.hub.conftest import hub  # noqa: F401 (a fixture)
from tests.outputs import edit_tensors, flip_last_bit, run

LAST = "model-00003-of-00003.safetensors"


def files(place):
    if isinstance(place, str):
        return contents(place)
    return {str(p.relative_to(place)): p.read_bytes() for p in place.rglob("*") if p.is_file()}


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture(autouse=True)
def temporary(server, tmp_path, monkeypatch):
    """After the server has started, which keeps its own data in the usual place."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize("sizes", [{"tp": 4}, {"tp": 4, "ep": 2, "engine": "sglang"}], ids=str)
@pytest.mark.parametrize("ends", ["bucket-bucket", "bucket-folder", "folder-bucket"])
def test_any_mix_gives_the_files_of_folders(source, tmp_path, bucket, temporary, ends, sizes):
    wanted = moeconv.shard(source, tmp_path / "wanted", **sizes)
    start = upload(source, f"{bucket}/model") if ends.startswith("bucket") else source
    end = f"{bucket}/out" if ends.endswith("bucket") else tmp_path / "out"
    result = moeconv.shard(start, end, **sizes)
    assert files(end) == files(wanted.path)
    assert result.report.methods == wanted.report.methods and result.report.ok
    assert result.bytes_written == wanted.bytes_written
    assert str(end) in result.serve_command
    assert not [*temporary.glob("moeconv*/*")]


@pytest.mark.parametrize(
    ("format", "model_type"),
    [("mxfp4", "gpt_oss"), ("nvfp4", "llama4"), ("fp8_block", "qwen3_moe")],
)
def test_stacks_biases_and_float_scales(tmp_path, bucket, format, model_type):
    source = Synthetic(format, 4, 512, 256, model_type=model_type).write(tmp_path / "model")
    moeconv.shard(upload(source, f"{bucket}/model"), f"{bucket}/out", ep=2, ranks=1)
    wanted = files(moeconv.shard(source, tmp_path / "out", ep=2, ranks=1).path)
    del wanted["rank-1/.moeconv-rank.json"]  # a bucket joins its ranks in the manifest
    assert files(f"{bucket}/out") == wanted


@pytest.mark.parametrize("server", ["minio", "azurite"], indirect=True)
def test_a_link_that_often_fails_gives_the_same_files(source, tmp_path, bucket, relay, monkeypatch):
    upload(source, f"{bucket}/model")
    monkeypatch.setenv("MOECONV_BUCKET_TIMEOUT", "10")
    faults = cycle([*[None] * 6, "503", *[None] * 6, "reset"])
    relay.hook = lambda request: next(faults) if request.method in ("GET", "PUT") else None
    moeconv.shard(f"{bucket}/model", f"{bucket}/out", ep=2, verify=False)
    relay.hook = lambda request: None
    wanted = moeconv.shard(source, tmp_path / "wanted", ep=2, verify=False).path
    assert files(f"{bucket}/out") == files(wanted)


def test_the_hub_to_a_bucket(source, tmp_path, bucket, hub):  # noqa: F811
    hub.add("team/model", source)
    wanted = moeconv.shard("team/model", tmp_path / "wanted", ep=2).path
    moeconv.shard("team/model", f"{bucket}/out", ep=2)
    assert files(f"{bucket}/out") == files(wanted)
    assert moeconv.shard("team/model", f"{bucket}/out", ep=2).bytes_written == 0


def test_a_failure_in_a_worker_process_leaves_no_scratch(source, bucket, temporary, monkeypatch):
    monkeypatch.setattr(processes, "_LEAST_BYTES", 0)
    DAMAGE["a NaN scale"](source)
    with pytest.raises(moeconv.Refusal, match="holds NaN"):
        moeconv.shard(upload(source, f"{bucket}/model"), f"{bucket}/out", workers=3, verify=False)
    assert not [*temporary.glob("moeconv*/*")] and not contents(f"{bucket}/out", hidden=True)


def test_worker_processes_fetch_and_send(source, tmp_path, bucket, monkeypatch):
    wanted = moeconv.shard(source, tmp_path / "wanted", ep=2, verify=False).path
    monkeypatch.setattr(processes, "_LEAST_BYTES", 0)
    moeconv.shard(upload(source, f"{bucket}/model"), f"{bucket}/out", ep=2, workers=3, verify=False)
    assert files(f"{bucket}/out") == files(wanted)


@pytest.mark.parametrize("sizes", [{"tp": 4}, {"ep": 2}], ids=str)
def test_the_source_is_fetched_once_in_few_requests(tmp_path, bucket, relay, sizes):
    source = Synthetic("nvfp4", 32, 512, 256, layers=4).write(tmp_path / "model")
    moeconv.shard(upload(source, f"{bucket}/model"), f"{bucket}/out", **sizes)
    assert relay.fetched("/model/") < 1.06 * size(source)
    assert len(relay.matching("GET", "/model/")) < 100  # of 1,540 tensors
    assert relay.stored("/out/") < 1.01 * sum(map(len, files(f"{bucket}/out").values()))


def test_nodes_fetch_only_their_experts_and_share_no_disk(tmp_path, bucket, relay):
    source = Synthetic("nvfp4", 16, 1024, 512).write(tmp_path / "model")
    wanted = moeconv.shard(source, tmp_path / "wanted", ep=4, verify=False).path
    upload(source, f"{bucket}/model")
    for ranks in ("2", "0-1", "3"):
        relay.requests.clear()
        moeconv.shard(f"{bucket}/model", f"{bucket}/out", ep=4, ranks=ranks, verify=False)
        assert relay.fetched("/model/") < (0.53 if "-" in ranks else 0.28) * size(source)
        assert not relay.fetched("/out/rank")
    assert files(f"{bucket}/out") == files(wanted)


def test_a_small_disk_is_enough_whatever_the_layers(
    tmp_path, bucket, relay, temporary, monkeypatch
):
    def used():
        total = 0
        for path in (Path(top, name) for top, _, names in os.walk(temporary) for name in names):
            with suppress(FileNotFoundError):
                total += path.stat().st_blocks * 512
        return total

    source = Synthetic("nvfp4", 4, 512, 256, layers=20).write(tmp_path / "model")
    disk, seen = size(source) // 4, []
    upload(source, f"{bucket}/model")
    monkeypatch.setattr(scratch, "free_bytes", lambda _: disk - used())
    relay.hook = lambda request: seen.append(used())
    moeconv.shard(f"{bucket}/model", f"{bucket}/out", tp=2, workers=16, verify=False)
    assert disk // 5 < max(seen) <= disk

    before, disk = files(f"{bucket}/out"), size(source) // 20
    with pytest.raises(moeconv.Unavailable, match="TMPDIR") as caught:
        moeconv.shard(f"{bucket}/model", f"{bucket}/out", tp=4, overwrite=True)
    assert caught.value.code == "no_space" and files(f"{bucket}/out") == before


@pytest.mark.parametrize("sizes", [{"tp": 4}, {"ep": 2}], ids=str)
def test_shards_in_a_bucket_are_resharded(source, tmp_path, bucket, relay, sizes):
    first = moeconv.shard(source, tmp_path / "first", tp=2, verify=False).path
    wanted = moeconv.shard(first, tmp_path / "wanted", **sizes).path
    moeconv.shard(upload(first, f"{bucket}/first"), f"{bucket}/out", **sizes)
    whole = [r for r in relay.matching("GET", "/first/rank") if r.sent > 2**19]
    assert sum(r.sent for r in whole) <= size(first)
    assert files(f"{bucket}/out") == files(wanted)


def test_damaged_shards_in_a_bucket_are_not_resharded(source, tmp_path, bucket):
    first = moeconv.shard(source, tmp_path / "first", tp=2, verify=False).path
    flip_last_bit(max(first.glob("rank-1/*")), back=99_999)
    with pytest.raises(moeconv.CheckFailed, match="rank-1.*does not match its checksum"):
        moeconv.shard(upload(first, f"{bucket}/first"), f"{bucket}/out", tp=4)
    assert not contents(f"{bucket}/out", hidden=True)


def hole(source):
    with open(source / LAST, "r+b") as file:
        file.seek(-50_000, os.SEEK_END)
        file.write(bytes(20_000))


def in_tensors(ending, change):
    def edit(tensors):
        for name in tensors:
            if name.endswith(ending):
                change(tensors[name])

    return lambda source: edit_tensors(source / LAST, edit)


def zeroed_embedding(source):
    (source / "model.safetensors.index.json").unlink()
    table = {"model.embed_tokens.weight": torch.zeros(256, 256)}
    edit_tensors(source / LAST, lambda tensors: tensors.update(table))


DAMAGE = {
    "a hole": hole,
    "a zeroed embedding": zeroed_embedding,
    "zero scales": in_tensors(
        "3.down_proj.weight_scale", lambda t: t.view(torch.uint8)[:9].zero_()
    ),
    "a zero global scale": in_tensors("3.down_proj.weight_scale_2", lambda t: t.zero_()),
    "huge scales": in_tensors("down_proj.weight_scale_2", lambda t: t.fill_(100)),
    "a NaN scale": in_tensors(
        "7.up_proj.weight_scale", lambda t: t.view(torch.uint8)[-1].fill_(127)
    ),
    "a NaN router": in_tensors("gate.weight", lambda t: t[0].fill_(torch.nan)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_every_guard_stops_the_run_as_it_does_for_a_folder(source, tmp_path, bucket, damage):
    DAMAGE[damage](source)
    errors = []
    for ends in ((source, tmp_path / "out"), (upload(source, f"{bucket}/model"), f"{bucket}/out")):
        with pytest.raises(moeconv.Refusal) as caught:
            moeconv.shard(*ends, tp=2)
        errors.append(caught.value.problem)
    assert errors[0] == errors[1]
    assert not contents(f"{bucket}/out", hidden=True)


def test_what_is_let_through_is_recorded_and_not_forgotten(source, tmp_path, bucket, relay):
    hole(source)
    ends, options = (upload(source, f"{bucket}/model"), f"{bucket}/out"), {"verify": False}
    relay.fail("503", "PUT", "moeconv.json", times=99)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(moeconv.Unavailable):
        patch.setenv("MOECONV_BUCKET_TIMEOUT", "0.3")
        moeconv.shard(*ends, allow=["zero_run"], **options)
    relay.hook = lambda request: None
    with pytest.raises(moeconv.Refusal, match="zero bytes in a row"):
        moeconv.shard(*ends, **options)
    assert moeconv.shard(*ends, allow=["zero_run"], **options).bytes_written < 10_000
    wanted = moeconv.shard(source, tmp_path / "out", allow=["zero_run"], **options)
    assert files(ends[1]) == files(wanted.path) and wanted.manifest.allowed == ["zero_run"]


def test_the_sample_catches_a_faulty_writer(source, bucket, monkeypatch):
    def wrong(writer, section, data):
        append(writer, section, memoryview(bytes(data)[::-1]) if "gemm2" in section else data)

    append = FileWriter.append_bytes
    monkeypatch.setattr(FileWriter, "append_bytes", wrong)
    with pytest.raises(moeconv.CheckFailed, match="differs from what the source gives"):
        moeconv.shard(upload(source, f"{bucket}/model"), f"{bucket}/out", tp=2)
    assert not contents(f"{bucket}/out", hidden=True)


def test_the_command_names_the_bucket_and_no_credential(source, bucket):
    model, out = upload(source, f"{bucket}/model"), f"{bucket}/out"
    done = run("shard", model, "-o", f"{out}/", "--no-verify", "--json")
    result = json.loads(done.stdout)
    assert result["output"] == out and out in result["serve_command"]
    everything = done.stdout + done.stderr + str(contents(out, hidden=True))
    assert SECRET_KEY not in everything and ACCESS_KEY not in everything
