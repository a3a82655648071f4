"""Matching a module's name against a config's list, in each of the ways that the engines do."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

Rule = Literal[
    "exact",
    "regex",  # an entry that starts with `re:` matches from the name's start
    "glob",
    "word",  # a glob matches one word of the name
    "suffix",  # the name ends with the entry's words
    "path",  # the name has the entry's words, anywhere
    "substring",
    "child",  # the entry names something inside the module
]

_WILDCARD = re.compile(r"[*?\[]")


class ModuleList:
    """Indexed, since a config can have an entry for every matrix."""

    def __init__(self, entries: Iterable[object]) -> None:
        self._entries = {entry for entry in entries if isinstance(entry, str)}
        self._lengths = sorted({len(entry) for entry in self._entries})
        self._children: dict[str, str] = {}
        self._globs: dict[str, list[str]] = defaultdict(list)  # by what precedes the wildcard
        self._patterns: dict[str, re.Pattern[str] | None] = {}
        for entry in sorted(self._entries):
            if entry.startswith("re:"):
                self._patterns[entry] = _compiled(entry[3:])
                continue
            if wildcard := _WILDCARD.search(entry):
                self._globs[entry[: wildcard.start()]].append(entry)
            words = entry.split(".", 16)
            self._children |= {".".join(words[:n]): entry for n in range(1, len(words))}

    @property
    def understood(self) -> bool:
        """False if it has a pattern that moeconv does not run."""
        return all(self._patterns.values())

    def find(self, names: Iterable[str], rules: Iterable[Rule]) -> str | None:
        """An entry that matches one of the names by one of the rules."""
        rules = tuple(rules) if self._entries else ()
        return next((e for name in names for rule in rules for e in self._find(name, rule)), None)

    def _find(self, name: str, rule: Rule) -> Iterator[str]:
        words = name.split(".")
        match rule:
            case "regex":
                return (e for e, p in self._patterns.items() if p and p.match(name))
            case "glob":
                heads = (name[:length] for length in range(len(name) + 1))
                globs = (glob for head in heads for glob in self._globs.get(head, ()))
                return (glob for glob in globs if fnmatch.fnmatchcase(name, glob))
            case "word":
                return (e for w in words for e in (*self._find(w, "exact"), *self._find(w, "glob")))
            case "child":
                return filter(None, [self._children.get(name)])
            case "exact":
                pieces = [name]
            case "suffix":
                pieces = [".".join(words[start:]) for start in range(len(words))]
            case "path":
                spans = ((a, b) for b in range(len(words) + 1) for a in range(b))
                pieces = [".".join(words[a:b]) + dot for a, b in spans for dot in ("", ".")]
            case "substring":
                pieces = [name[a : a + n] for n in self._lengths for a in range(len(name) - n + 1)]
        return (piece for piece in pieces if piece in self._entries)


def _compiled(pattern: str) -> re.Pattern[str] | None:
    # An untrusted pattern is not run if it could backtrack for ever. Exporters write none such.
    repeats, choices = sum(map(pattern.count, "*+{")), sum(map(pattern.count, "(?"))
    if repeats > 5 or choices > 10 or re.search(r"\)[*+{]", pattern):
        return None
    try:
        return re.compile(pattern)
    except (re.error, OverflowError):
        return None
