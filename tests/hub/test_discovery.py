"""What an engine's plugin makes of a Hub id, also when the Hub is down."""

import os
import subprocess
import sys
import time

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from moeconv import CheckFailed, Refusal, Unavailable, load_rank
from moeconv.serve.discovery import is_output, open_shards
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
        with pytest.raises(Refusal) as raised:
            open_shards(location, revision)
        assert raised.value.code == "not_found"
    assert open_shards(REPO, "tp4").path.name == commit


@pytest.mark.parametrize(
    ("status", "kind"),
    [(401, Refusal), (403, Refusal), *((s, Unavailable) for s in (408, 429, 500, 501, 503))],
)
def test_no_other_answer_does(hub, shards, waits, status, kind):
    hub.add(REPO, shards)
    answer(hub, status)
    with pytest.raises(kind, match=str(status)):
        open_shards(REPO, None)


def test_nor_does_a_private_repository_a_login_page_or_no_answer(hub, shards, waits, monkeypatch):
    hub.add(REPO, shards)
    monkeypatch.setenv("HF_TOKEN", "")
    with pytest.raises(Refusal, match="If it is private"):
        open_shards(REPO, None)
    hub.before = lambda request: Reply(200, b"<html>Log in</html>")
    with pytest.raises(Unavailable, match="Hub"):
        open_shards(REPO, None)
    hub.__exit__()
    with pytest.raises(Unavailable, match="could not be reached"):
        open_shards(REPO, None)


def test_a_passing_error_is_waited_out(hub, shards, waits):
    commit, faults = hub.add(REPO, shards), [error(503, "Busy")]
    hub.before = lambda request: faults.pop() if faults else None
    assert open_shards(REPO, None).path.name == commit and waits == [1]


@pytest.mark.parametrize("location", ["hdfs://host/model", "/no/such/folder", "gpt2", "a/b:Q4_K"])
def test_the_hub_is_not_asked_about_what_cannot_be_shards_on_it(hub, location):
    with pytest.raises(Refusal):
        open_shards(location, None)
    assert not is_output(location, None)
    assert not hub.requests


def test_nor_about_a_model_from_modelscope(hub, monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert not is_output(MODEL, None) and not hub.requests


@pytest.mark.parametrize("elsewhere", [False, True], ids=["Hub cache", "--download-dir"])
def test_the_hub_is_not_asked_about_a_cached_checkpoint(hub, source, tmp_path, elsewhere):
    commit, folder = hub.add(MODEL, source), str(tmp_path / "weights") if elsewhere else None
    hf_hub_download(MODEL, "config.json")
    snapshot_download(MODEL, cache_dir=folder)
    answer(hub, 503)
    assert not is_output(MODEL, commit, folder) and not is_output(MODEL, None, folder)
    assert not hub.requests


@pytest.mark.parametrize("status", [401, 403, 429, 503])
def test_any_other_model_is_asked_about_once_and_never_stopped(hub, source, waits, caplog, status):
    hub.add(MODEL, source)
    answer(hub, status)
    assert not is_output(MODEL, None) and len(hub.requests) == 1 and not waits
    assert "taken for an ordinary checkpoint" in caplog.text


def test_shards_are_known_by_the_hub_and_then_by_the_cache(hub, source, shards, monkeypatch):
    hub.add(REPO, source)
    snapshot_download(REPO)
    hub.add(REPO, shards)
    hf_hub_download(REPO, "config.json")  # as the engine does first
    assert is_output(REPO, None) and open_shards(REPO, None).manifest.layers
    answer(hub, 503)
    assert is_output(REPO, None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert not is_output(MODEL, None) and not hub.requests


def test_a_cached_config_alone_is_no_evidence(hub, shards, waits):
    commit = hub.add(REPO, shards)
    snapshot_download(REPO, allow_patterns=["config.json", "common/*"])
    answer(hub, 503)
    for revision in (None, commit):
        with pytest.raises(Unavailable, match="answered 503"):
            open_shards(REPO, revision)


def test_a_pinned_commit_restarts_with_no_request(hub, shards, waits):
    commit = hub.add(REPO, shards)
    folder = fetch_ranks(REPO, [1], commit)
    answer(hub, 503)
    assert open_shards(REPO, commit).path == fetch_ranks(REPO, [1], commit) == folder
    assert not hub.requests
    with pytest.raises(Unavailable, match=r"rank-2/.* is missing\. The Hub answered 503"):
        fetch_ranks(REPO, [2], commit)


def test_a_branch_is_not_assumed_to_be_where_it_was(hub, shards, waits):
    commit = hub.add(REPO, shards)
    hf_hub_download(REPO, "config.json")  # as the engine does first
    folder = fetch_ranks(REPO, [1])
    answer(hub, 503)
    with pytest.raises(Unavailable, match=f"give --revision {commit}"):
        open_shards(REPO, None)
    assert open_shards(REPO, commit).path == folder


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


def test_a_shared_file_that_was_written_to_is_fetched_again(hub, shards):
    commit = hub.add(REPO, shards)
    folder = fetch_ranks(REPO, [1], commit)
    file = min((folder / "common").iterdir())
    file.write_bytes(flipped(sound := file.read_bytes()))
    os.utime(file, (time.time() + 1,) * 2)
    fetch_ranks(REPO, [1], commit)
    assert file.read_bytes() == sound


def test_a_file_added_to_the_repository_that_an_engine_would_read(hub, shards):
    (shards / "chat_template.jinja").write_text("{{ messages }}")
    hub.add(REPO, shards)
    for _ in range(2):
        with pytest.raises(CheckFailed, match="chat_template.jinja is no part of this output"):
            fetch_ranks(REPO, [1])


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
        "import sys; from moeconv.serve.discovery import is_output; "
        f"print(is_output('{MODEL}', None), 'moeconv.shards' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False False\n"
