"""GCS's client, against MinIO behind an adapter. No test here shows what Google's servers do."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import obstore
import pytest
import torch
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import moeconv
from moeconv.stores.bucket.client import Bucket
from tests.bucket import objects, servers
from tests.bucket.gcs_adapter import GcsAdapter
from tests.bucket.models import LARGE, files
from tests.bucket.objects import contents, upload
from tests.bucket.test_overwrite import is_tidy, killed
from tests.bucket.test_shard import temporary  # noqa: F401 (a fixture)
from tests.bucket.test_shard_again import shard, weights_sent


@pytest.fixture
def relay(minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{minio.port}")
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*"}
    rule["Resource"] = [f"arn:aws:s3:::{servers.BUCKET}{keys}" for keys in ("", "/*")]
    s3, policy = objects.s3_client(), json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    s3.put_bucket_policy(Bucket=servers.BUCKET, Policy=policy)
    with GcsAdapter(minio.port) as adapter:
        monkeypatch.setenv("GOOGLE_BASE_URL", adapter.url)
        yield adapter
    s3.delete_bucket_policy(Bucket=servers.BUCKET)


@pytest.fixture
def bucket(minio, relay):
    return minio.new_prefix().replace("s3:", "gs:")


def open_uploads(url):
    return objects.open_uploads(url.replace("gs:", "s3:"))


def loaded(out):
    layers = moeconv.load_rank(out, 1).values()
    tensors = (tensor for layer in layers for tensor in layer.tensors.values())
    return [tensor.reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors]


def tokens_of_aborts(relay):
    aborts = (line for line in relay.tokens if line.startswith("DELETE") and "uploadId" in line)
    return {relay.tokens[line] for line in aborts}


def test_a_conditional_put_goes_by_generation(bucket):
    client = Bucket(bucket)
    assert client.put_if("a", b"1", None) and not client.put_if("a", b"2", None)
    _, seen = client.get("a")
    assert (put := client.put_if("a", b"3", seen)) and not client.put_if("a", b"4", seen)
    assert put.version == client.listing()["a"].version != seen.version
    assert client.put_if("a", b"5", put) and contents(bucket) == {"a": b"5"}
    client.delete(["a", "absent"])
    assert contents(bucket) == {}


def test_a_write_that_comes_too_soon_is_tried_again(bucket, relay):
    """GCS answers 429 to a second write of one name within a second."""
    client = Bucket(bucket)
    relay.fail("429", "PUT", times=2)
    assert client.put_if("a", b"1", None)
    relay.fail("429", "DELETE", times=2)
    client.delete(["a"])
    assert [request.status for request in relay.requests] == [429, 429, 200, 429, 429, 204]


def test_an_upload_has_the_listed_version_whatever_its_last_answer_says(bucket, monkeypatch):
    put, client = obstore.put, Bucket(bucket)
    monkeypatch.setattr(obstore, "put", lambda *a, **k: put(*a, **k) | {"e_tag": "another"})
    assert client.upload("a", [b"1"], 1).version == client.listing()["a"].version


def test_a_killed_run_resumes_and_its_output_is_replaced_and_loaded(made, bucket, relay):
    def in_an_upload(request):
        return LARGE in request.path and "partNumber" in request.query

    model, out = upload(made / "model", f"{bucket}/model"), f"{bucket}/out"
    killed(relay, in_an_upload, "shard", model, "-o", out, "--tp=2", "--no-verify", "--workers=1")
    assert open_uploads(out) == [LARGE]
    shard(model, out, workers=1)
    assert not weights_sent(relay) and not open_uploads(out) and is_tidy(out)
    assert tokens_of_aborts(relay) == {f"Bearer {servers.SECRET_KEY}"}
    assert moeconv.verify(out, model).ok

    objects.put(out, "config.json", b"mine")
    shard(made / "other-model", out, workers=1, overwrite=True, verify=True)
    assert contents(out) == files(made / "other-shards") | {"config.json.edited": b"mine"}
    assert moeconv.verify(out).ok and is_tidy(out)
    assert loaded(out) == loaded(made / "other-shards") != loaded(made / "shards")


class _Tokens(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(b'{"access_token": "granted", "expires_in": 3600}')


@pytest.mark.parametrize(
    "variable",
    ["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_KEY"],
)
def test_uploads_are_aborted_with_a_service_account(bucket, relay, tmp_path, monkeypatch, variable):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "a@b.invalid", "project_id": "p"}
    account |= {"private_key": key.decode(), "private_key_id": "1"}
    for name in ("a", "ab"):
        path = f"{bucket.rpartition('/')[2]}/{name}"
        objects.s3_client().create_multipart_upload(Bucket=servers.BUCKET, Key=path)
    with HTTPServer(("127.0.0.1", 0), _Tokens) as tokens:
        threading.Thread(target=tokens.handle_request, daemon=True).start()
        text = json.dumps(account | {"token_uri": f"http://127.0.0.1:{tokens.server_port}"})
        (file := tmp_path / "account.json").write_text(text)
        monkeypatch.setenv(variable, text if variable.endswith("KEY") else str(file))
        monkeypatch.delenv("GOOGLE_BEARER_TOKEN")
        Bucket(bucket).abort_uploads(["a"])
    assert open_uploads(bucket) == ["ab"] and tokens_of_aborts(relay) == {"Bearer granted"}
    assert Bucket(bucket).put("a", b"")  # obstore takes the same account, and signs its own token
