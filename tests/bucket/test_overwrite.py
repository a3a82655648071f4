"""`--overwrite` keeps the output in a bucket until the new one is whole and checked."""

import shutil
import subprocess
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

import moeconv
from moeconv.io.writer import FileWriter
from moeconv.stores.bucket import clouds
from tests.bucket import models
from tests.bucket.objects import client, contents, open_uploads, put, upload
from tests.bucket.test_shard import DAMAGE, files, temporary  # noqa: F401 (a fixture)
from tests.bucket.test_shard_again import FIRST, ends, in_step, shard, weights_sent  # noqa: F401
from tests.outputs import COMMAND

# ruff: noqa: F811


def is_tidy(url):
    return contents(url, hidden=True).keys() - contents(url).keys() == {".moeconv-memo"}


def in_place(request, part):
    return request.method == "PUT" and part in request.path and "/.moeconv" not in request.path


def staged(request, part):
    return request.method == "PUT" and "/.moeconv-upload/" in request.path and part in request.path


def killed(relay, when, *arguments):
    def kill(request):
        if when(request):
            process.kill()
            return "reset"
        return None

    relay.hook = kill
    process = subprocess.Popen([*COMMAND, *map(str, arguments), "--overwrite"])
    assert process.wait() == -9
    relay.hook, relay.requests = lambda request: None, []


def cut_off(relay, when, call):
    relay.hook = lambda request: "503" if when(request) else None
    with pytest.MonkeyPatch.context() as patch, pytest.raises(moeconv.Unavailable):
        patch.setenv("MOECONV_BUCKET_TIMEOUT", "0.3")
        call()
    relay.hook, relay.requests = lambda request: None, []


@pytest.mark.parametrize("manifest", ["sound", "unreadable"])
def test_a_damaged_source_leaves_all_as_it_was(source, ends, manifest):
    shard(*ends)
    if manifest == "unreadable":
        put(ends[1], "moeconv.json", b"{")
    before = contents(ends[1], hidden=True)
    DAMAGE["a NaN scale"](source)
    with pytest.raises(moeconv.Refusal, match="holds NaN"):
        shard(upload(source, ends[0]), ends[1], tp=4, overwrite=True)
    assert contents(ends[1], hidden=True) == before


def test_the_sample_judges_the_new_files_before_the_old_go(ends, monkeypatch):
    def wrong(writer, section, data):
        append(writer, section, memoryview(bytes(data)[::-1]) if "gemm2" in section else data)

    shard(*ends)
    before, append = contents(ends[1], hidden=True), FileWriter.append_bytes
    with monkeypatch.context() as patch, pytest.raises(moeconv.CheckFailed, match="differs from"):
        patch.setattr(FileWriter, "append_bytes", wrong)
        shard(*ends, overwrite=True, verify=True)
    assert contents(ends[1], hidden=True) == before
    assert shard(*ends, tp=4, overwrite=True, verify=True).report.ok and is_tidy(ends[1])


@pytest.mark.parametrize("server", ["minio", "azurite"], indirect=True)
def test_kills_before_and_within_the_swap(source, tmp_path, ends, relay):
    command, out = ("shard", ends[0], "-o", ends[1], "--tp=2", "--no-verify"), ends[1]
    shard(*ends, tp=4)
    before = files(out)
    killed(relay, partial(staged, part="tokenizer.json."), *command)
    assert files(out) == before and moeconv.verify(out).ranks == [0, 1, 2, 3]
    assert shard(*ends, tp=4).bytes_written == 0
    with pytest.raises(moeconv.Refusal, match="has begun to replace"):
        moeconv.verify(out, record=True)

    killed(relay, partial(in_place, part="rank-1/"), *command)
    with pytest.raises(moeconv.Refusal, match="unfinished"):
        moeconv.verify(out)

    shard(*ends, overwrite=True)
    assert not weights_sent(relay)
    assert files(out) == files(shard(source, tmp_path / "wanted").path) and is_tidy(out)


@pytest.mark.parametrize(
    ("method", "part"),
    [
        ("DELETE", "/moeconv.json"),
        ("DELETE", "/rank-3/"),
        ("PUT", ".withdrawn"),
        ("DELETE", "/new-"),
    ],
)
def test_a_rerun_ends_a_swap_that_stopped_at_any_step(source, tmp_path, ends, relay, method, part):
    shard(*ends, tp=4)
    before, wanted = files(ends[1]), files(shard(source, tmp_path / "wanted").path)
    again = partial(shard, *ends, overwrite=True)
    cut_off(relay, lambda request: request.method == method and part in request.path, again)
    assert (now := files(ends[1])) in (before, wanted) or "moeconv.json" not in now
    again()
    assert files(ends[1]) == wanted and is_tidy(ends[1])


def test_nodes_replace_an_output_together(source, tmp_path, ends, relay):
    shard(*ends, tp=4)
    nodes = [partial(shard, *ends, ranks=rank, overwrite=True) for rank in (0, 1)]
    assert in_step(relay, *nodes) == [None, None]
    assert files(ends[1]) == files(shard(source, tmp_path / "wanted").path) and is_tidy(ends[1])


def test_ranks_are_added_to_a_part_that_replaced_an_output(source, tmp_path, ends):
    shard(*ends, tp=4)
    shard(*ends, ranks=0, overwrite=True)
    assert moeconv.verify(ends[1]).ranks == [0]
    shard(*ends, ranks=1, verify=True)
    assert moeconv.verify(ends[1], source).ranks == [0, 1] and is_tidy(ends[1])


@pytest.mark.parametrize("old", [True, False], ids=["over an output", "in an empty prefix"])
@pytest.mark.parametrize("sizes", [{}, {"ep": 2}], ids=["tp", "ep"])
def test_a_late_node_keeps_the_ranks_of_an_early_one(source, tmp_path, ends, old, sizes):
    if old:
        shard(*ends, tp=4)
    for rank in 0, 0, 1:
        shard(*ends, ranks=rank, overwrite=True, **sizes)
    wanted = shard(source, tmp_path / "wanted", **sizes).path
    assert files(ends[1]) == files(wanted) and is_tidy(ends[1])


def test_a_node_that_was_killed_joins_one_that_has_finished(source, tmp_path, ends, relay):
    shard(*ends, tp=4)
    command = "shard", ends[0], "-o", ends[1], "--tp=2", "--no-verify", "--ranks=1"
    killed(relay, partial(staged, part="tokenizer.json."), *command)
    for rank in 0, 1:
        shard(*ends, ranks=rank, overwrite=True)
    assert files(ends[1]) == files(shard(source, tmp_path / "wanted").path) and is_tidy(ends[1])


def test_a_late_node_drops_no_rank_if_a_file_is_replaced_as_it_reads(source, ends, relay):
    def replace(request):
        if request.method == "GET" and request.path.endswith("/out/tokenizer.json"):
            relay.hook = lambda request: None
            put(ends[1], "tokenizer.json", b"[]")

    shard(*ends, ranks=0)
    relay.hook = replace
    with pytest.raises(moeconv.Refusal, match="was replaced"):
        shard(*ends, ranks=1, overwrite=True)
    assert any(name.startswith("rank-0/") for name in contents(ends[1]))


@pytest.mark.parametrize("change", ["source", "shard"])
def test_a_part_that_is_stale_or_damaged_is_replaced(source, ends, change):
    shard(*ends, ranks=0)
    if change == "source":
        tensors = load_file(file := source / FIRST)
        tensors[min(name for name in tensors if name.endswith("0.up_proj.weight"))][3, 3] ^= 1
        save_file(tensors, file)
        upload(source, ends[0])
    else:
        name = "rank-0/layer-000.safetensors"
        put(ends[1], name, contents(ends[1])[name][::-1])
    shard(*ends, ranks=1, overwrite=True)
    assert moeconv.verify(ends[1], source).ranks == [1]
    shard(*ends, ranks=0, overwrite=True)
    assert moeconv.verify(ends[1], source).ranks == [0, 1]


def test_a_part_that_replaced_an_output_is_mended(made, bucket):
    moeconv.push(made / "shards", bucket)
    part = upload(made / "other-shards", f"{bucket}-other")
    pull = partial(moeconv.pull, part, bucket, ranks=0, overwrite=True)
    pull()
    for name in ("config.json", "rank-0/layer-000.safetensors"):
        put(bucket, name, contents(bucket)[name][::-1])
    pull()
    assert moeconv.verify(bucket).ranks == [0]


def test_damaged_shards_replace_nothing(made, bucket, out):
    moeconv.push(made / "shards", bucket)
    file = max(shutil.copytree(made / "other-shards", out).glob("rank-1/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(moeconv.CheckFailed, match=file.name):
        moeconv.push(out, bucket, overwrite=True)
    assert contents(bucket) == models.files(made / "shards") and moeconv.verify(bucket).ok
    moeconv.push(made / "shards", bucket, overwrite=True)
    assert contents(bucket) == models.files(made / "shards") and is_tidy(bucket)


def test_ranks_that_a_push_keeps_outlast_a_broken_swap(made, bucket, relay, tmp_path, out):
    moeconv.push(made / "shards", bucket)
    (shutil.copytree(made / "model", tmp_path / "edited") / models.LARGE).write_text("{}")
    shard(tmp_path / "edited", out, ranks=0)
    push = partial(moeconv.push, out, bucket, overwrite=True)
    cut_off(relay, partial(in_place, part=models.LARGE), push)
    push()
    assert moeconv.verify(bucket).ranks == [0, 1] and contents(bucket)[models.LARGE] == b"{}"


def test_a_large_file_is_copied_in_parts(made, bucket, relay, monkeypatch):
    monkeypatch.setattr(clouds, "COPY_PART_BYTES", 5 * 2**20)
    moeconv.push(made / "shards", bucket)
    push = partial(moeconv.push, made / "other-shards", bucket, overwrite=True)
    with monkeypatch.context() as patch:
        patch.setenv("AWS_MAX_ATTEMPTS", "1")
        cut_off(relay, lambda r: in_place(r, models.LARGE) and "partNumber=2" in r.query, push)
    assert open_uploads(bucket) == [models.LARGE]
    push()
    assert [r.received for r in relay.requests if in_place(r, models.LARGE)] == [0, 0]
    assert contents(bucket) == models.files(made / "other-shards") and not open_uploads(bucket)


def test_a_merge_takes_the_place_of_an_unfinished_one_only(made, bucket, relay):
    merge = partial(moeconv.merge, made / "other-shards", bucket)
    cut_off(relay, partial(in_place, part="/config.json"), merge)
    moeconv.merge(made / "shards", bucket)
    with pytest.raises(moeconv.CheckFailed, match="not what these shards give"):
        merge()
    assert contents(bucket, hidden=True) == models.files(made / "model")


def test_a_merge_that_stopped_while_it_tidied_up_is_finished(made, bucket, relay):
    merge = partial(moeconv.merge, made / "shards", bucket)
    cut_off(relay, lambda r: r.method == "DELETE" and r.path.endswith("upload.json"), merge)
    merge()
    assert contents(bucket, hidden=True) == models.files(made / "model")


def edits(url):
    return {name: data for name, data in contents(url).items() if ".edited" in name}


def test_every_edit_of_a_small_file_is_kept_once(source, ends, relay, caplog):
    (source / "vocab.txt").write_text("a")
    shard(upload(source, ends[0]), ends[1])
    client(ends[0]).delete("vocab.txt")
    put(ends[1], "vocab.txt", b"of a file that goes")
    for text in (b"[]", b"second"):  # the first has the size that was written
        put(ends[1], "tokenizer.json", text)
        again = partial(shard, *ends, overwrite=True)
        cut_off(relay, lambda r: r.method == "DELETE" and "/moeconv.json" in r.path, again)
        again()
    assert edits(ends[1]) == {
        "tokenizer.json.edited": b"[]",
        "tokenizer.json.edited-2": b"second",
        "vocab.txt.edited": b"of a file that goes",
    }
    assert contents(ends[1])["tokenizer.json"] == b"{}" and moeconv.verify(ends[1]).ok
    assert f"kept as {ends[1]}/tokenizer.json.edited-2" in caplog.text


def test_nodes_that_replace_an_output_together_keep_an_edit(ends, relay):
    shard(*ends, tp=4)
    put(ends[1], "tokenizer.json", b"mine")
    nodes = [partial(shard, *ends, ranks=rank, overwrite=True) for rank in (0, 1)]
    assert in_step(relay, *nodes) == [None, None]
    assert edits(ends[1]) == {"tokenizer.json.edited": b"mine"}


@pytest.mark.parametrize("shards", ["shards", "other-shards"])
def test_a_push_keeps_an_edit(made, bucket, shards):
    moeconv.push(made / "shards", bucket)
    put(bucket, "config.json", b"mine")
    moeconv.push(made / shards, bucket, overwrite=True)
    assert contents(bucket) == models.files(made / shards) | {"config.json.edited": b"mine"}
