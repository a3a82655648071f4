"""Standard output and error that cannot fail. A dead pipe or a full log must not cost a run."""

import io
import os
import select
import sys
from typing import Any, TextIO

_failures: dict[int, OSError] = {}  # the first of each descriptor


class _Forgiving(io.FileIO):
    """Drops what it cannot write, and tries again with the next line: a disk may be cleared."""

    def write(self, data: Any, /) -> int:
        try:
            while (written := super().write(data)) is None:  # a parent made it non-blocking
                select.select([], [self], [])
            return written
        except OSError as error:
            _failures.setdefault(self.fileno(), error)
            return len(data)


def protect_streams() -> None:
    """For everything that prints in this process, libraries included."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _forgiving(1, sys.__stdout__)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _forgiving(2, sys.__stderr__)


def stdout_failure() -> OSError | None:
    """Why some of what was printed is lost, if it is."""
    sys.stdout.flush()
    return _failures.get(1)


def _forgiving(descriptor: int, stream: TextIO | None) -> TextIO:
    if stream is None:
        # It was closed at the start. Left free, its number would go to a shard, and so would a
        # library's messages. Opened for reading, it still fails every write.
        os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
    return io.TextIOWrapper(
        io.BufferedWriter(_Forgiving(descriptor, "w", closefd=False)),
        encoding=stream.encoding if stream else "utf-8",
        errors="backslashreplace",
        line_buffering=True,
    )
