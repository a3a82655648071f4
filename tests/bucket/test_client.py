import json
import os
import pickle
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from moeconv.errors import MoeconvError, Refusal, Unavailable
from moeconv.stores.bucket.client import PART_BYTES, Bucket
from moeconv.stores.open import open_store
from moeconv.stores.store import read, read_pieces
from tests.bucket import objects, servers
from tests.outputs import run

both = pytest.mark.parametrize("server", ["minio", "azurite"], indirect=True)
DATA = np.random.default_rng(0).bytes(2 * PART_BYTES + 5)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("MOECONV_BUCKET_TIMEOUT", "1")


def test_no_test_can_reach_a_cloud_or_its_metadata_address():
    settings = {n: v for n, v in os.environ.items() if n.startswith(("AWS_", "AZURE_", "GOOGLE_"))}
    assert settings.items() <= servers.closed_environment().items()
    assert settings["AWS_ACCESS_KEY_ID"] and settings["AWS_EC2_METADATA_DISABLED"]
    assert all(v.startswith("http://127.0.0.1:") for v in settings.values() if "://" in v)


@both
def test_a_conditional_put_takes_only_the_version_that_was_seen(bucket):
    client = Bucket(bucket)
    assert client.get("a") is None
    assert client.put_if("a", b"1", None) and not client.put_if("a", b"2", None)
    _, seen = client.get("a")
    assert client.put_if("a", b"3", seen) and not client.put_if("a", b"4", seen)
    assert objects.contents(bucket) == {"a": b"3"}
    client.delete(["a", "absent"])
    assert objects.contents(bucket) == {}


@both
def test_a_read_fetches_only_its_range_of_the_version_that_was_listed(bucket, relay):
    Bucket(bucket).upload("x/é #1", [DATA[:7], DATA[7:]], len(DATA))
    store = pickle.loads(pickle.dumps(open_store(bucket)))
    assert read(store, "x/é #1", 100, 50) == DATA[100:150] and relay.fetched() == 50
    assert b"".join(read_pieces(store, "x/é #1")) == DATA
    Bucket(bucket).put("x/é #1", bytes(len(DATA)))
    with pytest.raises(Refusal, match="was replaced") as raised:
        read(store, "x/é #1", 100, 50)
    assert raised.value.code == "source_changed"


def test_a_listing_has_every_page_and_no_neighbour_or_folder_marker(bucket, relay):
    client, s3 = objects.client(bucket), objects.s3_client()
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda number: client.put(f"many/{number}", b""), range(1001)))
    objects.put(f"{bucket}-2", "a", b"")
    for marker in ("/", "/many/"):
        s3.put_object(Bucket=servers.BUCKET, Key=bucket.rpartition("/")[2] + marker)
    store = open_store(f"{bucket}/")
    assert (store.names(), store.folders(), len(store.names("many"))) == ([], ["many"], 1001)
    assert any("continuation-token" in request.query for request in relay.requests)


@pytest.mark.parametrize("fault", ["503", "reset", "stall", "short"])
def test_a_read_is_tried_again(bucket, relay, impatient, fault):
    objects.put(bucket, "a", DATA[:5000])
    store = open_store(bucket)
    relay.fail(fault, "GET", times=2)
    assert read(store, "a", 10, 4000) == DATA[10:4010]
    assert len(relay.matching("GET", "/a")) >= 3


@both
@pytest.mark.parametrize("fault", ["503", "reset", "lost", "stall"])
def test_a_conditional_put_and_a_delete_are_tried_again(bucket, relay, monkeypatch, fault):
    monkeypatch.setenv("MOECONV_BUCKET_TIMEOUT", "0.5")
    client, seen = Bucket(bucket), None
    for data in b"1", b"2":
        relay.fail(fault, "PUT", times=1 if fault == "stall" else 2)
        assert (seen := client.put_if("a", data, seen))
    assert objects.contents(bucket) == {"a": b"2"}
    faults = iter([fault])
    relay.hook = lambda request: next(faults, None)
    client.delete(["a"])
    assert objects.contents(bucket) == {}


@pytest.mark.parametrize("fault", ["503", "reset", "lost"])
def test_an_upload_is_tried_again(bucket, relay, impatient, fault):
    client = Bucket(bucket)
    for method in ("PUT", "POST"):
        relay.fail(fault, method, times=2)
        client.upload(method, [DATA], len(DATA))
    assert objects.contents(bucket) == {"PUT": DATA, "POST": DATA}


@pytest.mark.parametrize("fault", ["503", "reset", "short"])
def test_retries_end(bucket, relay, monkeypatch, fault):
    monkeypatch.setenv("MOECONV_BUCKET_TIMEOUT", "0.3")
    objects.put(bucket, "a", DATA[:50000])
    store = open_store(bucket)
    relay.fail(fault, "GET", times=1000)
    with pytest.raises(Unavailable, match="Cannot read s3://") as raised:
        read(store, "a", 0, 50000)
    assert raised.value.code == "bucket_unavailable" and len(relay.requests) < 50


@pytest.mark.parametrize("conditional", [True, False])
def test_a_put_is_retried_at_most_ten_times(bucket, relay, impatient, conditional):
    client = Bucket(bucket)
    relay.fail("reset", "PUT", times=1000)
    with pytest.raises(Unavailable, match="Cannot write s3://"):
        client.put_if("a", b"1", None) if conditional else client.put("a", b"1")
    assert 2 < len(relay.requests) <= 11


def test_an_upload_whose_source_fails_leaves_nothing(bucket):
    def pieces():
        yield DATA
        raise KeyError("the source's")

    with pytest.raises(KeyError, match="the source's"):
        Bucket(bucket).upload("a", pieces(), 2 * len(DATA))
    assert objects.contents(bucket) == {} and objects.open_uploads(bucket) == []


@pytest.mark.parametrize(
    ("server", "variable", "cause"),
    [
        ("minio", "AWS_ACCESS_KEY_ID", "access key is unknown"),
        ("minio", "AWS_SECRET_ACCESS_KEY", "secret key is wrong"),
        ("azurite", "AZURE_STORAGE_ACCOUNT_KEY", "credentials are wrong"),
    ],
    indirect=["server"],
)
def test_a_403_names_its_cause_and_no_secret(bucket, monkeypatch, variable, cause):
    monkeypatch.setenv(variable, secret := "hunter22")
    client = Bucket(bucket)
    for request in (client.listing, lambda: client.get("a"), lambda: client.put("a", b"")):
        with pytest.raises(Unavailable, match=f"{cause}.*403") as raised:
            request()
        assert raised.value.code == "bucket_access" and raised.value.__context__ is None
        assert secret not in "".join(traceback.format_exception(raised.value))
    assert secret.encode() not in pickle.dumps(client)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("AWS_ENDPOINT_URL", "127.0.0.1:9"), ("AWS_SESSION_TOKEN", "hunter22\n")],
    ids=["no scheme", "line break"],
)
def test_a_setting_that_no_request_can_hold_is_explained(bucket, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    done = run("inspect", bucket, "--json")
    assert (done.returncode, json.loads(done.stdout)["code"]) == (3, "bucket_access")
    assert "line break" in done.stdout and "hunter22" not in done.stdout + done.stderr


KEY = json.dumps({"client_secret": "hunter22", "token_uri": "http://127.0.0.1:9/t"}, indent=1)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("GOOGLE_SERVICE_ACCOUNT", KEY),
        ("GOOGLE_SERVICE_ACCOUNT", "hunter22=="),
        ("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(KEY)),
        ("AZURE_STORAGE_ENDPOINT", "127.0.0.1:9/account?sig=hunter22"),
    ],
    ids=["a key for a path", "an encoded key for a path", "a quoted key", "no scheme"],
)
def test_a_secret_in_a_mistaken_setting_is_not_repeated(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(Unavailable, match="service account file|source url") as raised:
        open_store("az://models/a" if "AZURE" in variable else "gs://models/a")
    assert "hunter22" not in "".join(traceback.format_exception(raised.value))


@both
def test_a_missing_bucket_is_told_from_an_empty_prefix(bucket, server):
    with pytest.raises(Refusal, match="no object lies under"):
        open_store(bucket)
    with pytest.raises(Refusal, match="bucket of .* does not exist"):
        open_store(f"{server.scheme}://absent/model")


def test_a_profile_gives_the_keys_and_the_endpoint(bucket, relay, tmp_path, monkeypatch):
    objects.put(bucket, "a", b"1")
    keys = f"aws_access_key_id={servers.ACCESS_KEY}\naws_secret_access_key={servers.SECRET_KEY}"
    (tmp_path / "keys").write_text(f"[work]\n{keys}\n")
    (tmp_path / "config").write_text(f"[profile work]\nendpoint_url={relay.url}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "mistyped")
    with pytest.raises(MoeconvError, match="mistyped"):
        open_store(bucket)
    monkeypatch.setenv("AWS_PROFILE", "work")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT", "http://127.0.0.1:9")  # if the profile were ignored
    assert read(open_store(bucket), "a", 0, 1) == b"1"


@pytest.mark.parametrize("server", ["azurite"], indirect=True)
def test_a_connection_string_gives_the_key_and_the_endpoint(bucket, relay, monkeypatch):
    objects.put(bucket, "a", b"1")
    stated = f"AccountName={servers.ACCOUNT};AccountKey={servers.ACCOUNT_KEY};"
    stated += f"BlobEndpoint={relay.url}/{servers.ACCOUNT};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", stated)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", "http://127.0.0.1:9")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    assert open_store(bucket).names() == ["a"]


def test_a_fork_is_refused_where_it_would_hang(bucket):
    program = f"""
import os, signal
from moeconv.stores.bucket.client import Bucket
Bucket({bucket!r}).listing()
if os.fork():
    os.wait()
else:
    signal.alarm(20)
    Bucket({bucket!r}).listing()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "VLLM_WORKER_MULTIPROC_METHOD=spawn" in done.stderr
