"""What a folder promises of kills, reruns and other writers holds for `shard` in a bucket."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.bucket.objects import contents, open_uploads, put, upload
from tests.bucket.test_shard import LAST, files, temporary  # noqa: F401 (a fixture)
from tests.outputs import COMMAND, edit_json, flip_last_bit

FIRST = "model-00001-of-00003.safetensors"

shard = partial(moeconv.shard, tp=2, verify=False)


@pytest.fixture
def ends(source, bucket):
    return upload(source, f"{bucket}/model"), f"{bucket}/out"


def weights_sent(relay):
    """A copy on the server's side has no body."""
    puts = relay.matching("PUT", "/rank-")
    return {r.path for r in puts if r.path.endswith(".safetensors") and r.received}


def stop_at_the_manifest(relay, *ends, **options):
    relay.fail("503", "PUT", "moeconv.json", times=99)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(moeconv.Unavailable):
        patch.setenv("MOECONV_BUCKET_TIMEOUT", "0.3")
        shard(*ends, **options)
    relay.hook, relay.requests[:] = lambda request: None, []


def test_a_killed_run_resumes_and_leaves_nothing_behind(tmp_path, bucket, relay, temporary):  # noqa: F811
    source = Synthetic("nvfp4", 16, 1024, 704, layers=3).write(tmp_path / "model")
    model, out = upload(source, f"{bucket}/model"), f"{bucket}/out"
    wanted = moeconv.shard(source, tmp_path / "wanted", ep=2, verify=False).path
    last = max(wanted.glob("rank-0/*")).name
    marked = threading.Semaphore(0)

    def kill_in_the_last_layer(request):
        if request.path.endswith(".sent") and "rank-" in request.path:
            marked.release()
        if request.path.endswith(last) and "partNumber" in request.query:
            if request.path.endswith(f"rank-0/{last}") and "partNumber=1&" in f"{request.query}&":
                assert all(marked.acquire(timeout=60) for _ in range(4))
                process.kill()
            return "stall"
        return None

    relay.hook = kill_in_the_last_layer
    process = subprocess.Popen([*COMMAND, "shard", model, "-o", out, "--ep=2", "--no-verify"])
    assert process.wait() == -9
    assert open_uploads(out) and "moeconv.json" not in files(out)
    assert [*temporary.glob("moeconv*/*/*/files/*")]

    relay.hook, relay.requests[:] = lambda request: None, []
    moeconv.shard(model, out, ep=2, verify=False)
    assert {path.rpartition("/")[2] for path in weights_sent(relay)} == {last}
    assert relay.fetched(FIRST) < 0.02 * (source / FIRST).stat().st_size
    assert files(out) == files(wanted)
    assert not open_uploads(out) and not [*temporary.glob("moeconv*/*")]
    assert len(contents(out, hidden=True)) == len(files(out)) + 1  # the memo


@pytest.mark.parametrize("from_bucket", [True, False])
def test_finished_files_of_a_source_that_changed_are_never_kept(
    source, tmp_path, ends, relay, from_bucket
):
    model, out = ends if from_bucket else (source, ends[1])
    stop_at_the_manifest(relay, model, out)
    flip_last_bit(source / LAST)
    upload(source, ends[0])
    with pytest.raises(moeconv.Refusal, match=f"has changed in {LAST}"):
        shard(model, out)
    shard(model, out, overwrite=True)
    assert files(out) == files(shard(source, tmp_path / "wanted").path)


def test_the_same_source_elsewhere_resumes_without_sending(source, tmp_path, bucket, ends, relay):
    stop_at_the_manifest(relay, *ends, ep=2)
    shard(upload(source, f"{bucket}/copy"), ends[1], ep=2)
    assert not weights_sent(relay)
    assert files(ends[1]) == files(shard(source, tmp_path / "wanted", ep=2).path)


@pytest.mark.parametrize("moment", ["/out/.moeconv-upload.json", "/out/tokenizer.json"])
def test_an_object_that_is_replaced_mid_run_is_noticed(source, ends, relay, moment):
    """Before its weights are fetched, and after."""

    def replace(request):
        if request.method == "PUT" and request.path.endswith(moment):
            put(ends[0], LAST, (source / LAST).read_bytes())

    flip_last_bit(source / LAST)
    relay.hook = replace
    with pytest.raises(moeconv.Refusal, match=LAST) as caught:
        shard(*ends)
    assert caught.value.code == "source_changed" and "moeconv.json" not in files(ends[1])


@pytest.mark.parametrize("to_bucket", [True, False])
def test_a_rerun_fetches_no_weights_and_writes_nothing(source, tmp_path, ends, relay, to_bucket):
    model, out = ends if to_bucket else (ends[0], tmp_path / "out")
    first = shard(model, out, ep=2)
    relay.requests.clear()
    again = shard(model, out, ep=2)
    assert (again.manifest, again.bytes_written) == (first.manifest, 0)
    assert {request.method for request in relay.requests} == {"GET"}
    assert relay.fetched(".safetensors") < 0.1 * 3 * (source / LAST).stat().st_size

    flip_last_bit(source / LAST)
    upload(source, model)
    with pytest.raises(moeconv.Refusal, match=f"has changed in {LAST}"):
        shard(model, out, ep=2)


def test_a_rerun_notices_a_replaced_file_of_the_output(ends):
    name = max(shard(*ends).manifest.files)
    put(ends[1], name, files(ends[1])[name][::-1])
    with pytest.raises(moeconv.CheckFailed, match=name):
        shard(*ends)


def test_a_rerun_refreshes_small_files_and_records_a_check(source, tmp_path, ends, relay):
    (source / "notes.txt").write_text("Soon gone")
    shard(source, ends[1])
    (source / "notes.txt").unlink()
    (source / "tokenizer.json").write_text('{"new": 1}')
    edit_json(source / "config.json", lambda config: config.update(rope_theta=5))
    relay.requests.clear()
    result = shard(source, ends[1], verify=True)
    assert {"tokenizer.json", "config.json", "notes.txt"} <= set(result.refreshed)
    assert not weights_sent(relay) and not relay.matching("DELETE", "/moeconv.json")
    assert files(ends[1]) == files(shard(source, tmp_path / "wanted", verify=True).path)


def test_overwrite_never_shows_half_of_each(source, tmp_path, ends, relay):
    shard(*ends, tp=4)
    with pytest.raises(moeconv.Refusal, match="--overwrite"):
        shard(*ends)
    relay.requests.clear()
    shard(*ends, overwrite=True)
    writes = [r for r in relay.requests if r.method != "GET" and ".moeconv" not in r.path]
    manifests = [n for n, request in enumerate(writes) if request.path.endswith("/moeconv.json")]
    assert manifests == [0, len(writes) - 1]  # between those, no reader takes it for an output
    assert files(ends[1]) == files(shard(source, tmp_path / "wanted").path)


def test_a_killed_overwrite_resumes(source, tmp_path, ends, relay):
    shard(*ends, tp=4)
    stop_at_the_manifest(relay, *ends, overwrite=True)
    shard(*ends, overwrite=True)
    assert not weights_sent(relay)
    assert files(ends[1]) == files(shard(source, tmp_path / "wanted").path)


def in_step(relay, *calls):
    """All have looked at the output before any writes there. Gives their errors."""
    together = threading.Barrier(len(calls), timeout=60)
    first = iter([together.wait] * len(calls))

    def wait(request):
        if request.method == "PUT" and request.path.endswith("upload.json"):
            next(first, lambda: None)()

    relay.hook = wait
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.exception() for future in [*map(pool.submit, calls)]]


def test_nodes_write_their_ranks_at_once(source, tmp_path, ends, relay):
    nodes = [partial(shard, *ends, tp=5, ep=5, ranks=ranks) for ranks in ("0-1", "2,4", "3")]
    assert in_step(relay, *nodes) == [None] * 3
    assert files(ends[1]) == files(shard(source, tmp_path / "wanted", tp=5, ep=5).path)


def test_two_writers_of_sources_that_differ_in_a_bit_cannot_mix(source, bucket, ends, relay):
    flip_last_bit(source / LAST)
    models, out = (ends[0], upload(source, f"{bucket}/other")), ends[1]
    errors = in_step(relay, *(partial(shard, model, out) for model in models))
    assert any(errors)
    assert all(error.code in ("other_conversion", "output_locked") for error in errors if error)
    for model, error in zip(models, errors, strict=True):
        assert error or moeconv.verify(out, model, methods=["checksums", "bytes"]).ok


@pytest.mark.parametrize("command", ["shard", "verify"])
def test_a_run_for_one_rank_hides_no_damage_to_another(source, tmp_path, bucket, command):
    name, sound = "rank-0/layer-000.safetensors", shard(source, tmp_path / "sound").path
    shard(source, bucket, ranks=0 if command == "shard" else None)
    put(bucket, name, files(bucket)[name][::-1])
    if command == "shard":
        with suppress(moeconv.CheckFailed):
            shard(source, bucket, ranks=1)
    else:
        moeconv.verify(bucket, ranks=1, record=True)
    for again in (partial(shard, source, bucket), partial(moeconv.push, sound, bucket)):
        with pytest.raises(moeconv.CheckFailed, match=name):
            again()


def test_ranks_are_added_to_a_part_whose_config_was_refreshed(source, tmp_path, bucket):
    shard(source, bucket, ranks=0)
    edit_json(source / "config.json", lambda config: config.update(rope_theta=5))
    assert "config.json" in shard(source, bucket, ranks=0).refreshed
    shard(source, bucket, ranks=1)
    assert files(bucket) == files(shard(source, tmp_path / "wanted").path)


@pytest.mark.parametrize("command", ["verify", "shard", "overwrite", "push"])
def test_nodes_folders_that_were_copied_together_are_one_output(source, tmp_path, bucket, command):
    for rank in (0, 1):
        upload(shard(source, tmp_path / f"node-{rank}", ranks=rank).path, bucket)
    wanted = shard(source, tmp_path / "wanted", tp=1 if command == "overwrite" else 2).path
    if command == "verify":
        for place in (bucket, wanted):
            moeconv.verify(place, record=True)
    elif command == "push":
        moeconv.push(wanted, bucket)
    elif command == "shard":
        assert shard(source, bucket).bytes_written == 0
    else:
        shard(source, bucket, tp=1, overwrite=True)
    assert moeconv.inspect(bucket).manifest == moeconv.inspect(wanted).manifest
    assert moeconv.verify(bucket).ok and files(bucket).keys() >= files(wanted).keys()
    assert any(name.startswith("rank-1/") for name in files(bucket)) == (command != "overwrite")
