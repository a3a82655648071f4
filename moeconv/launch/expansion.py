"""The variables that a launch sets, put into its words as a shell would put them.

moeconv's own environment is never asked: the server's will be another. What is not known stays as
it was written, and matters only if moeconv has to read that flag.
"""

import ast
import operator
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from moeconv.errors import Refusal
from moeconv.launch.shell import LONGEST, Word, is_flag, part_end

_NAME = r"[A-Za-z_]\w*|[\d@*#?!$]"
_PLAIN = re.compile(rf"\$({_NAME})")
_BRACED = re.compile(rf"\$\{{({_NAME})(?:(:?)([-=+?])(.*))?\}}", re.DOTALL)
_ARRAY = re.compile(r'"?\$\{(\w+)\[[@*]\](?::?-|\+"\$\{\1\[@\]\}")?\}"?|"?\$\{?(@)\}?"?')
_KUBERNETES = re.compile(r"\$\((\w+)\)")
_DEPTH = 20  # of expansions inside each other
_IN_ALL = 20 * LONGEST  # characters: a few lines that double a variable would fill the memory
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: lambda a, b: a - b * int(a / b),
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def known(text: str) -> Word:
    return Word(text, 0, 0, False, "")


def unknown(written: str, lacks: Iterable[str] = ()) -> Word:
    return Word("".join(written.split()), 0, 0, True, "", lacks=tuple(dict.fromkeys(lacks)))


def joined(parts: Sequence[Word], gap: str = "") -> Word:
    return replace(
        known(gap.join(part.text for part in parts)),
        expands=any(part.expands for part in parts),
        lacks=tuple(dict.fromkeys(name for part in parts for name in part.lacks)),
        defaulted=tuple(dict.fromkeys(name for part in parts for name in part.defaulted)),
        doubtful=any(part.doubtful for part in parts),
    )


def either(name: str, values: Sequence[Word | None], deciding: Sequence[str]) -> Word:
    """A variable after branches that moeconv cannot choose from. Flags are kept, but in doubt."""
    given = [value for value in values if value]
    if len({(value.text, value.elements) if value else None for value in values}) == 1:
        return given[0]

    def in_doubt(word: Word) -> Word:
        return replace(word, doubtful=True, lacks=tuple(dict.fromkeys((*word.lacks, *deciding))))

    if any(value.elements is not None for value in given):
        arrays = [as_array(value) for value in values]
        columns = zip(*arrays, strict=False)
        common = [same[0] for same in takewhile(lambda same: len(set(same)) == 1, columns)]
        rest = (in_doubt(word) for array in arrays for word in array[len(common) :])
        return replace(known(""), elements=(*common, *rest))
    if all(is_flag(value.text.strip() or "-a") for value in given):
        longest = max(given, key=lambda value: len(value.text))
        others = [value for value in given if not longest.text.startswith(value.text)]
        return in_doubt(joined([longest, *others], " "))
    return unknown(f"${name}", deciding)


def as_array(value: Word | None) -> tuple[Word, ...]:
    if value and value.elements is not None:
        return value.elements
    return (replace(value, fixed=True),) if value and value.text else ()


class Variables:
    def __init__(self, text: str, environment: Mapping[str, Word]) -> None:
        """`environment` is a container's, which Kubernetes also puts in place of $(NAME)."""
        self.text, self.environment = text, environment
        self.values = ChainMap[str, Word]({}, {"@": replace(known(""), elements=()), **environment})
        self._made = 0

    def words(self, word: Word) -> list[Word]:
        """None, one or several. An array's keep their own places in the text."""
        raw = self.text[word.start : word.stop]
        if "$" not in raw:
            return [word]
        if array := _ARRAY.fullmatch(raw):
            value = self.values.get(name := array[1] or array[2])
            if value and value.elements is not None:
                return list(self.counted(value).elements or ())
            return [replace(word, lacks=(name,), fixed=True)]
        fields: list[list[Word]] = [[]]
        for part, splits in self._parts(raw, "", 0):
            for index, text in enumerate(re.split(r"\s+", part.text) if splits else [part.text]):
                self._count(20)
                fields += [[]] if index else []
                if text or not splits:
                    expands = part.expands and bool(re.search("[$`]", text))
                    fields[-1].append(replace(part, text=text, expands=expands))
        found = [joined(field) for field in fields if field]
        return [
            replace(each, start=word.start, stop=word.stop, shown=word.shown, fixed=len(found) > 1)
            for each in found
        ]

    def unsplit(self, word: Word) -> Word:
        """As in an assignment, or a test."""
        if "$" not in (raw := self.text[word.start : word.stop]):
            return word
        return replace(self._value(raw, 0), start=word.start, stop=word.stop, shown=word.shown)

    def document(self, body: str) -> str:
        """A here-document, in which quotes are plain."""
        return re.sub(r"\$(?:\w+|\{[^{}\n]*\})", lambda found: self._value(found[0], 0).text, body)

    def arithmetic(self, expression: str, depth: int = 0) -> Word:
        inner = self._value(expression, depth + 1)
        names = re.findall(r"(?<![\w$])[A-Za-z_]\w*", "" if inner.expands else inner.text)
        values = {name: self._variable(name) for name in names}
        whole = joined([inner, *values.values()])
        try:
            if not whole.expands and len(inner.text) < 200:
                tree = ast.parse(" ".join(inner.text.split()), mode="eval")
                return replace(whole, text=str(_computed(tree.body, values)))
        except (SyntaxError, ValueError, KeyError, ArithmeticError):
            pass
        lacks = [*whole.lacks, *re.findall(r"(?<![\w$])[A-Za-z_]\w*", inner.text)]
        return unknown(f"$(({expression}))", (n for n in lacks if self._variable(n).expands))

    def counted(self, value: Word, branches: int = 1) -> Word:
        self._count(len(value.text) + 20 * (branches + len(value.elements or ())))
        return value

    def _value(self, raw: str, depth: int) -> Word:
        return joined([part for part, _ in self._parts(raw, "", depth)])

    def _parts(self, raw: str, inside: str, depth: int) -> Iterator[tuple[Word, bool]]:
        """Each with whether the shell splits it at its spaces."""
        position = 0
        while position < len(raw):
            plain = _PLAIN.match(raw, position)
            stop = plain.end() if plain else max(part_end(raw, position, inside), position + 1)
            part, position = raw[position:stop], stop
            if depth > _DEPTH:
                yield unknown(f"${part}"), False
            elif part[0] in "$`" and len(part) > 1:
                value = self._variable(plain[1]) if plain else self._expansion(part, depth)
                self._count(len(value.text))
                yield value, not inside
            elif part[0] == '"' and not inside:
                yield known(""), False
                yield from self._parts(part[1:-1], '"', depth + 1)
            elif part[0] == "'" and not inside:
                for index, text in enumerate(_KUBERNETES.split(part[1:-1])):
                    literal = known(f"$({text})" if index % 2 else text)
                    value = self.environment.get(text, literal) if index % 2 else literal
                    self._count(len(value.text))
                    yield value, False
            elif part[0] == "\\" and (not inside or part[1:] in '$`"\\\n'):
                yield known(part[1:].strip("\n")), False
            else:
                yield known(part), False

    def _variable(self, name: str) -> Word:
        value = self.values.get(name)
        return value if value and value.elements is None else unknown(f"${name}", [name])

    def _expansion(self, part: str, depth: int) -> Word:
        if part.startswith("$((") and part.endswith("))"):
            return self.arithmetic(part[3:-2], depth)
        if found := _KUBERNETES.fullmatch(part):
            return self.environment.get(found[1]) or unknown(part, filter(str.isupper, [found[1]]))
        if not (found := _BRACED.fullmatch(part)):
            return unknown(part)
        name, colon, kind, other = found.groups()
        value, is_set = self._variable(name), name in self.values
        if kind in (None, "?") or (is_set and value.expands):
            return value
        has_one = is_set and bool(value.text or not colon)
        if kind == "+":
            return self._value(other, depth + 1) if has_one else value if not is_set else known("")
        if not has_one:
            value = self._value(other, depth + 1)
            value = value if is_set else replace(value, defaulted=(name, *value.defaulted))
        if kind == "=":
            self.values[name] = value
        return value

    def _count(self, characters: int) -> None:
        self._made += characters
        if self._made > _IN_ALL:
            raise Refusal(
                f"With its variables written out, --launch has over {_IN_ALL:,} characters.",
                "Give the engine's command alone.",
                code="over_limit",
            )


def _computed(node: ast.expr, values: Mapping[str, Word]) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name) if len(values[name].text) < 20:
            return int(values[name].text or "0")
        case ast.UnaryOp(ast.USub(), operand):
            return -_computed(operand, values)
        case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
            return int(_OPERATORS[type(kind)](_computed(left, values), _computed(right, values)))
    raise ValueError
