"""A client for the requests to GCS that obstore lacks. GCS's XML API takes them as S3 does."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_ACCOUNT_FILES = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT")


def xml_client() -> Any:
    """With obstore's settings, in its order. It serves for as long as one token lasts."""
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.session import Session

    path = next(filter(None, map(os.environ.get, _ACCOUNT_FILES)), None)
    key = Path(path).read_text() if path else os.environ.get("GOOGLE_SERVICE_ACCOUNT_KEY")
    account = json.loads(key or "{}")
    endpoint = os.environ.get("GOOGLE_BASE_URL") or account.get("gcs_base_url")
    config = Config(signature_version=UNSIGNED, s3={"addressing_style": "path"})
    client = Session().create_client(
        "s3", "auto", endpoint_url=endpoint or "https://storage.googleapis.com", config=config
    )
    if token := os.environ.get("GOOGLE_BEARER_TOKEN") or _token(account):
        header = {"Authorization": f"Bearer {token}"}
        client.meta.events.register(
            "before-send", lambda request, **_: request.headers.update(header)
        )
    return client


def _token(account: dict[str, Any]) -> Any:
    if account.get("disable_oauth"):
        return None
    import google.auth
    from google.auth.transport.requests import Request
    from google.oauth2.service_account import Credentials

    if account:
        credentials = Credentials.from_service_account_info(account, scopes=_SCOPES)
    else:
        with warnings.catch_warnings(action="ignore"):  # that a user has no quota project
            credentials, _ = google.auth.default(_SCOPES)
    credentials.refresh(Request())
    return credentials.token
