"""Paths as users type them."""

import errno
import os
import re
from pathlib import Path

from moeconv.errors import Refusal

Location = str | os.PathLike[str]  # a folder, or a Hub id

UNREADABLE = {".gguf": "GGUF", **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt", ".pkl"), "pickle")}

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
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
            f"{label} is a URL ({''.join(url.groups(''))}://), which moeconv cannot read or write.",
            "Give a folder's path, or a repository on the Hub as owner/name. Mount a bucket, or "
            "copy the folder with the bucket's own tool.",
            code="unsupported_location",
        )


def without_url_secrets(text: str) -> str:
    """With no user, password or query in any URL."""
    return re.sub(r"://(?:[^\s/]*@)?([^\s?]*)(?:\?\S*)?", r"://\1", text)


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


def real_path(path: Path) -> Path:
    """`Path.resolve` raises RuntimeError on a loop of links before Python 3.13."""
    return Path(os.path.realpath(path))
