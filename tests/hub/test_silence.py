"""No request waits for ever."""

import threading

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http, close_session, get_session

import moeconv
from moeconv import Unavailable
from moeconv.serve.discovery import open_shards
from moeconv.stores.hub import timeouts
from moeconv.stores.hub.client import call
from tests.hub.faults import MODEL, REPO, contents, fetch_ranks
from tests.hub.standin import error


@pytest.fixture
def stall(hub, monkeypatch, waits):
    """Leave a route's next few requests unanswered. Gives those that the client never gave up."""
    monkeypatch.setattr(timeouts, "SILENCE", 1)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1)
    monkeypatch.setattr("huggingface_hub.file_download._ETAG_RETRY_TIMEOUT", 1)
    over, waited_out = threading.Event(), []

    def stall(route, times=1):
        def before(request):
            if request.route == route and len(hub.seen(route)) <= times:
                if not over.wait(45):
                    waited_out.append(request)
                return error(500, "Late")

        hub.before = before
        return waited_out

    yield stall
    over.set()


@pytest.mark.parametrize("route", ["info", "tree", "resolve", "get"])
def test_a_silent_request_of_a_download_is_made_again(hub, shards, stall, route):
    hub.add(REPO, shards)
    waited_out = stall(route)
    moeconv.pull(REPO, "out", ranks="0", workers=1)
    assert len(hub.seen(route)) > 1 and not waited_out and moeconv.verify("out").ranks == [0]


@pytest.mark.parametrize(
    "route", ["create", "history", "branch", "preupload", "batch", "put", "validate", "commit"]
)
def test_a_silent_request_of_an_upload_is_made_again(hub, convert, stall, route):
    waited_out = stall(route)
    moeconv.push(convert(ranks="0"), REPO, revision="tp4")
    assert len(hub.seen(route)) > 1 and not waited_out
    assert contents(convert(ranks="0")).items() <= hub.repos[REPO].files("tp4").items()


def test_a_lasting_silence_ends_the_command(hub, source, stall):
    hub.add(MODEL, source)
    waited_out = stall("tree", times=1000)
    with pytest.raises(Unavailable, match=r"could not be reached.*timed out"):
        moeconv.inspect(MODEL)
    assert len(hub.seen("tree")) <= 6 and not waited_out  # not our tries times the client's


def test_silence_is_not_taken_for_an_ordinary_model(hub, shards, stall):
    hub.add(REPO, shards)
    waited_out = stall("resolve", times=1000)
    with pytest.raises(Unavailable, match="timed out"):
        open_shards(REPO, None)
    assert not waited_out


def test_every_request_of_every_command_has_a_limit(hub, source, monkeypatch):
    limits = []
    note = [lambda response: limits.append(response.request.extensions["timeout"])]
    monkeypatch.setitem(get_session().event_hooks, "response", note)
    hub.add(MODEL, source)
    moeconv.shard(MODEL, "out", tp=2, verify=False, push=REPO)
    moeconv.pull(REPO, "pulled")
    assert open_shards(REPO, None).path == fetch_ranks(REPO, [1])
    assert len(limits) == len(hub.requests)
    assert all(seconds for limit in limits for seconds in limit.values())


def test_a_programs_own_client_is_kept_and_limited_only_for_moeconv(hub, monkeypatch):
    def own_client():
        client = _http.default_client_factory()
        client.headers["X-Proxy"] = "mine"
        return client

    def read_limit():
        return get_session().get(hub.url).request.extensions["timeout"]["read"]

    def after_reconnecting():
        close_session()  # as the library does when a connection fails
        return read_limit()

    monkeypatch.setattr(_http, "_GLOBAL_CLIENT_FACTORY", own_client)
    close_session()
    try:
        assert (call(REPO, read_limit), call(REPO, after_reconnecting)) == (60, 60)
        assert read_limit() is None
        assert [request.headers["X-Proxy"] for request in hub.requests] == ["mine"] * 3
    finally:
        close_session()
