"""What an engine's plugin makes of a Hub id, also when the Hub is down."""

import os
import subprocess
import sys
import time

import pytest
from huggingface_hub import constants, snapshot_download

from moeconv import CheckFailed, Refusal, Unavailable, load_rank
from moeconv.engines.loader.discovery import find_manifest
from moeconv.io import writer
from tests.hub.faults import MODEL, REPO, contents, downloaded, fetch_ranks, flipped
from tests.hub.standin import Reply, error

FILE = "rank-1/layer-000.safetensors"


def answer(hub, status):
    hub.before = lambda request: error(status, "Planted")
    hub.requests.clear()


def test_a_404_means_no_manifest(hub, source, shards):
    hub.add(MODEL, source)
    commit = hub.add(REPO, shards, branch="tp4")
    for location, revision in ((MODEL, None), (MODEL, "absent"), ("no/such", None), (REPO, None)):
        assert find_manifest(location, revision) is None
    assert find_manifest(REPO, "tp4").parent.name == commit


@pytest.mark.parametrize(
    ("status", "kind"),
    [(401, Refusal), (403, Refusal), *((s, Unavailable) for s in (408, 429, 500, 501, 503))],
)
def test_no_other_answer_does(hub, shards, waits, status, kind):
    hub.add(REPO, shards)
    answer(hub, status)
    with pytest.raises(kind, match=str(status)):
        find_manifest(REPO, None)


def test_nor_does_a_private_repository_a_login_page_or_no_answer(hub, shards, waits, monkeypatch):
    hub.add(REPO, shards)
    monkeypatch.setenv("HF_TOKEN", "")
    with pytest.raises(Refusal, match="If it is private"):
        find_manifest(REPO, None)
    hub.before = lambda request: Reply(200, b"<html>Log in</html>")
    with pytest.raises(Unavailable, match="not the Hub's"):
        find_manifest(REPO, None)
    hub.__exit__()
    with pytest.raises(Unavailable, match="could not be reached"):
        find_manifest(REPO, None)


def test_a_passing_error_is_waited_out(hub, shards, waits):
    commit, faults = hub.add(REPO, shards), [error(503, "Busy")]
    hub.before = lambda request: faults.pop() if faults else None
    assert find_manifest(REPO, None).parent.name == commit and waits == [1]


@pytest.mark.parametrize("location", ["s3://bucket/model", "/no/such/folder", "gpt2", "a/b:Q4_K"])
def test_the_hub_is_not_asked_about_what_cannot_be_shards_on_it(hub, location):
    assert find_manifest(location, None) is None and not hub.requests


def test_nor_about_a_model_from_modelscope(hub, monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert find_manifest(MODEL, None) is None and not hub.requests


@pytest.mark.parametrize("status", [403, 503])
def test_a_cached_checkpoint_still_starts_without_the_hub(
    hub, source, waits, caplog, monkeypatch, status
):
    commit = hub.add(MODEL, source)
    snapshot_download(MODEL)
    answer(hub, status)
    assert find_manifest(MODEL, commit) is None and not hub.requests
    assert find_manifest(MODEL, None) is None and not waits
    assert "taken for the checkpoint that the Hub cache holds" in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_manifest(MODEL, None) is None and len(hub.requests) == 1


def test_a_cached_config_alone_is_no_evidence(hub, shards, waits):
    commit = hub.add(REPO, shards)
    snapshot_download(REPO, allow_patterns=["config.json", "common/*"])
    answer(hub, 503)
    for revision in (None, commit):
        with pytest.raises(Unavailable, match="answered 503"):
            find_manifest(REPO, revision)


def test_a_pinned_commit_restarts_with_no_request(hub, shards, waits):
    commit = hub.add(REPO, shards)
    folder = fetch_ranks(REPO, [1], commit)
    answer(hub, 503)
    assert find_manifest(REPO, commit).parent == fetch_ranks(REPO, [1], commit) == folder
    assert not hub.requests
    with pytest.raises(Unavailable, match=r"rank-2/.* is missing\. The Hub answered 503"):
        fetch_ranks(REPO, [2], commit)


def test_a_branch_is_not_assumed_to_be_where_it_was(hub, shards, waits):
    commit = hub.add(REPO, shards)
    folder = fetch_ranks(REPO, [1])
    answer(hub, 503)
    with pytest.raises(Unavailable, match=f"give --revision {commit}"):
        find_manifest(REPO, None)
    assert find_manifest(REPO, commit).parent == folder


@pytest.mark.parametrize("name", [FILE, "moeconv.json"])
def test_a_damaged_cache_is_never_served_and_is_mended_by_the_hub(hub, shards, waits, name):
    commit = hub.add(REPO, shards)
    folder = fetch_ranks(REPO, [1], commit)
    sound = contents(folder)
    (folder / name).write_bytes(flipped(sound[name]))
    os.utime(folder / name, (time.time() + 1,) * 2)  # a file system's clock may not have ticked
    answer(hub, 503)
    with pytest.raises(Unavailable, match="answered 503"):
        fetch_ranks(REPO, [1], commit)
    hub.before = lambda request: None
    assert contents(fetch_ranks(REPO, [1], commit)) == sound and downloaded(hub) == [name]


def test_a_restart_hashes_common_and_leaves_the_experts_to_their_load(hub, shards, monkeypatch):
    commit = hub.add(REPO, shards)
    folder = fetch_ranks(REPO, [1], commit)
    checksum, hashed = writer.checksum, []
    monkeypatch.setattr(writer, "checksum", lambda p, *a: hashed.append(p) or checksum(p, *a))
    fetch_ranks(REPO, [1], commit)
    assert {path.parent for path in hashed} == {folder, folder / "common"}


def test_damage_that_leaves_no_trace_stops_the_load_and_its_remedy_works(hub, shards):
    commit = hub.add(REPO, shards)
    folder = fetch_ranks(REPO, [1], commit)
    blob = (folder / FILE).resolve()
    before = blob.stat()
    blob.write_bytes(flipped(blob.read_bytes()))
    os.utime(blob, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(CheckFailed) as raised:
        load_rank(fetch_ranks(REPO, [1], commit), 1).load()
    assert f"Delete {blob}," in str(raised.value)
    blob.unlink()
    assert len(load_rank(fetch_ranks(REPO, [1], commit), 1).load()) == 2


def test_asking_about_an_ordinary_model_loads_little_of_moeconv(hub, source):
    hub.add(MODEL, source)
    script = (
        "import sys; from moeconv.engines.loader.discovery import find_manifest; "
        f"print(find_manifest('{MODEL}', None), 'moeconv.shards' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "None False\n"
