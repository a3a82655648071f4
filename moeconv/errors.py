"""The errors that moeconv raises on purpose. Each carries the command's exit status."""

import errno
import sys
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


class Damaged(CheckFailed, Refusal):
    """An output's own record is unreadable. Callers may catch it as a `Refusal` too."""

    exit_code = 1


class Unavailable(MoeconvError):
    """The environment lacks something: a GPU, a library, disk space, the network."""

    exit_code = 3


_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space"),
    errno.EFBIG: "Raise the limit with `ulimit -f`, or write to a filesystem for larger files",
    errno.EMFILE: "Raise the limit with `ulimit -n`, or give fewer --workers",
    errno.ENFILE: "Raise the system's limit, fs.file-max, or give fewer --workers",
}


@contextmanager
def system_errors() -> Iterator[None]:
    """Turn the operating system's errors, and names that it cannot take, into moeconv's own.

    Also works as a decorator.
    """
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        step = _REMEDIES.get(error.errno or 0)
        remedy = f" {step}, then run the same command again." if step else ""
        raise Unavailable(f"{where}{error.strerror or error}.{remedy}") from error
    except UnicodeEncodeError as error:
        name = ascii(error.object[max(0, error.start - 200) : error.end + 50])
        if error.encoding == "utf-8":
            raise Refusal(f"{name} is not valid Unicode. Give it another name.") from error
        if (encoding := sys.getfilesystemencoding()) == "utf-8":
            raise
        raise Unavailable(
            f"{name} cannot be a file's name in this locale, whose encoding is {encoding}. Set "
            "PYTHONUTF8=1."
        ) from error
    except ValueError as error:
        if "embedded null" not in str(error):  # Python gives this no class of its own
            raise
        raise Refusal("A path holds a NUL character, which no file's name can.") from error


@contextmanager
def naming(path: object) -> Iterator[None]:
    """Gives this path to the errors of calls on an open file, which have none."""
    try:
        yield
    except OSError as error:
        name_file(error, path)
        raise


def name_file(error: OSError, path: object) -> None:
    """As `naming`, for the many small reads and writes that a context would slow."""
    if error.errno and not error.filename:
        error.filename = str(path)


def abbreviate(items: Sequence[object], limit: int = 4) -> str:
    """The first few items, for a message that must stay short."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(str(item) for item in items[:limit]) + rest
