"""--launch in any of its forms, as the workers that it starts."""

import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from moeconv.errors import Refusal, abbreviate
from moeconv.launch.command import Launch, Pasted, commands_in
from moeconv.launch.host import Host, Quoted
from moeconv.launch.kubernetes import containers_in
from moeconv.launch.manifest_text import LONGEST, Data, parsed
from moeconv.launch.programs import no_command, quoted_command
from moeconv.launch.script import runs_of
from moeconv.launch.shell import CommandLine, shown
from moeconv.launch.syntax import bad_launch

LaunchInput = str | os.PathLike[str] | Sequence[str]

_WORKERS = 32
_COMMENTS = re.compile(r"(?:\s*#[^\n]*)*+\s*")
# How YAML or JSON begins, and no shell's command does.
_DATA = re.compile(r"""---|%YAML|-\s|["']?[\w./-]+["']?:\s|\{\s*["'\w]+:|\{\s*"|\[\s*\{|\[["'\w]"""
                   r"""|\[\s+("[^"\n]*"|'[^'\n]*'|[\w./-]+)\s*,""")  # fmt: skip


def read_workers(given: LaunchInput) -> list[Pasted]:
    """`@FILE#A,B` and `-#A,B` pick some by their names."""
    place, wanted = None, ""
    if isinstance(given, os.PathLike):
        place = f"@{os.fspath(given)}"
    elif isinstance(given, str) and (given == "-" or given.startswith(("@", "-#"))):
        is_whole = "#" not in given or os.path.exists(os.path.expanduser(given[1:]))
        place, _, wanted = (given, "", "") if is_whole else given.rpartition("#")
    text = _read(place) if place else given if isinstance(given, str) else _as_json(given)
    found, unread = _found(text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n"))
    if len(found) > _WORKERS:
        cause = f"--launch has {len(found)} workers; the limit is {_WORKERS}."
        raise Refusal(cause, "Give one deployment.", code="over_limit")
    named = dict(zip(_names([path for path, _ in found]), found, strict=True))
    launches = []
    for name in _chosen(list(named), wanted) if wanted else named:
        _, parse = named[name]
        try:
            launch = parse()
        except Refusal as error:
            raise (in_worker(name, error) if len(found) > 1 else error) from None
        notes = [*launch.assumptions, *unread]
        own = name if len(found) > 1 else ""
        launches.append(replace(launch, name=own, place=place or "@FILE", assumptions=notes))
    return launches


def choosing(launches: Sequence[Launch]) -> str:
    """The option that picks these workers."""
    names = ",".join(launch.name for launch in launches)
    return f"--launch {shlex.quote(f'{launches[0].place}#{names}')}"


def in_worker(name: str, error: Refusal) -> Refusal:
    return Refusal(f"For the worker {name}: {error.cause}", error.remedy, code=error.code)


def _as_json(words: object) -> str:
    if not isinstance(words, Sequence) or isinstance(words, bytes):
        raise bad_launch("`launch` is neither text nor a list of words.", "Give one of those.")
    return json.dumps([str(word) for word in words], ensure_ascii=False)


def _read(place: str) -> str:
    most, label = 4 * LONGEST, f"--launch {shown(place, 200)}"  # bytes, at 4 to a character
    if place == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise bad_launch("--launch - has nothing piped to it.", "Pipe it in, or give @FILE.")
        data = sys.stdin.buffer.read(most + 1)
    else:
        try:
            with open(os.path.expanduser(place[1:]), "rb") as file:
                data = file.read(most + 1)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or "that is no file's name"
            remedy = "Give the path of a command or a manifest after the @."
            raise bad_launch(f"{label} cannot be read: {reason}.", remedy) from None
    _require_short(math.ceil(len(data) / 4))
    try:
        return data.decode(json.detect_encoding(data))  # PowerShell writes UTF-16
    except UnicodeDecodeError:
        raise bad_launch(f"{label} is not text.", "Save it as UTF-8.") from None


def _require_short(length: int) -> None:
    if length > LONGEST:
        cause = f"--launch is too long; the limit is {LONGEST:,} characters."
        raise Refusal(cause, "Give the engine's command or workload alone.", code="over_limit")


Found = list[tuple[Sequence[str], Callable[[], Pasted]]]  # each with the names that lead to it


def _found(text: str) -> tuple[Found, list[str]]:
    """Also a note on each part that may be a worker, and was not understood."""
    _require_short(len(text))
    if not text.strip():
        raise bad_launch("--launch is empty.", "Give a command or a manifest.")
    comments = _COMMENTS.match(text)
    if not _DATA.match(text, comments.end() if comments else 0):
        found, unread = _in_shell(text)
    elif (words := (data := parsed(text)).words) is not None:
        found, unread = _in_shell(shlex.join(words))
    else:
        found, unread = _in_manifest(data)
    if not found:
        raise no_command(text)
    return found, unread


def _in_manifest(data: Data) -> tuple[Found, list[str]]:
    found: Found = []
    unread = []
    for container in containers_in(data):
        commands = commands_in(container.host())
        found += [(container.path, command) for _, command in commands]
        if not commands and any(str(name).endswith("gpu") for name in container.limits):
            name = shown("/".join(container.path), 200)
            unread.append(f"{name} has GPUs, but no command that moeconv knows. It is left out.")
    return found, unread


def _in_shell(text: str) -> tuple[Found, list[str]]:
    outer, unread = CommandLine.of(text), []
    commands, (runs, _) = commands_in(Host(outer)), runs_of(outer, {})
    for run in runs:
        if inner := commands_in(Quoted.of(outer, run.statement)):
            commands = [each for each in commands if each[0] != run.statement]  # as of its image
            commands += [(run.statement, command) for _, command in inner]
        elif word := quoted_command(run):
            line = outer.text.count("\n", 0, word.start) + 1
            unread.append(f"Line {line} has an engine's command inside quotes. It is left out.")
    return [((), command) for _, command in sorted(commands, key=lambda each: each[0])], unread


def _names(paths: Sequence[Sequence[str]]) -> list[str]:
    """Each by the first part of its path in which they differ. Equal ones are numbered."""
    names = [[part for part in path if not all(part in p for p in paths)] for path in paths]
    firsts = [own[:1] for own in names]
    texts = ["/".join(own if firsts.count(own[:1]) > 1 else own[:1]) for own in names]
    texts = [re.sub(r"[^\w./-]", "_", text, flags=re.ASCII)[:120] for text in texts]
    return [
        text if text and texts.count(text) == 1 else f"{text}/{number}".lstrip("/")
        for number, text in enumerate(texts, 1)
    ]


def _chosen(names: Sequence[str], wanted: str) -> list[str]:
    """A part of a name will do."""
    chosen = []
    for part in wanted.split(","):
        matching = [part] if part in names else [n for n in names if part.lower() in n.lower()]
        if not matching:
            raise bad_launch(
                f"--launch has no worker named {shown(part)}.",
                f"Choose from {abbreviate(names, _WORKERS)}." if len(names) > 1 else "It has one.",
            )
        chosen += matching
    return list(dict.fromkeys(chosen))
