"""Failures of the real hf_xet. It reads its settings once, so each command is a process."""

import time

import hf_xet
import pytest

from moeconv import Unavailable
from moeconv.errors import system_errors
from moeconv.stores.hub.client import call
from tests.hub.faults import REPO, run
from tests.hub.standin import TOKEN, Reply, error

FULL = "Private repository storage limit reached"


@pytest.fixture
def faults(hub, shards, monkeypatch):
    """The status with which the Hub answers for a token, and its storage for anything."""
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
    monkeypatch.setenv("HF_XET_TELEMETRY_ENABLED", "0")
    faults, storage = {"token": 200, "storage": 403}, f"{hub.url}/xet"
    any_hash = hf_xet.hash_files([str(shards / "LICENSE")])[0].hash

    def before(request):
        if request.path.startswith("/xet/"):
            return error(faults["storage"], "No")
        if "/xet-" not in request.path:
            return None
        if faults["token"] != 200:
            return error(faults["token"], FULL)
        expiry = int(time.time()) + 3600
        headers = {"Cas-Url": storage, "Access-Token": "t", "Token-Expiration": expiry}
        body = {"casUrl": storage, "accessToken": "t", "exp": expiry}
        return Reply(200, body, {f"X-Xet-{name}": value for name, value in headers.items()})

    def after(request, reply):
        if request.method == "HEAD" and request.path.endswith(".safetensors"):
            refresh = f"{hub.url}/api/models/{REPO}/xet-read-token/main"
            reply.headers |= {"X-Xet-Hash": any_hash, "X-Xet-Refresh-Route": refresh}

    hub.before, hub.after = before, after
    return faults


@pytest.mark.parametrize(
    ("command", "fault", "exit_status", "message"),
    [
        ("push", {"token": 403}, 2, f"denies access to {REPO} (403): {FULL}"),
        ("pull", {"token": 403}, 2, f"denies access to {REPO} (403): {FULL}"),
        ("push", {"token": 401}, 2, "does not accept the token"),
        ("push", {"storage": 403}, 2, f"Xet storage denies access to {REPO} (403)"),
        ("pull", {"storage": 403}, 2, f"Xet storage denies access to {REPO} (403)"),
        ("push", {"token": 404}, 3, "Try it with HF_HUB_DISABLE_XET=1"),
    ],
)
def test_a_lasting_failure_names_its_cause_and_is_not_retried(
    hub, shards, faults, command, fault, exit_status, message
):
    faults |= fault
    if command == "pull":
        hub.add(REPO, shards)
    status, text = run(command, *((shards, REPO) if command == "push" else (REPO, "-o", "out")))
    assert (status, message in text) == (exit_status, True), text
    assert "Trying again" not in text and "Traceback" not in text and TOKEN not in text


def failing_with(text):
    def request():
        raise RuntimeError(text)

    return request


def test_a_passing_failure_is_retried_and_named_by_its_status(waits):
    text = "CAS Client Error: Request error: HTTP status server error (503 Service Unavailable)"
    with pytest.raises(Unavailable, match=r"answered 503 .* 5 times"):
        call(REPO, failing_with(text))
    assert waits == [1, 2, 4, 8]


def test_a_full_disk_is_not_blamed_on_the_network(waits):
    text = "File reconstruction error: IO Error: No space left on device (os error 28)"
    with pytest.raises(Unavailable, match="Free some space"), system_errors():
        call(REPO, failing_with(text))
    assert not waits
