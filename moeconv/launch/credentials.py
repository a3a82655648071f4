"""The tokens, keys and passwords in a shell command, and the command without them.

A secret is known by its name, its place or its shape. The text need not be a valid command.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count
from typing import NamedTuple

# Secrets are looked for in the text less its quotes. There, these stand for a gap between words,
# the end of a statement, a $ or ` that the shell leaves alone, and the = that assigns an array.
_GAP, _END, _PLAIN, _ARRAY = "\0", "\1", "\2", "\3"
_PIECE = re.compile(
    r"""(?P<comment>(?<![^\s;&|()])\#[^\n]*|`\#[^`]*`)
      |'(?P<single>[^']*)'?
      |"(?P<double>(?:[^"\\]|\\.)*+)"?
      |(?P<bare>\\?.)""",
    re.VERBOSE | re.DOTALL,
)
_DOCUMENT = re.compile(r"""<<-?[ \t]*['"\\]?(\w+)[^\n]*(\n.*?)(?:\n\t*\1$|\Z)""", re.DOTALL | re.M)
_CHARACTER = {
    "comment": re.compile(r"[^'\"]"),
    "single": re.compile(r".", re.DOTALL),
    "double": re.compile(r'\\[$`"\\\n]|.', re.DOTALL),
    "bare": re.compile(r".+", re.DOTALL),
}

_NAME = re.compile(r"[\w.-]+", re.ASCII)
_SECRET_NAME = re.compile(
    r"""(token|_keys?|apikey|accesskey|_pat|_pass|\w_pwd|_auth|authorization|_sig|signature|_sas
         |key_id|cookie|_otlp_(\w+_)?headers|_pw|_creds?|credentials?|webhook)
        (_\d*|\d+|_b|_read|_write|_ro|_rw|_prod|_value|_json|_b64|_base64)?$
      |webhook_ur[il]
      |secret|passw(or)?d|passphrase|(hf|access|auth|bearer)_token_|api_key_""",
    re.VERBOSE,
)
_OTHER_NAME = re.compile(
    r"""_(per|[be]os|pad|unk|mask|sep|cls|image|video|audio|start|end|stop|first|think)_token$
      |_(public|cache|sort|prefix|routing|hash)_keys?$
      |_(file|path|dir|name|(?<!webhook_)url|header|stdin)$|^_(enable|disable|no|allow)_""",
    re.VERBOSE,
)
# Credentials are often given as a file. A key is not, and may begin with a slash.
_MAY_BE_FILE = re.compile(r".*CRED(ENTIAL)?S?")
_FILE = re.compile(r"(~|\.\.?|\$\w+|\$\{\w+\})?/[^:@]*|[\w./-]+\.(json|ya?ml|ini|conf|pem)")
# argparse takes any start of a flag. Each is the shortest that is no other flag, and the whole.
_ABBREVIATED = {
    "--api": "--api-key",
    "--adm": "--admin-api-key",
    "--hf-t": "--hf-token",
    "--ssl-keyfile-": "--ssl-keyfile-password",
}
_SEVERAL = "api_key"  # this flag may have more values than one

_SCHEME = r"(?:(?:Bearer|Basic|token)(?:[ \0]|%20))?"
_WORD = r"(?!--|-[\w.=]{0,11}(?![^\0\1]))(?P<value>[^\0\1]+)"  # anything but a flag
_NEXT_WORD = re.compile(rf"\0+{_WORD}")
_WHOLE_VALUE = re.compile(rf"={_SCHEME}(?P<value>[^\0\1]+)")
_QUOTED_FLAGS_VALUE = re.compile(r" +(?!--)(?P<value>[^\0\1\s]+)")
# In a list of words that is itself text: JSON, Python or YAML.
_LISTED_VALUE = re.compile(
    r"""\\?["']?(?:(?P<flow>,)[\s\0]*|[\1\n][\s\0]*-[ \0])\\?["']?"""
    r"""(?!--)(?P<value>[^\0\1\s,\]"'\\]++)(?(flow)(?=\\?["']?[,\]]))"""
)
# After a name inside a word: in a URL or a list, a header, JSON, or JSON inside a JSON string.
_INNER_VALUES = [
    re.compile(pattern)
    for pattern in (
        rf'={_SCHEME}(?P<value>[^\0\1\s&;,"\\]+)',
        rf':[ \0]+{_SCHEME}(?P<value>(?:\$\{{\w+\}}|[^\0\1\s,}}"])++)',
        rf'"\s*:\s*"{_SCHEME}(?P<value>(?:[^"\\\0\1]|\\.)++)',
        rf'\\"\s*:\s*\\"{_SCHEME}(?P<value>[^"\\\0\1]+)',
        r'\\?"\s*:\s*(?P<value>-?\d+|\[[^\]\0\1]{1,4096}\])',
    )
]
_DEFAULT = re.compile(r":?[-=](?P<value>(?:\$\{[^\1{}]*\}|[^\1}])++)")  # in ${NAME:-...}
_UNQUOTED_MEMBER = re.compile(r":(?P<value>[^\0\1,}]+)")  # of JSON that has lost its quotes
_BY_SHAPE = {
    # A password may have a slash. After a web server's name, `:80/` is a port and a path.
    "URL_CREDENTIALS": r'://(?P<value>[^/\0\1\s"]+(?=@(?!sha256:))'
    r"|(?:(?<!http://)(?<!https://)|(?![\w.-]+:\d+/))"
    r'[^/:@\[\0\1\s"]*:(?:(?!://)[^@\0\1\s"])+)@(?!sha256:)',
    "LOGIN": r'=(?!mailto:)(?P<value>[\w.-]+:[^/@=\0\1\s"]+)@(?!sha256:)\w',  # with no scheme
    "WEBHOOK": r"(?:hooks\.slack\.com|discord(?:app)?\.com/api/webhooks|webhook\.office\.com)/"
    r"""(?P<value>[^\0\1\s,"'\\]+)""",
    "PRIVATE_KEY": r"(?P<value>-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^\0\1\"]+)",
    "BEARER_TOKEN": r"\bBearer[ \0](?P<value>[^\0\1\s,\"'\\]+)",
    "PASSWORD": r"\b(?:login\0[^\1]{0,200}?(?<=\0)-p|sshpass\0+-p"
    rf"|redis-cli\0[^\1]{{0,200}}?(?<=\0)-a)\0+{_WORD}",
    "CREDENTIALS": rf"\bcurl\0[^\1]{{0,500}}?(?<=\0)(?:-u|--user)\0+{_WORD}",
    "WANDB_API_KEY": rf"\bwandb\0+login\0+(?:(?:--host\0+|--)[^\0\1]+\0*)*+{_WORD}",
    "HF_TOKEN": r"(?<![\w/])(?P<value>hf_[A-Za-z0-9]{20,})",
    "TOKEN": r"(?<![\w/-])(?P<value>(?:sk-|nvapi-|glpat-|xox[abp]-|gh[pousr]_|github_pat_)"
    r"[\w-]{0,40}?[A-Za-z0-9]{16}[\w-]*|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)",
}
_REFERENCE = re.compile(
    r"(?:[^:]*:)?(?:\$(\w+)|\$\{(\w+)(?::?\?[^}]*|:?-|\[[@*]\])?\})|.*(?:\$\(|`).*"
)
_VARIABLE = re.compile(r"\$\{?(\w+)")
_ASSIGNMENT = re.compile(
    r"(?:(?<![^\0\1])|(?<=--env=))(\w+)(?:=(?P<value>[^\0\1]+)|(?=\003\001(?P<elements>[^\1]+)))"
)
_HOLDS_FLAG = re.compile(r"(?<![^\0 ])(--[a-z]|-[a-z]{1,3}(?![^\0 =]))")
_SETTING = re.compile(r"[01]|true|false|null|none|on|off", re.IGNORECASE)
NO_PROGRAM = (-1, 0)


class _Place(NamedTuple):
    """Where a character was written, and the quote that is open before it and after it."""

    start: int
    stop: int
    before: str
    after: str
    in_comment: bool


class _Found(NamedTuple):
    start: int
    stop: int
    name: str


@dataclass(frozen=True)
class Secret:
    name: str  # for an environment variable
    value: str
    first: _Place
    last: _Place


def find_secrets(
    text: str, program: tuple[int, int] = NO_PROGRAM, passed: Iterable[str] = ()
) -> list[Secret]:
    """In order. `program` is where the words that start the engine begin and end. `passed` names
    the variables that another text uses as secrets."""
    flat, places = _flattened(_DOCUMENT.sub(_without_odd_quotes, text))
    since = sum(place.start < program[1] for place in places)
    found = [*_by_name(flat, since), *_by_shape(flat)]
    found = [each for each in found if places[each.start].start != program[0]]  # after a switch
    references = [_REFERENCE.fullmatch(flat, each.start, each.stop) for each in found]
    found = [each for each, match in zip(found, references, strict=True) if not match]
    found += _assigned(flat, [*(each[1] or each[2] for each in references if each), *passed])
    merged: list[_Found] = []
    for each in sorted(found, key=lambda each: each.start):
        if merged and each.start < merged[-1].stop:
            merged[-1] = merged[-1]._replace(stop=max(each.stop, merged[-1].stop))
        else:
            merged.append(each)
    return [
        Secret(name, flat[start:stop], places[start], places[stop - 1])
        for start, stop, name in merged
        if not _SETTING.fullmatch(flat, start, stop)
    ]


def secret_variables(text: str) -> set[str]:
    """Those that it uses as secrets, such as K in `--api-key $K`."""
    used = dict.fromkeys(_VARIABLE.findall(text))
    probe = "".join(f"{name}=secret;" for name in used)
    return {each.name for each in find_secrets(probe + text) if each.last.stop <= len(probe)}


def without_secrets(
    text: str,
    program: tuple[int, int] = NO_PROGRAM,
    variables: dict[str, str] | None = None,
    passed: Iterable[str] = (),
) -> tuple[str, list[str]]:
    """The command with a variable in each secret's place, and those variables.

    The shell stops if one is unset: with an empty --api-key, a server would be open to all.
    `variables` has those of the launch's other texts, by their secrets, and gains these.
    """
    variables = {} if variables is None else variables
    taken = {*_VARIABLE.findall(text), *variables.values()}
    pieces, position = [], 0
    for secret in find_secrets(text, program, passed):
        first, last = secret.first, secret.last
        if first.in_comment:
            new = "..."
        else:
            if secret.value not in variables:
                own = text.endswith(f"{secret.name}=", 0, first.start)  # it is being assigned
                free = own and secret.name not in variables.values()
                unused = (name for name in numbered(secret.name) if name not in taken)
                variables[secret.value] = secret.name if free else next(unused)
                taken.add(variables[secret.value])
            new = f'{first.before}"${{{variables[secret.value]}:?}}"{last.after}'
        pieces += [text[position : first.start], new]
        position = last.stop
    return "".join(pieces) + text[position:], [*variables.values()]


def numbered(name: str) -> Iterator[str]:
    return chain([name], (f"{name}_{number}" for number in count(2)))


def _without_odd_quotes(document: re.Match[str]) -> str:
    """An apostrophe in a here-document opens no quote."""
    if document.end(2) == document.end():  # it has no last line, and may be none
        return document[0]
    body = document[2]
    for quote in "'\"":
        body = body.replace(quote, "?") if body.count(quote) % 2 else body
    start, stop = (each - document.start() for each in document.span(2))
    return document[0][:start] + body + document[0][stop:]


def _flattened(text: str) -> tuple[str, list[_Place]]:
    characters: list[str] = []
    places, in_array = [], False  # where a line's end is only a gap
    for piece in _PIECE.finditer(text):
        kind = str(piece.lastgroup)
        quote, (start, stop) = {"single": "'", "double": '"'}.get(kind, ""), piece.span(kind)
        for match in _CHARACTER[kind].finditer(text, start, stop):
            if match[0] == "\\\n":
                continue
            is_mark = kind == "comment" and (match.start() == start or match[0] == "`")
            opens = kind == "bare" and match[0] == "(" and characters[-1:] != ["$"]
            if kind == "bare" and match[0] in "()":
                in_array = opens and characters[-1:] == ["="]
                if in_array:
                    characters[-1] = _ARRAY
            written = " " if in_array and (kind, match[0]) == ("bare", "\n") else match[0]
            characters.append(_END if is_mark or opens else _meaning(written, kind))
            # A piece's first and last characters take its quotes with them.
            left = (piece.start(), "") if quote and match.start() == start else None
            right = (piece.end(), "") if quote and match.end() == stop else None
            begin, before = left or (match.start(), quote)
            end, after = right or (match.end(), quote)
            places.append(_Place(begin, end, before, after, kind == "comment"))
    return "".join(characters), places


def _meaning(written: str, kind: str) -> str:
    if kind == "single" or len(written) > 1:
        return _PLAIN if written[-1] in "$`" else written[-1]
    if kind == "double":
        return written
    return _END if written in ";&|<>)\n" else _GAP if written.isspace() else written


def _by_name(flat: str, arguments: int) -> Iterator[_Found]:
    done = 0
    for match in _NAME.finditer(flat):
        if match.start() < done or not (name := _secret_name(match[0])):
            continue
        is_flag, previous = match[0].startswith("-"), flat[match.start() - 1 : match.start()]
        if is_flag:
            forms = [_WHOLE_VALUE, _NEXT_WORD, _QUOTED_FLAGS_VALUE, _LISTED_VALUE]
        elif flat.endswith("${", 0, match.start()):
            forms = [_DEFAULT]
        elif previous in (_GAP, _END, "") or flat.endswith("--env=", 0, match.start()):
            forms = [_WHOLE_VALUE, *_INNER_VALUES]
        else:
            forms = [*_INNER_VALUES, _UNQUOTED_MEMBER] if previous in "{," else _INNER_VALUES
        value = next(filter(None, (form.match(flat, match.end()) for form in forms)), None)
        several = is_flag and name.lower() == _SEVERAL and match.start() >= arguments
        while value:
            if not (_MAY_BE_FILE.fullmatch(name) and _FILE.fullmatch(value["value"])):
                yield _Found(*value.span("value"), name)
            done = value.end()
            value = _NEXT_WORD.match(flat, done) if several else None


def _secret_name(written: str) -> str | None:
    """As an environment variable's name, if it is a secret's."""
    dashed = written.replace("_", "-")
    wholes = (w for s, w in _ABBREVIATED.items() if dashed.startswith(s) and w.startswith(dashed))
    name = re.sub(r"^-e(?=[A-Z])", "", next(wholes, written)).rpartition(".")[2]
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.lstrip("-"))
    words = f"_{name.lower()}"
    if not _SECRET_NAME.search(words) or _OTHER_NAME.search(words):
        return None
    return f"_{name.upper()}" if name[0].isdigit() else name.upper()


def _assigned(flat: str, names: list[str]) -> Iterator[_Found]:
    """In `A=abc; T=$A; ... --api-key $T`, the secret is A's value. Flags may follow a key."""
    values = defaultdict(list)
    for match in _ASSIGNMENT.finditer(flat):
        values[match[1]].append(match.span(str(match.lastgroup)))
    while names:
        for start, stop in values.pop(name := names.pop(), ()):
            if _HOLDS_FLAG.search(flat[start:stop]):
                continue
            for word in re.compile(r"[^\0]+").finditer(flat, start, stop):
                if further := _REFERENCE.fullmatch(word[0]):
                    names.append(further[1] or further[2])
                else:
                    yield _Found(*word.span(), name)


def _by_shape(flat: str) -> Iterator[_Found]:
    for name, pattern in _BY_SHAPE.items():
        for match in re.finditer(pattern, flat):
            yield _Found(*match.span("value"), name)
