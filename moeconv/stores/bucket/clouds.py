"""Each cloud's client, from its usual settings. obstore reads most variables itself."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import obstore
from obstore.store import AzureStore, GCSStore, S3Store

from moeconv.stores.bucket.gcs import xml_client

COPY_PART_BYTES = 2**28  # S3 copies at most 5 GB in a request, and parts side by side are faster
_AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "credentials", "AWS_CONFIG_FILE": "config"}
# By obstore's name: the variable of Azure's own tools, and the key in a connection string.
_AZURE = {
    "account_name": ("AZURE_STORAGE_ACCOUNT", "AccountName"),
    "account_key": ("AZURE_STORAGE_KEY", "AccountKey"),
    "sas_key": ("AZURE_STORAGE_SAS_TOKEN", "SharedAccessSignature"),
    "endpoint": ("AZURE_STORAGE_SERVICE_ENDPOINT", "BlobEndpoint"),
}


@dataclass(frozen=True)
class Cloud:
    open: Callable[..., Any]  # an obstore store, of a bucket's name and the client's options
    settings: str  # where its credentials and its address come from, for messages
    abort_uploads: Callable[[str, list[str]], None]  # of these keys; obstore lists none
    copy: Callable[[Any, str, str, str, int], None]  # as `_copy`


def _copy(store: Any, bucket: str, source: str, key: str, size: int) -> None:
    obstore.copy(store, source, key)


def _open_s3(bucket: str, **options: Any) -> S3Store:
    files = (os.environ.get(name, f"~/.aws/{file}") for name, file in _AWS_FILES.items())
    if "AWS_PROFILE" in os.environ or any(os.path.exists(os.path.expanduser(f)) for f in files):
        from botocore.session import Session

        session = Session()
        client = session.create_client("s3")
        options["region"] = os.environ.get("AWS_REGION") or session.get_config_variable("region")
        if ".amazonaws.com" not in client.meta.endpoint_url:  # else it follows from the region
            options["endpoint"] = client.meta.endpoint_url
        if credentials := session.get_credentials():
            options["credential_provider"] = partial(_aws_keys, credentials)
    return S3Store(bucket, disable_bulk_delete=True, **{k: v for k, v in options.items() if v})


def _aws_keys(credentials: Any) -> dict[str, Any]:
    keys = credentials.get_frozen_credentials()  # which last ten minutes at least
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(UTC) + timedelta(minutes=8),
    }


def _s3_client() -> Any:
    """For the requests that obstore lacks."""
    from botocore.session import Session

    region, endpoint = os.environ.get("AWS_REGION"), os.environ.get("AWS_ENDPOINT")
    return Session().create_client("s3", region, endpoint_url=endpoint)


def _s3_copy(store: Any, bucket: str, source: str, key: str, size: int) -> None:
    if size <= COPY_PART_BYTES:
        return _copy(store, bucket, source, key, size)
    client = _s3_client()
    head = client.head_object(Bucket=bucket, Key=source)
    secrecy = {n: head[n] for n in ("ServerSideEncryption", "SSEKMSKeyId") if n in head}
    begun = client.create_multipart_upload(Bucket=bucket, Key=key, **secrecy)
    upload = {"Bucket": bucket, "Key": key, "UploadId": begun["UploadId"]}

    def copy_part(start: int) -> dict[str, Any]:
        part = {"PartNumber": start // COPY_PART_BYTES + 1}
        done = client.upload_part_copy(
            CopySource={"Bucket": bucket, "Key": source},
            CopySourceRange=f"bytes={start}-{min(start + COPY_PART_BYTES, size) - 1}",
            **upload,
            **part,
        )
        return {"ETag": done["CopyPartResult"]["ETag"], **part}

    with ThreadPoolExecutor(10, thread_name_prefix="moeconv") as pool:
        parts = list(pool.map(copy_part, range(0, size, COPY_PART_BYTES)))
    client.complete_multipart_upload(MultipartUpload={"Parts": parts}, **upload)


def _abort(connect: Callable[[], Any], bucket: str, keys: list[str]) -> None:
    client = connect()

    def abort(key: str) -> None:
        pages = client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=key)
        ids = [each["UploadId"] for each in pages.search("Uploads") if each and each["Key"] == key]
        for id in ids:
            with suppress(client.exceptions.NoSuchUpload):
                client.abort_multipart_upload(Bucket=bucket, Key=key, UploadId=id)

    # Key by key, as MinIO lists none by a shorter prefix.
    with ThreadPoolExecutor(10, thread_name_prefix="moeconv") as pool:
        list(pool.map(abort, keys))


def _open_azure(container: str, **options: Any) -> AzureStore:
    parts = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    stated = dict(part.partition("=")[::2] for part in parts)
    found = {name: stated.get(key) or os.environ.get(var) for name, (var, key) in _AZURE.items()}
    options |= {name: value for name, value in found.items() if value}
    return AzureStore(container, **options)


def _abort_none(container: str, keys: list[str]) -> None:
    """Azure drops a blob's unused blocks when the blob is written, or else after a week."""


CLOUDS = {
    "s3": Cloud(
        _open_s3,
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, AWS_REGION and "
        "AWS_ENDPOINT_URL",
        partial(_abort, _s3_client),
        _s3_copy,
    ),
    "gs": Cloud(GCSStore, "GOOGLE_APPLICATION_CREDENTIALS", partial(_abort, xml_client), _copy),
    "az": Cloud(
        _open_azure,
        "AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME and its key",
        _abort_none,
        _copy,
    ),
}
