"""Paths as users type them."""

import errno
import os
import re
from pathlib import Path

from moeconv.errors import Refusal

Location = str | os.PathLike[str]  # a folder, or a Hub id


def is_hub_id(location: Location) -> bool:
    looks_like_one = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(location), re.ASCII)
    return isinstance(location, str) and bool(looks_like_one) and not os.path.lexists(location)


def user_path(location: Location) -> Path:
    """With `~` expanded. As in a shell, a `~name` that is no user's stays as it is."""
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
