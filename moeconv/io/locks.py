"""Lock files, on mounts that may have no locks."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path

_ENOTSUPP = 524  # Linux's own, which has no name outside the kernel. Cray DVS answers with it.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL, _ENOTSUPP)


class Lock:
    """The file `lock` in a folder. Both are made by the first holder, and removed by the last."""

    def __init__(self, folder: Path) -> None:
        self._path, self._descriptor = folder / "lock", -1
        self.supported = True

    def acquire(self, *, shared: bool = False) -> bool:
        for _ in range(3):  # its last holder may be removing it just now
            with suppress(FileNotFoundError, FileExistsError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
                self._descriptor = os.open(self._path, flags, 0o666)
                if not self._take(fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
                    break
                if self._is_current():
                    return True
            self._close()
        self._close()
        return False

    def release(self) -> None:
        with suppress(OSError):
            self._take(fcntl.LOCK_UN)  # or two that leave together would both leave the file
            is_idle = os.listdir(self._path.parent) == [self._path.name]
            if is_idle and self._take(fcntl.LOCK_EX) and self._is_current():
                self._path.unlink()
        self._close()
        with suppress(OSError):  # only now, since NFS keeps a deleted file until it is closed
            self._path.parent.rmdir()

    def _is_current(self) -> bool:
        """Its last holder may have removed the file, and a new one made another."""
        return os.path.samestat(os.fstat(self._descriptor), self._path.stat())

    def _take(self, kind: int) -> bool:
        try:
            fcntl.flock(self._descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            self.supported = False
        return True

    def _close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
