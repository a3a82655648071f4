"""Free disk space, on mounts that may not know theirs."""

import errno
import math
import shutil
from pathlib import Path

from moeconv.errors import Unavailable
from moeconv.runtime.progress import size_text


def free_bytes(folder: Path) -> float:
    """Infinite on a mount that reports no size, as a bucket's may. A full disk still has a size."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        usage = shutil.disk_usage(existing)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        return math.inf
    return usage.free if usage.total else math.inf


def require_space(folder: Path, nbytes: int) -> None:
    if (free := free_bytes(folder)) < nbytes:
        raise Unavailable(
            f"Writing to {folder} needs {size_text(nbytes)}, and its disk has {size_text(free)} "
            "free.",
            "Free some space, or write elsewhere.",
            code="no_space",
        )
