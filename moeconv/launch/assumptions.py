"""Notes on what a launch leaves open, and what moeconv takes it to mean."""

import re
from collections.abc import Iterator, Mapping, Sequence

from moeconv.engines.serving import SHARDS_VARIABLE
from moeconv.launch.arguments import Flag, taken_as_values
from moeconv.launch.host import Host
from moeconv.launch.programs import Start
from moeconv.launch.script import Run, unread_in

_MOST = 10  # notes of one kind


def assumptions(
    host: Host,
    runs: Sequence[Run],
    start: Start,
    flags: Sequence[Flag],
    words_before: Sequence[str],
    environment: Mapping[str, str],
) -> list[str]:
    """`words_before`: all that lead up to the engine's arguments, less other workers' own."""
    run = start.run
    earlier = [each for each in runs if each.statement < run.statement]
    before = [*host.before, *(word.text for word in run.words[: start.last])]
    defaults = {name: f.name for f in flags for word in f.words for name in word.defaulted}
    taken = {name: f"--{flag} is taken to have its default" for name, flag in defaults.items()}
    taken |= dict.fromkeys(run.vanished, "it is taken to hold no flags")
    notes = [f"--launch does not set {name[:60]}, so {what}." for name, what in taken.items()]
    notes += [
        f"moeconv does not expand {word.shown}. It is taken as the value of {flag.shown}, and to "
        "hold no flags."
        for flag, word in taken_as_values(run.words[start.last + 1 :], flags)[:_MOST]
    ]
    files = ["--env-file"] if any(text.startswith("--env-file") for text in before) else []
    notes += [
        f"moeconv does not follow `{what}`. It is taken to change no variable that bears on the "
        "sizes or on the engine."
        for what in (*unread_in(earlier)[:_MOST], *files)
    ]
    notes += [
        f"--launch sets {name[:60]} where it does not reach the engine, so it is taken as unset."
        for name in _set_for(start.syntax.engine, " ".join(words_before), host.command.text)
        if name not in environment
    ][:_MOST]
    return notes


def _set_for(engine: str, text: str, script: str) -> Iterator[str]:
    """The engine's variables that `text` assigns. One that the script uses may be its own."""
    used = set(re.findall(r"\$[{(]?(\w+)", script))
    names = re.findall(rf"(?<!\S)({SHARDS_VARIABLE}|{engine.upper()}_\w+)=\S", text)
    return (name for name in dict.fromkeys(names) if name not in used)
