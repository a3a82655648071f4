"""A shell command as people paste it. It is only ever read and edited as text, never run."""

import re
import shlex
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from moeconv.engines.serving import quoted
from moeconv.errors import Refusal
from moeconv.launch.credentials import find_secrets
from moeconv.launch.syntax import bad_launch

LONGEST = 100_000  # characters
_HIDDEN = "a word that may hold a secret"

_TOKEN = re.compile(
    r"""(?P<gap>[ \t]+|\\[ \t]*\n|\#[^\n]*|`\#[^`]*`)
      |(?P<end><<-?[ \t]*['"\\]?(?P<document>\w+)['"]?|[0-9]?(?:<<<|[<>]&?)|&&|\|\||;;
               |[;&|)\n]|\((?!\())""",
    re.VERBOSE,
)
# The next part of a word, by what closes the quote or the expansion that it is in.
_PARTS = {
    closer: re.compile(pattern, re.DOTALL | re.VERBOSE)
    for closer, pattern in {
        "": r"""(?P<open>\$[({]|")|`[^`]*`|\$'(?:[^'\\]|\\.)*+'|'[^']*'|\\[^ \t\n]
              |\\[ \t](?![ \t]*\n)|[^\s'"`\\;&|<>()$]+|\$""",
        '"': r"""(?P<close>")|(?P<open>\$[({])|`[^`]*`|\\.|[^"\\$`]+|[$`]""",
        ")": r"""(?P<close>\))|(?P<open>\$\{|["(])|'[^']*'|\\.|[^()"'\\$]+|[$']""",
        "}": r"""(?P<close>\})|(?P<open>\$[({]|")|'[^']*'|\\.|[^}"'\\$]+|[$']""",
    }.items()
}
_CLOSERS = {'"': '"', "(": ")", "{": "}"}
_ARRAY = re.compile(r"\w+\+?=\(")
_BLOCKS = ("if", "while", "until", "for", "case", "{")
# A continued line that has lost its line break: the backslash now joins a space to a word.
_FLATTENED = re.compile(r"""\\[ \t]|(?:'[^']*'|"[^"]*"|[^'"\\])*+\\[ \t](?:--?[A-Za-z]|$)""")
_EXPANDS = re.compile(r"""'[^']*'|\\.|(?P<expansion>[$`])|"(?P<quoted>(?:[^"\\]|\\.)*+)\"""")


@dataclass(frozen=True)
class Word:
    text: str  # without its quotes
    start: int
    stop: int
    expands: bool  # whether the shell would put something else in its place
    shown: str  # for a message
    elements: tuple["Word", ...] | None = None  # of an array that it assigns
    in_array: bool = False
    # Once the variables that the launch sets are put in:
    lacks: tuple[str, ...] = ()  # the others, which it needs, or which decide whether it is there
    defaulted: tuple[str, ...] = ()  # those whose default it takes
    doubtful: bool = False  # whether only some branches of the script give it
    fixed: bool = False  # whether it is one of several from one variable, and cannot be edited

    @property
    def is_secret(self) -> bool:
        return self.shown == _HIDDEN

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
class Statement:
    opener: str  # the separator or the redirection before it
    words: tuple[Word, ...]
    document: str | None = None  # the here-document that its line ends with

    @property
    def is_redirection(self) -> bool:
        return "<" in self.opener or ">" in self.opener


@dataclass(frozen=True)
class CommandLine:
    text: str
    statements: tuple[Statement, ...]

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
        return cls(text, tuple(_Reader(text).statements()))

    def stranded_flag(self, statement: int) -> Word | None:
        """One after this statement that begins a line, or that follows a redirection."""
        for each in self.statements[statement + 1 :]:
            if each.words and each.words[0].text in _BLOCKS:
                break
            words = each.words if each.is_redirection else each.words[:1]
            if flag := next((word for word in words if is_flag(word.text)), None):
                return flag
        return None

    def edited(self, edits: Iterable[Edit]) -> str:
        """All else stays as it was written: quotes, variables, line breaks and comments."""
        pieces, position = [], 0
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.stop)):
            if edit.start < position:  # of an array that two workers share
                continue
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


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0
        secrets = find_secrets(text)
        self.starts = [secret.first.start for secret in secrets]
        self.stops = [secret.last.stop for secret in secrets]

    def statements(self) -> Iterator[Statement]:
        opener, words, documents = "", list[Word](), list[str]()
        in_test = False  # in [[ ]], where && and > separate nothing
        while self.position < len(self.text):
            if not (token := _TOKEN.match(self.text, self.position)):
                is_array = _ARRAY.match(self.text, self.position)
                words.append(self._array(is_array.end()) if is_array else self._word())
                in_test = words[-1].text == "[[" or (in_test and words[-1].text != "]]")
                continue
            self.position, end = token.end(), token["end"]
            if end and in_test:
                words.append(Word(end, *token.span(), False, end))
            elif end and (words or end != "\n" or opener not in ("&&", "||", "|")):
                bodies = [self._document(last) for last in documents if end == "\n"]
                documents = [] if bodies else [*documents, *filter(None, [token["document"]])]
                yield Statement(opener, tuple(words), next(iter(bodies), None))
                opener, words = end, []
        yield Statement(opener, tuple(words))

    def _document(self, last: str) -> str:
        """A here-document's lines are no commands."""
        found = re.compile(rf"^\t*{last}$|\Z", re.MULTILINE).search(self.text, self.position)
        assert found
        body, self.position = self.text[self.position : found.start()], found.end()
        return body

    def _array(self, inside: int) -> Word:
        start, self.position, elements = self.position, inside, []
        while not self.text.startswith(")", self.position):
            if token := _TOKEN.match(self.text, self.position):
                self.position = token.end()
            else:
                elements.append(self._word())
        self.position += 1
        name = self.text[start : inside - 1]
        return Word(name, start, self.position, False, name[:60], tuple(elements))

    def _word(self) -> Word:
        text, start = self.text, self.position
        stop = part_end(text, start, ")", 1) if text.startswith("((", start) else start
        while (after := part_end(text, stop)) != stop:
            stop = after
        if stop == start:
            raise bad_launch(
                "--launch has a quote, a bracket or a backslash that is not closed, at "
                f"{_place(text, start)}.",
                "Close it, or take it out.",
            )
        if _FLATTENED.match(raw := text[start:stop]):
            raise bad_launch(
                f"--launch has a backslash that ends no line, at {_place(text, start)}.",
                "Take each one out. A space that belongs to a word can go in quotes.",
            )
        self.position, plain, near = stop, _unquoted(raw), bisect_right(self.stops, start)
        hidden = near < len(self.starts) and self.starts[near] < stop
        return Word(plain, start, stop, _expands(raw), _HIDDEN if hidden else plain[:60])


def part_end(text: str, start: int, inside: str = "", skip: int = 0) -> int:
    """Of the part of a word that begins there, with all that it nests; `start` if it has no end.

    With `skip`, those characters open the part, and `inside` closes it.
    """
    closers, position = [inside], start + skip
    while part := _PARTS[closers[-1]].match(text, position):
        position = part.end()
        if part.lastgroup == "open":
            closers.append(_CLOSERS[part[0][-1]])
        elif part.lastgroup == "close":
            closers.pop()
        if len(closers) <= (0 if skip else 1):
            return position
    return start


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
