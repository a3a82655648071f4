"""The errors that moeconv raises on purpose. Each carries the command's exit status."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class MoeconvError(Exception):
    exit_code = 2


class CheckFailed(MoeconvError):
    """The shards are not what they should be."""

    exit_code = 1


class Refusal(MoeconvError):
    """The input or the options cannot be used. The message names the cause and the remedy."""

    exit_code = 2


class Unavailable(MoeconvError):
    """The environment lacks something: a GPU, a library, disk space, the network."""

    exit_code = 3


@contextmanager
def system_errors() -> Iterator[None]:
    """Turn the operating system's errors into `Unavailable`. Also works as a decorator."""
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = " Free some space, then run the same command again." if full else ""
        raise Unavailable(f"{where}{error.strerror or error}.{remedy}") from error


def some(items: Sequence[object], limit: int = 4) -> str:
    """The first few items, for a message that must stay short."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(str(item) for item in items[:limit]) + rest
