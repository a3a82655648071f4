"""Paths as users type them."""

import errno
import os
from pathlib import Path

from moeconv.errors import Refusal


def user_path(location: str | os.PathLike[str]) -> Path:
    """With `~` expanded. As in a shell, a `~name` that is no user's stays as it is."""
    path = Path(os.path.expanduser(location))
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise Refusal(f"{path} leads through links that form a loop. Mend them.") from None
    return path


def real_path(path: Path) -> Path:
    """`Path.resolve` raises RuntimeError on a loop of links before Python 3.13."""
    return Path(os.path.realpath(path))
