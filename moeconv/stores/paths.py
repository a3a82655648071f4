"""Paths as users type them."""

import errno
import os
import re
from pathlib import Path

from moeconv.errors import Refusal

Location = str | os.PathLike[str]  # a folder, a Hub id, or a prefix of a bucket

UNREADABLE = {".gguf": "GGUF", **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt", ".pkl"), "pickle")}

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_BUCKET = re.compile(r"(s3|gs|az)://([A-Za-z0-9][\w.-]*)(?:/([^?#\x00-\x1f]*))?")
# A Path turns s3://bucket into s3:/bucket, and may have been made absolute since.
_URL = re.compile(
    r"^\s*([a-z][a-z0-9+.-]{1,30}):/"
    r"|\b([a-z][a-z0-9+.-]{0,30})://"
    r"|(?:^|/|::)(s3[an]?|gs|gcs|az|abfss?|wasbs?|hdfs|oss|r2|hf|https?|file):(?:/|$)",
    re.IGNORECASE,
)


def refuse_url(location: Location, label: str = "The location") -> None:
    """Only the scheme is repeated: the rest may hold a password or a signature."""
    if url := _URL.search(os.fspath(location)):
        raise Refusal(
            f"{label} is a URL ({''.join(url.groups(''))}://), which moeconv cannot use there.",
            "Give a folder's path, a repository on the Hub as owner/name, or a bucket as "
            "s3://, gs:// or az://name/prefix: as text and not a Path, with no user or query.",
            code="unsupported_location",
        )


def without_url_secrets(text: str) -> str:
    """With no user, password or query in any URL."""
    return re.sub(r"://(?:[^\s/]*@)?([^\s?]*)(?:\?\S*)?", r"://\1", text)


def is_bucket_url(location: Location) -> bool:
    return isinstance(location, str) and bool(_BUCKET.fullmatch(location))


def split_bucket_url(location: Location) -> tuple[str, str, str]:
    """Its scheme, its bucket and its prefix, which has no slash at either end."""
    url = _BUCKET.fullmatch(str(location))
    assert url
    path = (url[3] or "").rstrip("/")
    if path and {"", ".", ".."} & set(path.split("/")):
        raise Refusal(
            f"{location} has an empty, `.` or `..` part, which a bucket does not resolve.",
            "Give the prefix in full.",
            code="unsafe_path",
        )
    return url[1], url[2], path


def is_hub_id(location: Location) -> bool:
    return looks_like_hub_id(location) and not os.path.lexists(location)


def looks_like_hub_id(location: Location) -> bool:
    return isinstance(location, str) and bool(_HUB_ID.fullmatch(location))


def user_path(location: Location) -> Path:
    """With `~` expanded. As in a shell, a `~name` that is no user's stays as it is."""
    refuse_url(location)
    path = Path(os.path.expanduser(location))
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise Refusal(
                f"{path} leads through links that form a loop.", "Fix them.", code="unsafe_path"
            ) from None
    return path


def user_place(location: Location) -> Path | str:
    """Where to write: a folder, or a bucket's URL."""
    return str(location).rstrip("/") if is_bucket_url(location) else user_path(location)


def real_path(path: Path) -> Path:
    """`Path.resolve` raises RuntimeError on a loop of links before Python 3.13."""
    return Path(os.path.realpath(path))
