"""The commands that a script may run, with the variables that it has set by then.

A test of known values picks its branch. After any other, a variable has what each branch gives it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from operator import attrgetter

from moeconv.errors import Refusal
from moeconv.launch.expansion import Variables, as_array, either, joined, known, unknown
from moeconv.launch.shell import CommandLine, Word

Truth = bool | None  # None where moeconv cannot tell

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL | re.ASCII)
_DECLARING = ("export", "local", "declare", "readonly", "typeset")
_READING = ("read", "mapfile", "readarray", "let")  # and so changing the variables that they name
_OPENERS = {"if": "fi", "case": "esac", "{": "}"} | dict.fromkeys(("while", "until", "for"), "done")
_KEYWORDS = {*_OPENERS, *_OPENERS.values(), "then", "elif", "else", "do"}
_FUNCTION = re.compile(r"(?:\(\s*\)|\bfunction[ \t]+\S+)\s*\Z")  # before its brace
_CHAIN = "&&"  # a block that lasts as long as its list of && and ||
_DEPTH = 50
# Kept among the variables, so that they follow the branches too. An empty value means no.
_EXPORTED, _ALL_EXPORTED = "export ", "set -a"
_SETS_ALL = re.compile(r" ([-+])(?:[b-z]*a|[a-z]*o allexport)")
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


@dataclass(frozen=True)
class Run:
    statement: int
    words: Sequence[Word]
    end: int  # where more words can go
    vanished: Sequence[str] = ()  # the variables that are taken to give it no words
    writes: tuple[str, str] | None = None  # a file and its text, by `cat > FILE <<END`


@dataclass
class _Block:
    closer: str
    runs: Truth = True  # this branch
    remains: Truth = True  # whether no earlier branch was taken
    exits: bool = False
    goes_on: bool = False  # whether what follows the next && runs only if this did
    deciding: list[str] = field(default_factory=list)
    outcomes: list[dict[str, Word]] = field(default_factory=list)
    unsettled: dict[str, Word] = field(default_factory=dict)  # in a function, and only there


def runs_of(command: CommandLine, environment: Mapping[str, Word]) -> tuple[list[Run], list[Run]]:
    """Its commands; and its arrays, which may hold one that was pasted without its call."""
    script = _Script(Variables(command.text, environment))
    runs = list(script.runs(command))
    arrays = [(n, value.elements) for n, value in script.arrays.values() if value.elements]
    return runs, [Run(number, words, words[-1].stop) for number, words in arrays]


def exported_at(
    command: CommandLine, statement: int, environment: Mapping[str, Word]
) -> tuple[Sequence[Word], dict[str, Word]]:
    """That statement's words, and the variables that the shell hands to it."""
    script = _Script(Variables(command.text, environment))
    script.export([name for name in environment if name != "@"], True)
    words = next((run.words for run in script.runs(command) if run.statement >= statement), ())
    values = dict(script.variables.values)
    return words, {
        name: value
        for name, value in values.items()
        if values.get(_EXPORTED + name, known("")).text and value.elements is None
    }


def unread_in(runs: Sequence[Run]) -> list[str]:
    """What may set any variable, out of moeconv's sight."""
    found = []
    for first, *rest in (run.words for run in runs if run.words):
        if first.text in ("source", "."):
            found.append(" ".join(word.shown for word in (first, *rest[:1])))
        elif first.text == "eval":
            found.append("eval")
        elif first.text in _DECLARING:  # as in `export $(cat .env)`
            hidden = (word for word in rest if word.expands and not ASSIGNMENT.match(word.text))
            found += (f"{first.text} {word.shown}" for word in hidden)
    return list(dict.fromkeys(found))


class _Script:
    def __init__(self, variables: Variables) -> None:
        self.variables, self.blocks = variables, list[_Block]()
        self.arrays: dict[str, tuple[int, Word]] = {}
        self.status: Truth = True
        self.deciding: list[str] = []  # the variables that would settle it

    def runs(self, command: CommandLine) -> Iterator[Run]:
        for number, statement in enumerate(command.statements):
            if statement.is_redirection:
                continue
            opener, words, before = statement.opener, list(statement.words), self.status
            self._separator(opener)
            if words and words[0].text == "function":
                del words[:2]
            while words and words[0].text in _KEYWORDS:
                keyword = words.pop(0)
                self._keyword(keyword.text, words)
                if keyword.text == "{":
                    self.blocks[-1].unsettled = _set_before_call(command, keyword)
                    self.variables.values.update(self.blocks[-1].unsettled)
            if not words or any(block.runs is False for block in self.blocks):
                continue
            self.deciding = self.deciding if opener in ("&&", "||") else []
            expanded = self._expanded(number, words)
            writes = self._written(command, number) if words[0].text == "cat" else None
            yield Run(number, expanded, words[-1].stop, self._vanished(words), writes)
            result = None if opener == "|" else self._result(words)
            if opener == "||":
                result = _not(_and(_not(before), _not(result)))
            self.status = _and(before, result) if opener == "&&" else result

    def _vanished(self, words: Sequence[Word]) -> list[str]:
        values = (self.variables.unsplit(word) for word in words if word.expands)
        names = [name for value in values if not value.text for name in value.defaulted]
        is_bare = "@" not in self.variables.environment  # as a script's own arguments are
        return names + [word.text for word in words if word.text in ("$@", "${@}") and is_bare]

    def _written(self, command: CommandLine, number: int) -> tuple[str, str] | None:
        after = list(
            takewhile(attrgetter("is_redirection"), command.statements[number + 1 : number + 3])
        )
        names = [word for each in after if each.opener == ">" for word in each.words]
        if len(names) != 1 or after[-1].document is None:
            return None
        return self.variables.unsplit(names[0]).text, self.variables.document(after[-1].document)

    def _separator(self, opener: str) -> None:
        if opener == "|":
            return
        while opener != "&&" and self._is_in(_CHAIN):
            self._close()
        if opener == "&&" and self._is_in(_CHAIN) and not self.blocks[-1].goes_on:
            self._close()
        if opener in ("&&", "||"):
            if not self._is_in(_CHAIN):
                self._open(_CHAIN)
                self._enter(self.status if opener == "&&" else _not(self.status))
                self.blocks[-1].goes_on = opener == "&&" and self.status is None
            return
        if opener == "(":
            self._open(")")
            self._enter(None)
        elif opener == ")" and self._is_in(")"):
            self._close()
        elif opener == ";;" and self._is_in("esac"):
            self._leave()
            self._enter(None)

    def _keyword(self, keyword: str, rest: Sequence[Word]) -> None:
        if keyword in _OPENERS:
            self._open(_OPENERS[keyword])
            self.deciding = []
            if keyword != "if":
                self._enter(None)
            if keyword == "for" and rest:
                self._forget(re.findall(r"\w+", rest[0].text))
        elif self._is_in(keyword):
            self._close()
        elif keyword == "then" and self._is_in("fi"):
            self._enter(self.status)
        elif keyword in ("elif", "else") and self._is_in("fi"):
            self._leave()
            if keyword == "else":
                self._enter(True)

    def _is_in(self, closer: str) -> bool:
        return bool(self.blocks) and self.blocks[-1].closer == closer

    def _open(self, closer: str) -> None:
        if len(self.blocks) == _DEPTH:
            cause = f"--launch has over {_DEPTH} blocks inside each other."
            raise Refusal(cause, "Give the engine's command alone.", code="over_limit")
        self.blocks.append(_Block(closer))
        self.variables.values.maps.insert(0, {})

    def _enter(self, truth: Truth) -> None:
        block = self.blocks[-1]
        block.runs, block.remains = _and(block.remains, truth), _and(block.remains, _not(truth))
        block.deciding += self.deciding if truth is None else []

    def _leave(self) -> None:
        block, scopes = self.blocks[-1], self.variables.values.maps
        if block.runs is not False and not block.exits:
            own = scopes[0].items()
            block.outcomes.append({n: v for n, v in own if v is not block.unsettled.get(n)})
        scopes[0], block.runs, block.exits = {}, block.remains, False

    def _close(self) -> None:
        self._leave()
        block, values = self.blocks.pop(), self.variables.values
        del values.maps[0]
        outcomes = block.outcomes + ([] if block.remains is False else [{}])
        for name in {name for outcome in outcomes for name in outcome}:
            given = [outcome.get(name, values.get(name)) for outcome in outcomes]
            values[name] = self.variables.counted(either(name, given, block.deciding), len(given))

    def _expanded(self, number: int, words: Sequence[Word]) -> list[Word]:
        variables, first = self.variables, words[0].text
        assigns = first in _DECLARING or all(ASSIGNMENT.match(word.text) for word in words)
        expanded = []
        for word in words:
            if not ASSIGNMENT.match(word.text):
                expanded += variables.words(word)
                continue
            expanded.append(word if word.elements is not None else variables.unsplit(word))
            if assigns:
                self._assign(number, expanded[-1])
        self._exports(first, [word.text for word in expanded], assigns)
        if first == "set" and any(word.text == "--" for word in words):
            self._forget(["@"])
        elif first == "printf" and words[2:] and words[1].text == "-v":
            self._forget([word.text for word in expanded[2:3]])
        elif first == "eval":
            self._forget(re.findall(r"\b(\w+)\+?=", " ".join(word.text for word in expanded)))
        elif first == "unset":
            variables.values.update({word.text: known("") for word in words[1:]})
        elif first in ("exit", "return") and self.blocks:
            self.blocks[-1].exits = True
        elif first in _READING:
            self._forget([word.text.partition("=")[0] for word in words[1:]])
        elif not assigns:  # as in ((N += 1)) and A[2]=x
            self._forget(re.findall(r"^\(*\s*(\w+)\s*(?:\[|\+\+|--|[-+*/]=| =[^=])", first))
        return expanded

    def export(self, names: Sequence[str], is_on: bool) -> None:
        mark = known("yes" if is_on else "")
        self.variables.values.update({_EXPORTED + name: mark for name in names})

    def _exports(self, first: str, texts: Sequence[str], assigns: bool) -> None:
        names = [found[1] for text in texts if (found := re.match(r"(\w+)(\+?=|$)", text))]
        names = [name for name in names if name != first]
        options = "".join(text for text in texts if text.startswith("-"))
        is_all = self.variables.values.get(_EXPORTED + _ALL_EXPORTED, known("")).text
        if first == "set":
            for sign in _SETS_ALL.findall(" ".join(texts)):
                self.export([_ALL_EXPORTED], sign == "-")
        elif first == "unset" or (first == "export" and "n" in options):
            self.export(names, False)
        elif first == "export" or (assigns and ("x" in options or is_all)):
            self.export(names, True)

    def _assign(self, number: int, word: Word) -> None:
        found, values = ASSIGNMENT.match(word.text), self.variables.values
        assert found
        name, old = found[1], values.get(found[1]) if found[2] else None
        if word.elements is not None:
            new = [each for element in word.elements for each in self.variables.words(element)]
            new = [replace(each, in_array=True) for each in new]
            array = replace(known(""), elements=(*as_array(old), *new))
            values[name] = self.variables.counted(array)
            self.arrays[name] = number, values[name]
        elif word.is_secret:  # so that no message can repeat it
            self._forget([name])
        else:
            value = joined([*filter(None, [old]), replace(word, text=found[3])])
            values[name] = self.variables.counted(value)

    def _forget(self, names: Sequence[str]) -> None:
        self.variables.values.update({name: unknown(f"${name}") for name in names})

    def _result(self, words: Sequence[Word]) -> Truth:
        first = words[0].text
        if first in ("[", "[[", "test"):
            terms = [self.variables.unsplit(word) for word in words[1:]]
            terms = terms if first == "test" else terms[:-1]
        elif first.startswith("(("):
            terms = [self.variables.arithmetic(first[2:-2]), known("-ne"), known("0")]
        else:
            return True if first in ("true", ":", *_DECLARING) or ASSIGNMENT.match(first) else None
        self.deciding += [name for term in terms for name in (*term.lacks, *term.defaulted)]
        self.deciding = list(dict.fromkeys(self.deciding))[-5:]
        result: Truth = False
        for is_or, group in groupby(terms, lambda term: term.text in ("||", "-o")):
            if not is_or:
                result = _not(_and(_not(result), _not(self._all(list(group)))))
        return result

    def _all(self, terms: Sequence[Word]) -> Truth:
        result: Truth = True
        for is_and, group in groupby(terms, lambda term: term.text in ("&&", "-a")):
            if not is_and:
                result = _and(result, self._test(list(group)))
        return result

    def _test(self, terms: Sequence[Word]) -> Truth:
        if any(term.expands or term.defaulted or term.doubtful for term in terms):
            return None
        match [term.text for term in terms]:
            case [text]:
                return bool(text)
            case ["!", first, *_] if first != "!":
                return _not(self._test(terms[1:]))
            case ["-n" | "-z" as kind, text]:
                return bool(text) == (kind == "-n")
            case [left, "=" | "==" | "!=" as kind, right] if not re.search(r"[*?[]", right):
                return (left == right) == (kind != "!=")
            case [left, kind, right] if kind in _COMPARISONS and (left + right).isdecimal():
                result = self.variables.arithmetic(f"{left}{_COMPARISONS[kind]}{right}")
                return None if result.expands else result.text == "1"
        return None


def _set_before_call(command: CommandLine, brace: Word) -> dict[str, Word]:
    """If that opens a function: the variables that are set after its end, each as not known."""
    text, depth = command.text, 1
    if not _FUNCTION.search(text, max(brace.start - 100, 0), brace.start):
        return {}
    words = (w for each in command.statements for w in each.words if w.start > brace.start)
    while depth and (word := next(words, None)):
        depth += (word.text == "{") - (word.text == "}")
    assigned = filter(None, (ASSIGNMENT.match(text, word.start, word.stop) for word in words))
    return {found[1]: unknown(f"${found[1]}") for found in assigned}


def _not(truth: Truth) -> Truth:
    return None if truth is None else not truth


def _and(one: Truth, other: Truth) -> Truth:
    return False if False in (one, other) else one and other
