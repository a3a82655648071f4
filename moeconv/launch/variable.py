"""Where MOECONV_SHARDS goes in a launch command, so that it reaches the engine."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from moeconv.engines.serving import SHARDS_VARIABLE, quoted
from moeconv.launch.environment import CONTAINERS, LAUNCHERS, passed_on
from moeconv.launch.shell import Edit, Word
from moeconv.launch.syntax import bad_launch

_VERBS = ("run", "exec", "create")
_ISOLATING = re.compile(r"-i|--ignore-environment|--export(?!=ALL\b)(=.*)?")  # of env and srun
_KEYWORDS = ("time", "if", "then", "else", "while", "until", "do", "{", "!")
_GIVEN = re.compile(rf"(?P<flag>-e|--env=)?{SHARDS_VARIABLE}(?P<value>=.*)?", re.DOTALL)
_IN_LIST = re.compile(rf"(--(?:export|env)=|,){SHARDS_VARIABLE}=[^,]*")


def setting(
    earlier: Sequence[Word], own: Sequence[Word], location: str, is_set: bool
) -> list[Edit]:
    """`own` are the words of the engine's statement, up to the first of its own command.

    `is_set`: the container sets it, so that only what would override or drop it must change.
    """
    assignment = f"{SHARDS_VARIABLE}={quoted(location)}"
    removed = _removed(own)
    before = [word for word in (*earlier, *own) if word not in removed]
    edits = [*_in_lists(before, location)]
    edits += [
        Edit(word.start, word.stop, verbatim=f"{given['flag'] or ''}{assignment}")
        for word in before
        if (given := _GIVEN.fullmatch(word.text)) and (given["value"] or word in own)
    ]
    at, launcher = _place(own)
    # What stands before a launcher does not get past it.
    reach = next((n for n, word in enumerate(own) if launcher and _is_launcher(word)), 0)
    starts = {word.start for word in own[reach:]}
    if (any(edit.start in starts for edit in edits) and _reaches(own)) or (is_set and not launcher):
        return edits
    if any(word.start == at.start for word in own[: own.index(at)]):
        raise bad_launch(
            f"--launch has its launcher in {at.shown}, where moeconv cannot add a variable.",
            "Write it out.",
        )
    return [*edits, Edit(at.start, at.start, verbatim=f"{launcher}{assignment} ")]


def unsetting(earlier: Sequence[Word], own: Sequence[Word]) -> list[Edit]:
    """A statement of its own stays, with the empty value that stands for none."""
    edits = [*_in_lists([*earlier, *own], "")]
    for word in earlier:
        if (given := _GIVEN.fullmatch(word.text)) and given["value"]:
            edits.append(Edit(word.start, word.stop, [f"{given['flag'] or ''}{SHARDS_VARIABLE}="]))
    for index, (word, following) in enumerate(pairwise(own)):
        if _GIVEN.fullmatch(word.text) and word not in _removed(own):
            is_value = index > 0 and own[index - 1].text in ("-e", "--env", "-x")
            stop = max(word.stop, following.start)
            edits.append(Edit(own[index - is_value].start, stop, verbatim=""))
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
        flag = CONTAINERS[word.name].giving[0] if word.name in CONTAINERS else flag
        if flag and word.text in _VERBS:
            return following, f"{flag} "
    if words[0].in_array or not _reaches(words) or any(map(_is_launcher, words[:-1])):
        return words[-1], "env "
    return next(word for word in words if word.text not in _KEYWORDS), ""


def _is_launcher(word: Word) -> bool:
    """Whether its program may have another environment than its own."""
    isolates = word.name in LAUNCHERS and not LAUNCHERS[word.name].inherits
    return isolates or word.name in CONTAINERS or bool(_ISOLATING.fullmatch(word.text))


def _reaches(words: Sequence[Word]) -> bool:
    """Whether the variable gets past these words, if it has a value wherever they name it."""
    removed = _removed(words)
    texts = [w.text + ("=" if _GIVEN.fullmatch(w.text) and w not in removed else "") for w in words]
    return SHARDS_VARIABLE in passed_on(texts, {SHARDS_VARIABLE: ""})


def _removed(words: Sequence[Word]) -> list[Word]:
    """The names in `env -u NAME`."""
    return [word for flag, word in pairwise(words) if flag.text in LAUNCHERS["env"].removing]
