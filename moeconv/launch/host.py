"""What holds a launch's commands, and prints them again with their edits: by default, a shell."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from moeconv.launch.credentials import without_secrets
from moeconv.launch.environment import passed_on
from moeconv.launch.expansion import known
from moeconv.launch.script import exported_at
from moeconv.launch.shell import CommandLine, Edit, Word

Printed = tuple[str, list[str]]  # with notes on it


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
        own = {name: value.text for name, value in self.environment.items()}
        start = self._for_shell({**own, **inherited})
        values = {name: known(text) for name, text in start.items()}
        values |= {n: v for n, v in self.environment.items() if start.get(n) == v.text}
        _, exported = exported_at(self.command, statement, values)
        return passed_on([word.text for word in words], exported)

    def _for_shell(self, environment: Mapping[str, str]) -> dict[str, str]:
        return passed_on(self.before, environment)

    def printed(self, rewrites: Sequence[Rewrite]) -> Printed:
        """All that was given, with these workers' edits, and with no secret."""
        text, secrets = self._edited(rewrites)
        if not secrets:
            return text, []
        names = ", ".join(secrets)
        return text, [
            f"The command's secrets are not repeated. Before you run it, set {names} in the shell."
        ]

    def _edited(self, rewrites: Sequence[Rewrite]) -> tuple[str, list[str]]:
        command, edits = self.command, [edit for each in rewrites for edit in each.edits]
        start, stop = min(each.program for each in rewrites)
        moved = len(command.edited(e for e in edits if e.stop <= start)) - len(command.text)
        return without_secrets(command.edited(edits), (start + moved, stop + moved))


@dataclass(frozen=True, eq=False, kw_only=True)
class Quoted(Host):
    """The script of a `bash -c`, which is one word of another."""

    outer: CommandLine
    word: Word

    def _for_shell(self, environment: Mapping[str, str]) -> dict[str, str]:
        number = next(n for n, each in enumerate(self.outer.statements) if self.word in each.words)
        values = {name: known(text) for name, text in environment.items()}
        words, exported = exported_at(self.outer, number, values)
        before = takewhile(lambda word: word.start != self.word.start, words)
        return passed_on([word.text for word in before], exported)

    def _edited(self, rewrites: Sequence[Rewrite]) -> tuple[str, list[str]]:
        script, inner = super()._edited(rewrites)
        edit = Edit(self.word.start, self.word.stop, verbatim=shlex.quote(script))
        text, outer = without_secrets(self.outer.edited([edit]))
        return text, list(dict.fromkeys([*outer, *inner]))


def script_index(words: Sequence[str]) -> int | None:
    """Of the word that a shell among these takes for its script."""
    is_shell = False
    for index, word in enumerate(words[:-1]):
        if is_shell and word[:1] == "-" and word[1:].isalpha() and "c" in word:
            return index + 1 + (words[index + 1] == "--" and index + 2 < len(words))
        is_shell |= word.replace("=", "/").rpartition("/")[2] in ("sh", "bash", "dash", "zsh")
    return None
