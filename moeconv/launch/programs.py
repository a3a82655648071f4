"""Where a script starts an engine."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from moeconv.errors import Refusal
from moeconv.launch import sglang, vllm
from moeconv.launch.script import ASSIGNMENT, Run
from moeconv.launch.shell import Word
from moeconv.launch.syntax import Syntax, bad_launch

SYNTAXES = {syntax.engine: syntax for syntax in (vllm.SYNTAX, sglang.SYNTAX)}

_TALKING = ("echo", "printf")  # which only repeat a command


@dataclass(frozen=True)
class Start:
    syntax: Syntax
    run: Run
    last: int  # the index of the last word that names the program


def starts_in(runs: Sequence[Run], arrays: Sequence[Run]) -> list[Start]:
    found = _starts(runs) or _starts(arrays)
    # An array may also be given to a function that logs it.
    called = [s for s in found if s.run.words[0].in_array]
    logged = {s.run.words[s.last] for s in called}
    return [s for s in found if s in called or s.run.words[s.last] not in logged]


def _starts(runs: Sequence[Run]) -> list[Start]:
    found = []
    for run in runs:
        words = [word.text for word in run.words]
        if words and run.words[0].name not in _TALKING:
            found += [
                Start(syntax, run, last)
                for syntax, last in list(_programs(words)) or _images(words)
                if not any(word.startswith("--help") for word in words[last:])
            ]
    return found


def names_an_engine(text: str) -> bool:
    return any(_programs(text.replace("\\\n", " ").split()))


def quoted_command(run: Run) -> Word | None:
    """A word that is an engine's whole command, as `ssh` or `eval` takes one."""
    if not run.words or run.words[0].name in _TALKING:
        return None
    words = (word for word in run.words if " -" in word.text and not ASSIGNMENT.match(word.text))
    return next((word for word in words if names_an_engine(word.text)), None)


def no_command(text: str) -> Refusal:
    if names_an_engine(re.sub("['\"]", " ", text)):
        return bad_launch(
            "--launch has the engine's command inside quotes, or in a branch that is not taken.",
            "Give that command alone.",
        )
    known = ", ".join(f"`{' '.join(each.programs[0])}`" for each in SYNTAXES.values())
    return bad_launch(
        "--launch has no command that moeconv knows.",
        f"Give {known} or one of Dynamo's workers; in a container, as its `command`. For a file, "
        "give --launch @FILE.",
    )


def _programs(words: Sequence[str]) -> Iterator[tuple[Syntax, int]]:
    """Each engine's command among the words, with the index of its last word."""
    names = [word.rpartition("/")[2] for word in words]
    for syntax in SYNTAXES.values():
        for program in syntax.programs:
            for start in range(len(words)):
                if tuple(names[start : start + len(program)]) == program:
                    yield syntax, start + len(program) - 1


def _images(words: Sequence[str]) -> Iterator[tuple[Syntax, int]]:
    """The same for a container image whose entry point is the command, or its first word.

    A launcher runs it, or it is the first word, as in a pod. Elsewhere it is only named.
    """
    for syntax in SYNTAXES.values():
        for index, word in enumerate(words):
            owner, _, name = re.sub("[:@][^/]*$", "", word).rpartition("/")
            is_run = {"run", "create"} & {*words[:index]} if index else not ASSIGNMENT.match(word)
            if owner and name == syntax.image and is_run:
                verb = syntax.programs[0][1] in words[index + 1 : index + 2]
                if verb or not any(each.startswith("--entrypoint") for each in words[:index]):
                    yield syntax, index + verb
