"""What lies in a bucket, as a client other than moeconv's sees it."""

from pathlib import Path

import obstore
from obstore.store import from_url

from tests.bucket.servers import BUCKET


def client(url):
    return from_url(url, client_options={"allow_http": True, "timeout": "1h"})


def upload(folder, url):
    """As `aws s3 sync` would."""
    store = client(url)
    for path in Path(folder).rglob("*"):
        if path.is_file():
            obstore.put(store, str(path.relative_to(folder)), path)
    return url


def put(url, name, data):
    obstore.put(client(url), name, data)


def contents(url, hidden=False):
    store = client(url)
    names = [meta["path"] for meta in obstore.list(store).collect()]
    return {n: bytes(obstore.get(store, n).bytes()) for n in names if hidden or n[0] != "."}


def download(url, folder):
    for name, data in contents(url, hidden=True).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def s3_client():
    from botocore.session import Session

    return Session().create_client("s3", "us-east-1")


def open_uploads(url):
    """The names under an s3:// prefix that have an open multipart upload."""
    prefix = url.removeprefix(f"s3://{BUCKET}/") + "/"
    found = s3_client().list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
    return [each["Key"].removeprefix(prefix) for each in found if each["Key"].startswith(prefix)]
