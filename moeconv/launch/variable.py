"""Where MOECONV_SHARDS goes in a launch command, so that it reaches the engine."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from moeconv.engines.serving import SHARDS_VARIABLE, quoted
from moeconv.launch.shell import CommandLine, Edit, Word

# Each container's launcher, and its flag for a variable.
CONTAINERS = {
    **dict.fromkeys(("docker", "podman", "nerdctl"), "-e"),
    **dict.fromkeys(("apptainer", "singularity"), "--env"),
}
_VERBS = ("run", "exec", "create")
# Launchers that start their program with another environment than their own.
_ISOLATING = re.compile(
    r"sudo|doas|runuser|ssh|kubectl|oc|ray|mpirun|mpiexec|systemd-run|enroot"
    r"|-i|--ignore-environment|--export(?!=ALL\b)(=.*)?"  # `env -i`, `srun --export`
)
_KEYWORDS = ("time", "if", "then", "else", "while", "until", "do", "{", "!")
_GIVEN = re.compile(rf"(?P<flag>-e|--env=)?{SHARDS_VARIABLE}(?P<value>=.*)?", re.DOTALL)
_IN_LIST = re.compile(rf"(--(?:export|env)=|,){SHARDS_VARIABLE}=[^,]*")


def setting(command: CommandLine, program: Word, location: str) -> list[Edit]:
    """`program` is the first word of the engine's own command."""
    assignment = f"{SHARDS_VARIABLE}={quoted(location)}"
    before = [word for word in command.words if word.start <= program.start]
    own = [word for word in before if word.statement == program.statement]
    edits = [*_in_lists(before, location)]
    edits += [
        Edit(word.start, word.stop, verbatim=f"{given['flag'] or ''}{assignment}")
        for word in before
        if (given := _GIVEN.fullmatch(word.text)) and (given["value"] or word in own)
    ]
    at, launcher = _place(own)
    # What stands before a launcher does not get past it.
    reach = next((word for word in own if launcher and _is_launcher(word)), own[0])
    if not any(edit.start >= reach.start for edit in edits):
        edits.append(Edit(at.start, at.start, verbatim=f"{launcher}{assignment} "))
    return edits


def unsetting(command: CommandLine, program: Word) -> list[Edit]:
    """A statement of its own stays, with the empty value that stands for none."""
    before = [word for word in command.words if word.start <= program.start]
    edits = [*_in_lists(before, "")]
    for index, (word, following) in enumerate(pairwise(before)):
        if not (given := _GIVEN.fullmatch(word.text)):
            continue
        if word.statement == program.statement:
            is_value = index > 0 and before[index - 1].text in ("-e", "--env", "-x")
            edits.append(Edit(before[index - is_value].start, following.start, verbatim=""))
        elif given["value"]:
            edits.append(Edit(word.start, word.stop, [f"{given['flag'] or ''}{SHARDS_VARIABLE}="]))
    return edits


def _in_lists(words: Sequence[Word], location: str) -> Iterator[Edit]:
    """As in `srun --export=ALL,NAME=VALUE`."""
    for word in words:
        if (found := _IN_LIST.search(word.text)) and not _GIVEN.fullmatch(word.text):
            head, tail = word.text[: found.end(1)], word.text[found.end() :]
            yield Edit(word.start, word.stop, [f"{head}{SHARDS_VARIABLE}={location}{tail}"])


def _place(words: Sequence[Word]) -> tuple[Word, str]:
    """The word of the engine's statement that it goes before, and what passes it on."""
    flag = None
    for word, following in pairwise(words):
        flag = CONTAINERS.get(word.name, flag)
        if flag and word.text in _VERBS:
            return following, f"{flag} "
    if any(map(_is_launcher, words[:-1])):
        return words[-1], "env "
    return next(word for word in words if word.text not in _KEYWORDS), ""


def _is_launcher(word: Word) -> bool:
    return word.name in CONTAINERS or any(map(_ISOLATING.fullmatch, (word.name, word.text)))
