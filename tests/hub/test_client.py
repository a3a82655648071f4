"""What the user sees when the Hub says no, or says nothing."""

import json
import os

import pytest
from huggingface_hub import constants

import moeconv
from moeconv import Refusal, Unavailable
from tests.hub.faults import MODEL, REPO, contents, fail, fetch_ranks, run
from tests.hub.standin import TOKEN, Reply, error

PUSH_ROUTES = ["create", "history", "branch", "preupload", "batch", "put", "validate", "commit"]


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("route", ["info", "tree", "resolve", "get"])
def test_a_passing_error_in_a_download_is_retried(hub, shards, tmp_path, waits, route, status):
    hub.add(REPO, shards)
    faults_left = fail(hub, route, status, times=2)
    moeconv.pull(REPO, "out", ranks="0", workers=1)
    assert waits and not faults_left and moeconv.verify("out").ranks == [0]


@pytest.mark.parametrize(("route", "status"), [*((r, 503) for r in PUSH_ROUTES), ("commit", 429)])
def test_a_passing_error_in_an_upload_is_retried(hub, convert, waits, route, status):
    fail(hub, route, status, times=2)
    moeconv.push(convert(ranks="0"), REPO, revision="tp4")
    assert len(waits) == 2
    assert contents(convert(ranks="0")).items() <= hub.repos[REPO].files("tp4").items()


@pytest.mark.parametrize("header", [{"Retry-After": 90}, {"RateLimit": '"api";r=0;t=90'}])
def test_a_rate_limit_is_waited_out(hub, source, waits, header):
    hub.add(MODEL, source)
    fail(hub, "info", 429, times=1, **header)
    assert moeconv.inspect(MODEL).files == 2 and waits == [90]


@pytest.mark.parametrize(("route", "status"), [("info", 429), ("put", 503), ("commit", 503)])
def test_a_lasting_error_ends_with_its_status_and_the_remedy(hub, shards, waits, route, status):
    fail(hub, route, status, times=10_000)
    with pytest.raises(Unavailable, match=f"answered {status} .* same command again"):
        moeconv.push(shards, REPO, workers=1)


def test_a_broken_connection_is_retried(hub, source, waits):
    hub.add(MODEL, source)
    cut = [Reply(206, b"half", {"Content-Length": 2**16})]
    hub.before = lambda request: cut.pop() if request.route == "get" and cut else None
    assert moeconv.inspect(MODEL).files == 2 and waits == [1]


def test_an_unreachable_hub_is_the_environments_fault(hub, waits, monkeypatch):
    hub.__exit__()
    with pytest.raises(Unavailable, match=r"models/foo is no folder.* could not be reached"):
        moeconv.inspect("models/foo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Unavailable, match="HF_HUB_OFFLINE is set"):
        moeconv.inspect("models/foo")
    assert waits == [1, 2, 4, 8]


@pytest.mark.parametrize(
    ("repo", "revision", "token", "message"),
    [
        (REPO, None, "", r"no repository team/shards \(401\).* private.*hf auth login"),
        (
            REPO,
            None,
            "hf_revoked",
            r"does not accept the token for team/shards \(401\).*hf auth login",
        ),
        (REPO, None, "hf_with a\tgap", "characters that no token has"),
        ("team/absent", None, TOKEN, r"no repository team/absent \(404\)"),
        (REPO, "tp9", TOKEN, r"no such branch, tag or commit \(404\)"),
        ("team/gated", None, TOKEN, "gated .* Accept its terms"),
    ],
)
def test_a_refusal_names_its_cause_and_is_not_retried(
    hub, shards, monkeypatch, waits, repo, revision, token, message
):
    hub.add(REPO, shards)
    hub.add("team/gated", shards, gated=True)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(Refusal, match=message):
        moeconv.pull(repo, "out", revision=revision)
    assert not waits


def test_the_token_is_in_no_output_and_no_file(hub, source, tmp_path):
    hub.add(MODEL, source)
    runs = [
        run("shard", MODEL, "--tp", 2, "--no-verify", "-o", "a", "--push", REPO, "--json"),
        run("pull", REPO, "-o", "b"),
    ]
    hub.before = lambda request: error(403, f"Not with {request.headers['Authorization']}")
    runs.append(run("push", "b", REPO, "--json"))
    assert [status for status, _ in runs] == [0, 0, 2], runs
    assert "Not with Bearer ***" in runs[2][1]
    assert not any(TOKEN in text or "Traceback" in text for _, text in runs)
    assert json.loads(runs[0][1][runs[0][1].index("{\n") :])["pushed"]["repo"] == REPO
    uploads = [request.body for request in hub.requests]
    pushed = [data for files in hub.repos[REPO].commits.values() for data in files.values()]
    written = contents(tmp_path).values()
    assert not any(TOKEN.encode() in data for data in (*uploads, *pushed, *written))


@pytest.mark.parametrize("name", ["HF_ENDPOINT", "HF_HUB_CACHE", "HF_HOME"])
def test_an_empty_variable_is_no_address_and_no_cache(hub, source, monkeypatch, tmp_path, name):
    hub.add(MODEL, source)
    for other in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(name, "")
    status, text = run("shard", MODEL, "-o", "out", "--no-verify")
    assert status == 2 and f"{name} is empty" in text and not os.listdir(tmp_path)


def test_a_cache_on_a_mount_that_reports_no_size_takes_a_download(hub, shards, monkeypatch):
    hub.add(REPO, shards)
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result([0] * 10))
    assert contents(fetch_ranks(REPO, [1]) / "rank-1") == contents(shards / "rank-1")
