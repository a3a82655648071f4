"""What holds a launch's commands, and prints them again with their edits: by default, a shell."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from moeconv.launch.credentials import NO_PROGRAM, secret_variables, without_secrets
from moeconv.launch.environment import SHELLS, passed_on
from moeconv.launch.expansion import joined, known, unknown
from moeconv.launch.script import exported_at
from moeconv.launch.shell import CommandLine, Edit, Word

Printed = tuple[str, list[str]]  # with notes on it

_SCRIPT = "\ue000"  # stands for one. It is not printable, so no command has it


@dataclass(frozen=True)
class Rewrite:
    """Of one worker's command."""

    host: "Host"
    edits: Sequence[Edit]
    program: tuple[int, int]  # where the words that start the engine begin and end
    shards: str | None = None  # the variable's new value, which is empty if it must not be set


@dataclass(frozen=True, eq=False)
class Host:
    command: CommandLine
    environment: Mapping[str, Word] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # that a container mounts, by path
    before: Sequence[str] = ()  # the words of what starts it, such as a container's image
    is_container: bool = False  # whose own environment takes the variable

    def received(
        self, statement: int, words: Sequence[Word], inherited: Mapping[str, str]
    ) -> dict[str, str]:
        """The environment of the program that these words of that statement lead up to."""
        start = self._for_shell(inherited)
        values = {name: known(text) for name, text in start.items()}
        values |= {n: v for n, v in self.environment.items() if start.get(n) == v.text}
        _, exported = exported_at(self.command, statement, values)
        return passed_on([word.text for word in words], _texts(exported))

    def _for_shell(self, inherited: Mapping[str, str]) -> dict[str, str]:
        return passed_on(self.before, {**_texts(self.environment), **inherited})

    def printed(self, rewrites: Sequence[Rewrite]) -> Printed:
        """All that was given, with these workers' edits, and with no secret."""
        return _printed(self.command, rewrites)


@dataclass(frozen=True, eq=False, kw_only=True)
class Quoted(Host):
    """The script of a `bash -c`, which is one word of another."""

    outer: CommandLine
    statement: int  # of that one

    @classmethod
    def of(cls, outer: CommandLine, statement: int) -> "Quoted | None":
        if not (found := _script(outer, statement)):
            return None
        host = cls(found[1], outer=outer, statement=statement)
        words, exported = host._start({})
        before = [word.text for word in words]
        passed = passed_on(before, _texts(exported))
        environment = {n: _as_given(n, text, words, exported) for n, text in passed.items()}
        return replace(host, environment=environment, before=before)

    def _start(self, inherited: Mapping[str, str]) -> tuple[Sequence[Word], dict[str, Word]]:
        """The words that start its shell, and what is exported to them."""
        values = {name: known(text) for name, text in inherited.items()}
        words, exported = exported_at(self.outer, self.statement, values)
        return words[: script_index([word.text for word in words])], exported

    def _for_shell(self, inherited: Mapping[str, str]) -> dict[str, str]:
        words, exported = self._start(inherited)
        return passed_on([word.text for word in words], _texts(exported))

    def printed(self, rewrites: Sequence[Rewrite]) -> Printed:
        return _printed(self.outer, rewrites)


def _texts(variables: Mapping[str, Word]) -> dict[str, str]:
    """A value that is not known stays as it was written."""
    return {name: value.text for name, value in variables.items()}


def _as_given(name: str, text: str, words: Sequence[Word], exported: Mapping[str, Word]) -> Word:
    """A variable that a launcher passes on, with all that is in doubt about its value."""
    assigned = (word for word in reversed(words) if f"{name}={text}" in word.text)
    word = next(assigned, exported.get(name))
    return (
        replace(joined([word]), text=text) if word and not word.is_secret else unknown(f"${name}")
    )


def _script(outer: CommandLine, statement: int) -> tuple[Word, CommandLine] | None:
    """What that statement gives to a `bash -c`, unless its own shell puts something into it."""
    words = outer.statements[statement].words
    index = script_index([word.text for word in words])
    if index is None or (word := words[index]).expands:
        return None
    raw = outer.text[word.start : word.stop]
    is_double = re.fullmatch(r'"(?:[^"\\]|\\.)*+"', raw, re.DOTALL)
    return word, CommandLine.of(
        re.sub(r'\\([$`"\\])', r"\1", raw[1:-1]) if is_double else word.text
    )


def _printed(outer: CommandLine, rewrites: Sequence[Rewrite]) -> Printed:
    """A script in quotes loses its secrets by itself, as its variables are no text to its shell."""
    by_script: dict[int | None, list[Rewrite]] = defaultdict(list)
    for each in rewrites:
        by_script[each.host.statement if isinstance(each.host, Quoted) else None].append(each)
    secrets, passed, scripts, stand_ins = dict[str, str](), set[str](), [], []
    for number in range(len(outer.statements)):
        if found := _script(outer, number):
            word, script = found
            new = _edited(script, by_script[number], [], secrets)
            passed |= secret_variables(script.text)
            old = outer.text[word.start : word.stop]
            scripts.append(old if new == script.text else shlex.quote(new))
            stand_ins.append(Edit(word.start, word.stop, verbatim=_SCRIPT))
    advice = " Export each, and pass it into any container: a script in quotes reads it."
    advice = advice if secrets else ""
    text = _edited(outer, by_script[None], stand_ins, secrets, passed)
    text = re.sub(_SCRIPT, lambda _: scripts.pop(0), text)
    names = ", ".join(secrets.values())
    note = f"The command's secrets are not repeated. Before you run it, set {names} in the shell."
    return text, [note + advice] if secrets else []


def _edited(
    command: CommandLine,
    rewrites: Sequence[Rewrite],
    more: Sequence[Edit],
    secrets: dict[str, str],
    passed: Iterable[str] = (),
) -> str:
    edits = [*more, *(edit for each in rewrites for edit in each.edits)]
    start, stop = min((each.program for each in rewrites), default=NO_PROGRAM)
    moved = len(command.edited(e for e in edits if e.stop <= start)) - len(command.text)
    program = start + moved, stop + moved
    return without_secrets(command.edited(edits), program, secrets, passed)[0]


def script_index(words: Sequence[str]) -> int | None:
    """Of the word that a shell among these takes for its script."""
    is_shell = False
    for index, word in enumerate(words[:-1]):
        if is_shell and word[:1] == "-" and word[1:].isalpha() and "c" in word:
            return index + 1 + (words[index + 1] == "--" and index + 2 < len(words))
        is_shell |= word.replace("=", "/").rpartition("/")[2] in SHELLS
    return None
