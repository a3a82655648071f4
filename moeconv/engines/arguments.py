"""An engine's arguments, read as its own parser reads those that bear on the experts.

The engine would stop at a mistyped size, but only after a whole conversion for the default one.
So what is plainly a mistake is refused here.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise
from string import digits
from typing import Any

from moeconv.engines.command_line import Word, is_flag
from moeconv.engines.engine import Syntax
from moeconv.errors import Refusal

_LISTS = ("served-model-name", "lora-paths")  # the other flags take one value at most
# Flags that do not bear on the experts, and seldom take a value: the model may come next.
_SWITCH = re.compile(r"--(enable|disable|no|trust|enforce|skip)[-_][\w-]+")
_DASHES = "\N{HYPHEN}-\N{HORIZONTAL BAR}\N{MINUS SIGN}"  # as editors and chats set them
_TYPESET_FLAG = re.compile(rf"(-[\w-]*)?[{_DASHES}]")
_LIKENESS = 0.92  # a letter or two of a long flag; no flag of a tested release is as like another


@dataclass(frozen=True)
class Flag:
    name: str
    value: Any
    words: Sequence[Word]


def read_flags(syntax: Syntax, arguments: Sequence[Word]) -> list[Flag]:
    if hidden := next((word for word in _after_a_value(arguments) if word.expands), None):
        raise Refusal(
            f"--launch has {hidden.text[:60]}, which moeconv does not expand, and which may hold "
            "flags.",
            "Write them out, or put the command in double quotes for your shell to expand.",
            code="bad_launch",
        )
    if typeset := next((word for word in arguments if _TYPESET_FLAG.match(word.text)), None):
        raise Refusal(
            f"--launch has {typeset.text[:60]}, with a typeset dash.",
            "Type it again.",
            code="bad_launch",
        )
    flags: list[Flag] = []
    spare: list[Word] = []  # the words that are no flag's value
    for group in _groups(arguments):
        if not is_flag(group[0].text):
            spare += group
        elif flag := _flag(syntax, *group):
            flags.append(flag)
            spare += [] if flag.name in _LISTS else group[len(flag.words) :]
        elif "=" in group[0].text:
            spare += group[1:]
    named = {flag.name for flag in flags}
    if not (spare or syntax.model_flag or named & {"model", "config"}):
        spare = _guessed_model(arguments)
    if spare and "model" not in named and (spare[0] is arguments[0] or not syntax.model_flag):
        flags.append(Flag("model", spare[0].text, [spare.pop(0)]))
    if spare:
        raise Refusal(
            f"--launch has {spare[0].text[:60]}, which is neither the model nor a flag's value.",
            "Leave it out. A switch takes no value.",
            code="bad_launch",
        )
    return flags


def long_name(syntax: Syntax, spelled: str) -> str | None:
    """None for a flag that does not bear on the experts."""
    written, dot, key = spelled.partition(".")
    head = written.replace("_", "-")
    name = _known(syntax, head)
    meant = syntax.mistaken.get(head) or (None if name else _mistyped(syntax, head))
    if meant or (head != written and not syntax.underscores):
        raise Refusal(
            f"--launch has {written[:60]}, which that engine's tested release does not take.",
            f"Write {(meant or head)[:60]}.",
            code="bad_launch",
        )
    return f"{name}.{key.replace('-', '_')}" if name and dot else name


def _known(syntax: Syntax, head: str) -> str | None:
    """argparse takes any start of a flag that no other flag shares."""
    if head in syntax.flags or not head.startswith("--"):
        return syntax.flags.get(head)
    longer = {name for flag, name in syntax.flags.items() if flag.startswith(head)}
    return longer.pop() if len(longer) == 1 else None


def _mistyped(syntax: Syntax, head: str) -> str | None:
    """What was meant, if this is a size's flag that is misspelled or joined to its number."""
    if (stem := head.rstrip(digits)) != head:
        flag = syntax.mistaken.get(stem) or _known(syntax, stem)
        if flag and flag.endswith("-size"):
            return f"--{flag.removeprefix('--')} {head.removeprefix(stem)}"
    sizes = [flag for flag in syntax.flags if flag.endswith("-parallel-size")]
    return next(iter(get_close_matches(head, sizes, 1, _LIKENESS)), None)


def _groups(arguments: Sequence[Word]) -> list[list[Word]]:
    """Each flag with the words after it. The first group may have no flag."""
    groups: list[list[Word]] = []
    for word in arguments:
        if is_flag(word.text) or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def _flag(syntax: Syntax, first: Word, *rest: Word) -> Flag | None:
    spelled, assigns, value = first.text.partition("=")
    if not (name := long_name(syntax, spelled)):
        return None
    if name == "config" and first.text != "--config":  # both engines look for that very word
        raise Refusal(
            f"--launch has {first.text[:60]}, with which the engine does not read the file.",
            "Write --config, a space and the file.",
            code="bad_launch",
        )
    if name in syntax.switches:
        if assigns:
            raise Refusal(
                f"--launch gives {spelled} a value.",
                "Give it alone, or leave it out.",
                code="bad_launch",
            )
        if rest and rest[0].expands:
            raise Refusal(
                f"--launch has {rest[0].text[:60]}, which moeconv does not expand.",
                code="bad_launch",
            )
        negated = spelled.startswith(("--no", "--disable")) and name.startswith("enable")
        return Flag(name, not negated, [first])
    if assigns:
        return Flag(name, value, [first])
    if not rest:
        raise Refusal(f"--launch gives {spelled} no value.", code="bad_launch")
    return Flag(name, rest[0].text, [first, rest[0]])


def _guessed_model(arguments: Sequence[Word]) -> list[Word]:
    """Among the words after flags that moeconv does not know."""
    guesses = [
        word
        for previous, word in pairwise(arguments)
        if _SWITCH.fullmatch(previous.text) and not is_flag(word.text)
    ]
    if doubtful := [*_after_a_value(arguments), *guesses[:-1]]:
        raise Refusal(
            f"moeconv cannot tell whether {doubtful[0].text[:60]} in --launch is the model or a "
            "flag's value.",
            "Put the model before the flags.",
            code="bad_launch",
        )
    return guesses


def _after_a_value(arguments: Sequence[Word]) -> Iterator[Word]:
    """The words that are neither a flag, nor right after one, nor the first."""
    for previous, word in pairwise(arguments):
        if not is_flag(word.text) and (not is_flag(previous.text) or "=" in previous.text):
            yield word
