"""An engine's arguments, read as its own parser reads those that bear on the experts.

The engine would stop at a mistyped size, but only after a whole conversion for the default one.
So what is plainly a mistake is refused here.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain, pairwise
from string import digits
from typing import Any

from moeconv.errors import Refusal
from moeconv.io.jsonfile import is_too_deep
from moeconv.launch.shell import Word, is_flag, shown
from moeconv.launch.syntax import Settings, Syntax, bad_launch

_LISTS = ("served-model-name", "lora-paths")  # the other flags take one value at most
_OPTIONAL = ("model-checksum",)  # and these may have none
# Flags that do not bear on the experts, and take no value: the model may come next.
_SWITCH = re.compile(r"--(enable|disable|no|trust|enforce|skip)[-_](?!.*[-_]for[-_]endp)[\w-]+")
# And those that plainly take one.
_VALUED = re.compile(
    r"--(?!use|allow)((max|num)[-_].*|(.*[-_])?(port|host|addr|address|ip|url|size|len|length|rank"
    r"|nnodes|seed|key|token|name|path|dir|backend|parser|config|dtype|utilization|timeout))"
)
_LIKE_JSON = re.compile(r"\s*(\{.*:.*|\[.*\]\s*)", re.DOTALL)
# Flags whose values may have brackets of their own.
_FREE_TEXT = re.compile(r".*(template|patterns?|host|addr|address|name|model|key|token|password)")
_NO_OBJECT = ("", "None")  # which vLLM takes for no value
_DEPTH = 50  # of a JSON value
_DASHES = "\N{HYPHEN}-\N{HORIZONTAL BAR}\N{MINUS SIGN}"  # as editors and chats set them
_TYPESET_FLAG = re.compile(rf"(-[\w-]*)?[{_DASHES}]")
_LIKENESS = 0.92  # a letter or two of a long flag; no flag of a tested release is as like another


@dataclass(frozen=True)
class Flag:
    name: str
    value: Any
    words: Sequence[Word]

    @property
    def is_editable(self) -> bool:
        """In its place. A later flag can still override it."""
        return not any(word.fixed or word.doubtful for word in self.words)


def read_flags(syntax: Syntax, arguments: Sequence[Word]) -> list[Flag]:
    lists = (word for word in arguments if word.expands and word.fixed and "@" in word.text[-3:])
    if hidden := next(chain(lists, (w for w in _after_a_value(arguments) if w.expands)), None):
        raise _may_hold_flags(hidden)
    if typeset := next((word for word in arguments if _TYPESET_FLAG.match(word.text)), None):
        raise bad_launch(f"--launch has {typeset.shown}, with a typeset dash.", "Type it again.")
    flags: list[Flag] = []
    spare: list[Word] = []  # the words that are no flag's value
    for group in _groups(arguments):
        if not is_flag(group[0].text):
            spare += group
        else:
            flag, others = read_group(syntax, group)
            flags += [flag] if flag else []
            spare += others
    named = {flag.name for flag in flags}
    if not (spare or syntax.model_flag or "model" in named):
        spare = _guessed_model(arguments, required="config" not in named)
    if spare and "model" not in named and (spare[0] is arguments[0] or not syntax.model_flag):
        flags.append(Flag("model", spare[0].text, [spare.pop(0)]))
    if spare:
        raise bad_launch(
            f"--launch has {spare[0].shown}, which is neither the model nor a flag's value.",
            "Leave it out. A switch takes no value.",
        )
    models = [word for flag in flags if flag.name == "model" for word in flag.words]
    for previous, word in pairwise(arguments):
        is_spare = word.expands and word not in models and not is_flag(word.text)
        if is_spare and _SWITCH.fullmatch(previous.text):
            raise _may_hold_flags(word)
    for name in ("model", "config"):
        given = [flag.value for flag in flags if flag.name == name]
        if len(set(given) if name == "model" else given) > 1:
            raise bad_launch(f"--launch has more than one --{name}.", "Keep one.")
    return flags


def taken_as_values(arguments: Sequence[Word], flags: Sequence[Flag]) -> list[tuple[Word, Word]]:
    """Each unknown variable after a flag that may be a switch, with that flag."""
    read = {word for flag in flags for word in flag.words}
    return [
        (flag, word)
        for flag, word in pairwise(arguments)
        if word.expands and word.text.startswith(("$", "`")) and word not in read
        if is_flag(flag.text) and not _VALUED.fullmatch(flag.text)
    ]


def _may_hold_flags(word: Word) -> Refusal:
    return bad_launch(
        f"--launch has {word.shown}, which moeconv does not expand, and which may hold flags.",
        _setting(word, "Write them out"),
    )


def _setting(word: Word, remedy: str) -> str:
    names = [name[:60] for name in word.lacks[:5] if name.isidentifier() and not word.is_secret]
    if not names:
        return f"{remedy}."
    return (
        f"{remedy}, or set {' and '.join(names)} in --launch: `{names[0]}=VALUE` on a line before "
        "its first use, or a `value` in the container's `env`."
    )


def _unread(flag: Flag) -> Refusal | None:
    """What to say if moeconv turns out to need this flag."""
    if doubtful := next((word for word in flag.words if word.doubtful), None):
        cause = f"--launch gives --{flag.name} only in some branches of its script."
        return bad_launch(cause, _setting(doubtful, "Give the command of one branch"))
    if (last := flag.words[-1]).expands:
        cause = f"--launch gives --{flag.name} as {last.shown}, which moeconv does not expand."
        return bad_launch(cause, _setting(last, "Write its value"))
    return None


def read_group(syntax: Syntax, group: Sequence[Word]) -> tuple[Flag | None, Sequence[Word]]:
    """A flag and the words after it: the flag, if moeconv reads it, and those that are left."""
    _require_json(group)
    if flag := _flag(syntax, *group):
        return flag, [] if flag.name in _LISTS else group[len(flag.words) :]
    return None, group[1:] if "=" in group[0].text else []


def settings_of(syntax: Syntax, flags: Sequence[Flag]) -> Settings:
    """The last of a flag counts. An object's dotted flags, wherever they are, replace its JSON."""
    last = {flag.name: flag for flag in flags}
    dotted = {name.partition(".")[0] for name in last if "." in name}
    values: dict[str, Any] = {name: {} for name in dotted}
    unexpanded = {}
    for name, flag in last.items():
        if name in dotted:
            continue
        if refusal := _unread(flag):
            unexpanded[name] = refusal
        expands = flag.words[-1].expands
        values[name] = _object(flag) if name in syntax.objects and not expands else flag.value
        if "." in name:
            *owners, key = name.split(".")
            holder = values
            for owner in owners:
                holder[owner] = holder[owner] if isinstance(holder.get(owner), dict) else {}
                holder = holder[owner]
            holder[key] = _parsed(flag.value, otherwise=flag.value)
    return Settings(values, unexpanded)


def _object(flag: Flag) -> dict[str, Any] | None:
    if not isinstance(found := _parsed(flag.value), dict) and flag.value not in _NO_OBJECT:
        raise bad_launch(f"In --launch, --{flag.name} is not a JSON object.", "Correct it.")
    return found


def _parsed(text: str, otherwise: Any = None) -> Any:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return otherwise
    return otherwise if is_too_deep(found, _DEPTH) else found


def _require_json(group: Sequence[Word]) -> None:
    """Of any flag. Inside double quotes, a shell drops JSON's own."""
    spelled, assigns, value = group[0].text.partition("=")
    if _FREE_TEXT.fullmatch(spelled):
        return
    values = [(value, group[0])] if assigns else [(word.text, word) for word in group[1:]]
    for text, word in values:
        if _LIKE_JSON.fullmatch(text) and not word.expands and _parsed(text) is None:
            raise bad_launch(
                f"In --launch, the value of {shown(spelled)} is not valid JSON.",
                "If a shell took out its double quotes, put the JSON in single quotes, save the "
                "command in a file, and give --launch @FILE.",
            )


def long_name(syntax: Syntax, spelled: str) -> str | None:
    """None for a flag that does not bear on the experts."""
    first, *more = spelled.split()
    if more and long_name(syntax, first):  # argparse takes it for no flag
        raise bad_launch(
            f"--launch has {shown(first)} and its value in one word.",
            "Make them two words, or two items of `args`.",
        )
    written, dot, key = spelled.partition(".")
    if not re.fullmatch(r"[\w-]+", written):
        return None
    head = written.replace("_", "-")
    name = _known(syntax, head)
    meant = syntax.mistaken.get(head) or (None if name else _mistyped(syntax, head))
    if meant or (head != written and head.startswith("--") and not syntax.underscores):
        raise bad_launch(
            f"--launch has {shown(written)}, which that engine's tested release does not take.",
            f"Write {shown(meant or head)}.",
        )
    if name and dot and (name not in syntax.objects or key.count(".") > _DEPTH):
        raise bad_launch(f"--{name} has no such members.", "Give it one value.")
    return f"{name}.{key.replace('-', '_')}" if name and dot else name


def _known(syntax: Syntax, head: str) -> str | None:
    """argparse takes any start of a flag that no other flag shares."""
    if head in syntax.flags or not head.startswith("--"):
        return syntax.flags.get(head)
    longer = {name for flag, name in syntax.flags.items() if flag.startswith(head)}
    return longer.pop() if len(longer) == 1 else None


def _mistyped(syntax: Syntax, head: str) -> str | None:
    """What was meant, if this flag of parallelism is misspelled or joined to its number."""
    if (stem := head.rstrip(digits)) != head:
        flag = syntax.mistaken.get(stem) or _known(syntax, stem)
        if flag and flag.endswith("-size"):
            return f"--{flag.removeprefix('--')} {head.removeprefix(stem)}"
    sizes = [flag for flag in syntax.flags if flag.endswith(("-parallel-size", "-parallel"))]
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
        raise bad_launch(
            f"--launch has {first.shown}, with which the engine does not read the file.",
            "Write --config, a space and the file.",
        )
    if name in syntax.switches:
        if assigns:
            raise bad_launch(f"--launch gives --{name} a value.", "Give it alone, or leave it out.")
        if rest and rest[0].expands:
            raise _may_hold_flags(rest[0])
        negated = spelled.startswith(("--no", "--disable")) and name.startswith("enable")
        return Flag(name, not negated, [first])
    if assigns:
        return Flag(name, value, [first])
    if not rest:
        if name in _OPTIONAL:
            return Flag(name, True, [first])
        raise bad_launch(f"--launch gives {shown(spelled)} no value.", "Give it one.")
    return Flag(name, rest[0].text, [first, rest[0]])


def _guessed_model(arguments: Sequence[Word], required: bool) -> list[Word]:
    """Among the words after flags that moeconv does not know."""
    guesses = [
        word
        for previous, word in pairwise(arguments)
        if _SWITCH.fullmatch(previous.text) and not is_flag(word.text)
    ]
    if doubtful := [*(_after_a_value(arguments) if required else ()), *guesses[:-1]]:
        raise bad_launch(
            f"moeconv cannot tell whether {doubtful[0].shown} in --launch is the model or a "
            "flag's value.",
            "Put the model before the flags.",
        )
    return guesses


def _after_a_value(arguments: Sequence[Word]) -> Iterator[Word]:
    """The words that are neither a flag, nor right after one, nor the first."""
    for previous, word in pairwise(arguments):
        if not is_flag(word.text) and (not is_flag(previous.text) or "=" in previous.text):
            yield word
