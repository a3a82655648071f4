"""A shell command as people paste it. It is only ever read and edited as text, never run."""

import re
import shlex
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from moeconv.engines.serving import quoted
from moeconv.errors import Refusal
from moeconv.launch.credentials import find_secrets
from moeconv.launch.syntax import bad_launch

LONGEST = 100_000  # characters
_HIDDEN = "a word that may hold a secret"

_TOKEN = re.compile(
    r"""(?P<gap>[ \t]+|\\[ \t]*\n|\#[^\n]*|`\#[^`]*`)
      |(?P<end>[0-9]?[<>]|[;&|()\n])
      |(?P<word>(?:\$\([^()]*\)|`[^`]*`|'[^']*'|"(?:[^"\\]|\\.)*+"|\\[^ \t\n]|\\[ \t](?![ \t]*\n)
                  |[^\s'"`\\;&|<>()])++)""",
    re.VERBOSE | re.DOTALL,
)
# A continued line that has lost its line break: the backslash now joins a space to a word.
_FLATTENED = re.compile(r"""\\[ \t]|(?:'[^']*'|"[^"]*"|[^'"\\])*+\\[ \t](?:--?[A-Za-z]|$)""")
_EXPANDS = re.compile(r"""'[^']*'|\\.|(?P<expansion>[$`])|"(?P<quoted>(?:[^"\\]|\\.)*+)\"""")


@dataclass(frozen=True)
class Word:
    text: str  # without its quotes
    start: int
    stop: int
    statement: int  # counts the separators and redirections before it
    expands: bool  # whether the shell would put something else in its place
    shown: str  # for a message

    @property
    def name(self) -> str:
        """Of a program, without its folder."""
        return self.text.rpartition("/")[2]


@dataclass(frozen=True)
class Edit:
    start: int
    stop: int
    words: Sequence[str] = ()
    verbatim: str | None = None  # in place of `words`, with its own quotes and spaces


@dataclass(frozen=True)
class CommandLine:
    text: str
    words: tuple[Word, ...]

    @classmethod
    def of(cls, pasted: str) -> "CommandLine":
        if len(pasted) > LONGEST:
            raise Refusal(
                f"--launch has {len(pasted):,} characters; the limit is {LONGEST:,}.",
                "Give the engine's command alone.",
                code="over_limit",
            )
        text = pasted.replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " ")
        text = re.sub(r"\\[ \t]+\n", "\\\\\n", text.strip().removeprefix("$ "))
        if odd := next((c for c in text if not c.isprintable() and c not in "\n\t"), None):
            raise bad_launch(f"--launch has the control character {odd!a}.", "Remove it.")
        secrets = find_secrets(text)
        starts, stops = [s.first.start for s in secrets], [s.last.stop for s in secrets]
        words, position, statement = [], 0, 0
        while position < len(text):
            if not (token := _TOKEN.match(text, position)):
                raise bad_launch(
                    "--launch has a quote or a backslash that is not closed, at "
                    f"{_place(text, position)}.",
                    "Close it, or take it out.",
                )
            if raw := token["word"]:
                if _FLATTENED.match(raw):
                    raise bad_launch(
                        f"--launch has a backslash that ends no line, at {_place(text, position)}.",
                        "Take each one out. A space that belongs to a word can go in quotes.",
                    )
                plain, near = _unquoted(raw), bisect_right(stops, position)
                hidden = near < len(starts) and starts[near] < token.end()
                label = _HIDDEN if hidden else plain[:60]
                words.append(Word(plain, *token.span(), statement, _expands(raw), label))
            position, statement = token.end(), statement + bool(token["end"])
        return cls(text, tuple(words))

    def stranded_flag(self, statement: int) -> Word | None:
        """One after this statement that begins a line, or that follows a redirection."""
        later = (word for word in self.words if word.statement > statement)
        for _, (first, *rest) in groupby(later, attrgetter("statement")):
            redirected = self.text[: first.start].rstrip(" \t&").endswith(("<", ">"))
            words = [first, *rest] if redirected else [first]
            if flag := next((word for word in words if is_flag(word.text)), None):
                return flag
        return None

    def edited(self, edits: Iterable[Edit]) -> str:
        """All else stays as it was written: quotes, variables, line breaks and comments."""
        pieces, position = [], 0
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.stop)):
            before, new = self.text[position : edit.start], " ".join(map(quoted, edit.words))
            if edit.verbatim is not None:
                new = edit.verbatim
            elif edit.start == edit.stop:
                new = f" {new}" if new else ""
            elif not new:  # with its line, if it had one to itself
                before = re.sub(r"[ \t]*(\\\n[ \t]*)?\Z", "", before)
            pieces += [before, new]
            position = edit.stop
        return "".join(pieces) + self.text[position:]


def is_flag(text: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", text))


def holds_secret(word: str) -> bool:
    return bool(find_secrets(shlex.quote(word)))


def shown(word: str, length: int = 60) -> str:
    """For a message."""
    return _HIDDEN if holds_secret(word) else word[:length]


def _place(text: str, position: int) -> str:
    """Of a word that cannot be read, and so cannot be told from a secret."""
    lines = text[:position].split("\n")
    return f"line {len(lines)} and column {len(lines[-1]) + 1}"


def _unquoted(raw: str) -> str:
    try:
        return " ".join(shlex.split(raw))
    except ValueError:  # an odd quote inside a command substitution
        return raw


def _expands(raw: str) -> bool:
    return any(
        found["expansion"] or re.search(r"(?<!\\)[$`]", found["quoted"] or "")
        for found in _EXPANDS.finditer(raw)
    )
