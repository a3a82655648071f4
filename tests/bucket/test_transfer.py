import shutil
import subprocess
import sys
import threading

import pytest

import moeconv
from moeconv.errors import CheckFailed, Refusal
from moeconv.shards.reading import Shards
from tests.bucket import objects
from tests.bucket.models import LARGE, files

both = pytest.mark.parametrize("server", ["minio", "azurite"], indirect=True)


@both
def test_shards_go_in_and_come_out_as_they_are(made, bucket, relay, out):
    assert moeconv.push(made / "shards", bucket).url == bucket
    written = [r.path for r in relay.matching("PUT") if "/." not in r.path]
    assert written[-1].endswith("/moeconv.json")
    assert objects.contents(bucket) == files(made / "shards")
    moeconv.pull(bucket, out)
    assert files(out) == files(made / "shards")
    relay.requests.clear()
    moeconv.push(made / "shards", bucket)
    assert relay.stored("safetensors") == relay.fetched("safetensors") == 0


def test_ranks_from_several_nodes_join_and_a_plain_copy_is_an_output(made, bucket, server, out):
    first = objects.upload(made / "shards", server.new_prefix())
    nodes = [
        threading.Thread(target=moeconv.pull, args=(first, bucket), kwargs={"ranks": rank})
        for rank in (0, 1)
    ]
    for node in nodes:
        node.start()
    for node in nodes:
        node.join()
    assert moeconv.verify(objects.download(bucket, out)).ranks == [0, 1]
    assert not [name for name in objects.contents(bucket, hidden=True) if "upload" in name]


def test_a_killed_copy_resumes_and_leaves_no_open_upload(made, bucket, relay):
    program = f"import moeconv; moeconv.push({str(made / 'shards')!r}, {bucket!r}, workers=1)"
    process = subprocess.Popen([sys.executable, "-c", program])

    def kill(request):
        if request.method == "POST" and "uploadId" in request.query:
            process.kill()
            return "reset"

    relay.hook = kill
    assert process.wait() == -9 and objects.open_uploads(bucket) == [LARGE]
    assert (sent := set(objects.contents(bucket))) and "moeconv.json" not in sent
    with pytest.raises(Refusal, match="unfinished"):
        moeconv.verify(bucket)
    with pytest.raises(Refusal, match="other unfinished"):
        moeconv.push(made / "other-shards", bucket)
    relay.hook, relay.requests = lambda _: None, []
    moeconv.push(made / "shards", bucket)
    assert not {r.path.split("/", 3)[3] for r in relay.matching("PUT")} & sent
    assert objects.contents(bucket) == files(made / "shards")
    assert objects.open_uploads(bucket) == []


@pytest.mark.parametrize("held_up", ["uploadId", "rank-1/", "moeconv.json"])
def test_a_writer_that_is_overtaken_stops_and_spoils_nothing(made, bucket, relay, held_up):
    """Its last request for a file waits, while another writer replaces the output."""
    method = "POST" if held_up == "uploadId" else "PUT"

    def overtake(request):
        named = held_up in request.path + request.query and "/." not in request.path
        if request.method == method and named:
            relay.hook = lambda _: None
            moeconv.push(made / "other-shards", bucket, overwrite=True)

    relay.hook = overtake
    with pytest.raises(Refusal, match="Another run"):
        moeconv.push(made / "shards", bucket, workers=1)
    assert objects.contents(bucket) == files(made / "other-shards")


def test_a_reader_never_gets_half_of_each_output(made, bucket, relay):
    moeconv.push(made / "shards", bucket)
    early = Shards.open(bucket)
    with pytest.raises(Refusal, match="holds other shards"):
        moeconv.push(made / "other-shards", bucket)
    seen = []

    def look(request):
        if request.method in ("PUT", "DELETE", "POST") and "/.moeconv" not in request.path:
            seen.append("moeconv.json" in objects.contents(bucket))

    relay.hook = look
    moeconv.push(made / "other-shards", bucket, overwrite=True, workers=1)
    assert not any(seen[2:]) and objects.contents(bucket) == files(made / "other-shards")
    with pytest.raises(Refusal, match="was replaced"):
        early.check(early.manifest.files)


def test_a_damaged_file_is_never_sent_and_one_that_is_there_is_mended(made, bucket, out):
    name = next(name for name in files(made / "shards") if name.startswith("rank-1"))
    damaged = files(shutil.copytree(made / "shards", out))[name][:-4] + b"oops"
    (out / name).write_bytes(damaged)
    with pytest.raises(CheckFailed, match=name):
        moeconv.push(out, bucket)
    assert not {name, "moeconv.json"} & set(objects.contents(bucket))
    moeconv.push(made / "shards", bucket)
    objects.put(bucket, name, damaged)
    for command in (lambda: moeconv.verify(bucket), lambda: moeconv.push(made / "shards", bucket)):
        with pytest.raises(CheckFailed, match=name):
            command()
    moeconv.push(made / "shards", bucket, overwrite=True)
    assert objects.contents(bucket) == files(made / "shards")


def test_what_others_wrote_is_never_replaced(made, bucket):
    objects.upload(made / "model", bucket)
    with pytest.raises(Refusal, match="did not write"):
        moeconv.push(made / "shards", bucket, overwrite=True)
    assert objects.contents(bucket, hidden=True) == files(made / "model")


def test_new_small_files_replace_the_old_and_other_ranks_stay(made, bucket, relay, tmp_path, out):
    moeconv.push(made / "shards", bucket)
    (shutil.copytree(made / "model", tmp_path / "edited") / LARGE).write_text("{}")
    moeconv.shard(tmp_path / "edited", out, tp=2, ranks=0, workers=1, verify=False)
    with pytest.raises(Refusal, match="holds other shards"):
        moeconv.push(out, bucket)
    relay.requests.clear()
    moeconv.push(out, bucket, overwrite=True)
    assert not [r for r in relay.matching("PUT") if r.path.endswith(".safetensors")]
    assert moeconv.verify(bucket).ranks == [0, 1] and objects.contents(bucket)[LARGE] == b"{}"
