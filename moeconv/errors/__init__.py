"""The errors that moeconv raises on purpose. Each carries a problem, and an exit status."""

import errno
import logging
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from moeconv.errors.problems import HEURISTICS, Code, Problem


class MoeconvError(Exception):
    exit_code = 2
    code: Code = "bad_option"

    def __init__(self, cause: str, remedy: str = "", *, code: Code | None = None) -> None:
        self.code, self.cause, self.remedy = code or self.code, cause, remedy
        super().__init__(str(self.problem))

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(problem.cause, problem.remedy, code=problem.code)

    @property
    def problem(self) -> Problem:
        return Problem(self.code, self.cause, self.remedy)


class CheckFailed(MoeconvError):
    """The shards are not what they should be."""

    exit_code = 1
    code: Code = "damaged_output"


class Refusal(MoeconvError):
    """The input or the options cannot be used. The message names the cause and the remedy."""

    exit_code = 2


class Damaged(CheckFailed, Refusal):
    """An output's own record is unreadable. Callers may catch it as a `Refusal` too."""

    exit_code = 1


class Unavailable(MoeconvError):
    """The environment lacks something: a GPU, a library, disk space, the network."""

    exit_code = 3
    code: Code = "system_error"


def allowed_codes(allow: str | Iterable[str]) -> frozenset[str]:
    """What `--allow` was given."""
    codes = frozenset([allow] if isinstance(allow, str) else allow)
    if others := sorted(codes - set(HEURISTICS)):
        raise Refusal(
            f"--allow takes no {others[0][:40]!r}: only a refusal that rests on a heuristic can be "
            "let through.",
            f"Choose from {', '.join(HEURISTICS)}.",
            code="bad_option",
        )
    return codes


def let_through(
    problems: Iterable[Problem], allow: Collection[str], error: type[MoeconvError] = Refusal
) -> list[str]:
    """Raises the first problem that is not allowed. Else it logs them, and gives their codes."""
    problems = list(dict.fromkeys(problems))
    for problem in problems:
        if problem.code not in allow:
            remedy = problem.remedy
            if problem.code in HEURISTICS:
                remedy += f" If you know that all is well, add --allow {problem.code}."
            raise error(problem.cause, remedy.lstrip(), code=problem.code)
    for problem in problems:
        logging.getLogger("moeconv").warning("Let through as %s: %s", problem.code, problem.cause)
    return sorted({problem.code for problem in problems})


@contextmanager
def collecting(found: list[Problem] | None) -> Iterator[None]:
    """Adds a refusal to `found`, and goes on after the block. With None, it is raised."""
    try:
        yield
    except Refusal as error:
        if found is None:
            raise
        found.append(error.problem)


_FULL = (errno.ENOSPC, errno.EDQUOT)
_REMEDIES = {
    **dict.fromkeys(_FULL, "Free some space"),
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
        raise Unavailable(
            f"{where}{error.strerror or error}.",
            f"{step}, then run the same command again." if step else "",
            code="no_space" if error.errno in _FULL else "system_error",
        ) from error
    except UnicodeEncodeError as error:
        name = ascii(error.object[max(0, error.start - 200) : error.end + 50])
        if error.encoding == "utf-8":
            raise Refusal(
                f"{name} is not valid Unicode.", "Give it another name.", code="unsafe_path"
            ) from error
        if (encoding := sys.getfilesystemencoding()) == "utf-8":
            raise
        raise Unavailable(
            f"{name} cannot be a file's name in this locale, whose encoding is {encoding}.",
            "Set PYTHONUTF8=1.",
            code="system_error",
        ) from error
    except ValueError as error:
        if "embedded null" not in str(error):  # Python gives this no class of its own
            raise
        raise Refusal(
            "A path holds a NUL character, which no file's name can.", code="unsafe_path"
        ) from error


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


def printable(text: object) -> str:
    """Names are untrusted: control characters are shown, never obeyed."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
