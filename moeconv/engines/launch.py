"""A launch command: what it asks for, and the same command for moeconv's output."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from moeconv.engines.arguments import Flag, long_name, read_flags
from moeconv.engines.command_line import CommandLine, Edit, Word, is_flag
from moeconv.engines.deployment import Settings, Wishes
from moeconv.engines.engine import Engine, Syntax
from moeconv.engines.serving import ENGINES
from moeconv.errors import Refusal
from moeconv.io.paths import user_path

_CONFIG_BYTES = 2**20
_CONTAINERS = ("docker", "podman", "nerdctl", "apptainer", "singularity")
_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Launch:
    engine: Engine
    command: CommandLine
    settings: Settings
    wishes: Wishes
    flags: Sequence[Flag]
    in_file: frozenset[str]  # the flags that its --config sets
    program: Word  # its last word
    end: int  # of the engine's arguments

    @property
    def in_container(self) -> bool:
        return self._comes_after(*_CONTAINERS)

    @property
    def changes_folder(self) -> bool:
        return self._comes_after("cd", "pushd")

    def _comes_after(self, *programs: str) -> bool:
        before = (word for word in self.command.words if word.start < self.program.start)
        return any(word.text.rpartition("/")[2] in programs for word in before)

    def _follows_flags(self, model: Word) -> bool:
        words = self.command.words
        return not is_flag(model.text) and words[words.index(model) - 1] != self.program

    def notes(self) -> Iterator[str]:
        """What the printed command leaves to its user."""
        if self.in_container:
            yield "Mount the output at that path in the container, and add moeconv to its image."
        if "model" in self.settings.unexpanded and "served-model-name" not in self.settings.values:
            yield "Add --served-model-name, if clients ask for the model by its old name."

    def for_output(self, location: str, changes: Mapping[str, Any]) -> str:
        """With these changes by long name: True adds a switch, and None takes a flag out."""
        settings, at = self.settings, self.program.stop
        model = f"./{location}" if location.startswith("-") else location
        # Clients ask for the model by the name that it had.
        unnamed = "served-model-name" not in settings.values and "model" not in settings.unexpanded
        old = settings.get("model") if unnamed else None
        name = {"served-model-name": os.path.expanduser(str(old))} if old else {}
        if stuck := [f for f, value in changes.items() if value is None and f in self.in_file]:
            raise Refusal(
                f"{settings.get('config')} sets {' and '.join(stuck)}, which must be changed for "
                "the output.",
                "Move that from the file to the command, where moeconv can change it.",
                code="bad_launch",
            )
        edits, added = [], []
        for flag, value in {"model": model, "revision": None, **name, **changes}.items():
            values = [] if value is True else [str(value)]
            given = [each.words for each in self.flags if each.name == flag]
            if flag == "model" and given and self._follows_flags(word := given[0][0]):
                edits.append(Edit(word.start, word.stop, []))
                given = []  # with --served-model-name, vLLM wants it first
            edits += [
                Edit(w[0].start, w[-1].stop, _respelled(w[0], values) if value else [])
                for w in given
            ]
            if flag == "model" and not given:
                edits.append(Edit(at, at, [*self.engine.syntax.model_flag, model]))
            elif value and not given:
                added += [f"--{flag}", *values]
        return self.command.edited([*edits, Edit(self.end, self.end, added)])


def _respelled(first: Word, values: list[str]) -> list[str]:
    """A flag as the user wrote it, with other values."""
    if not is_flag(first.text):
        return values
    spelled, assigns, _ = first.text.partition("=")
    return [f"{spelled}={values[0]}"] if assigns else [spelled, *values]


def parse_launch(pasted: str) -> Launch:
    command = CommandLine.of(pasted)
    engine, last = _only_program(command.words)
    program, before = command.words[last], command.words[:last]
    if stranded := command.stranded_flag(program.statement):
        raise Refusal(
            f"--launch has {stranded.text[:60]} after the end of the engine's command. End each "
            "line before it with a backslash, take out comments and <placeholders> there, and put "
            "redirections last.",
            code="bad_launch",
        )
    arguments = [word for word in command.words[last + 1 :] if word.statement == program.statement]
    flags = read_flags(engine.syntax, arguments)
    config = _settings(flags).get("config")
    from_file = list(_from_file(engine.syntax, config)) if config else []
    settings, in_file = _settings([*from_file, *flags]), frozenset(f.name for f in from_file)
    environment = {m[1]: m[2] for word in before if (m := _ASSIGNMENT.fullmatch(word.text))}
    wishes = engine.syntax.wishes(settings)
    wishes = replace(wishes, environment=environment, arguments=tuple(w.text for w in arguments))
    end = [program, *arguments][-1].stop
    return Launch(engine, command, settings, wishes, flags, in_file, program, end)


def _only_program(words: Sequence[Word]) -> tuple[Engine, int]:
    texts = [word.text for word in words]
    starts = list(_programs(texts))
    if not starts and any(any(_programs(text.split())) for text in texts):
        raise Refusal(
            "--launch has the engine's command inside quotes, as for `bash -c`.",
            "Give what is inside them alone.",
            code="bad_launch",
        )
    if len(starts := starts or list(_images(texts))) != 1:
        known = " or ".join(f"`{' '.join(e.syntax.programs[0])}`" for e in ENGINES.values())
        count = f"{len(starts)} commands" if starts else "no command"
        raise Refusal(
            f"--launch has {count} that moeconv knows.", f"Give one {known}.", code="bad_launch"
        )
    return starts[0]


def _programs(words: Sequence[str]) -> Iterator[tuple[Engine, int]]:
    """Each engine's command among the words, with the index of its last word."""
    names = [word.rpartition("/")[2] for word in words]
    for engine in ENGINES.values():
        for program in engine.syntax.programs:
            for start in range(len(words)):
                if tuple(names[start : start + len(program)]) == program:
                    yield engine, start + len(program) - 1


def _images(words: Sequence[str]) -> Iterator[tuple[Engine, int]]:
    """The same for a container image whose entry point is the command, or its first word."""
    for engine in ENGINES.values():
        for index, word in enumerate(words):
            owner, _, name = re.sub("[:@][^/]*$", "", word).rpartition("/")
            if owner and name == engine.syntax.image:
                verb = engine.serve[1] in words[index + 1 : index + 2]
                if verb or not any(each.startswith("--entrypoint") for each in words[:index]):
                    yield engine, index + verb


def _settings(flags: Sequence[Flag]) -> Settings:
    """The last of a flag counts. A JSON object's keys also count as `flag.key`."""
    values, unexpanded = {}, set()
    for flag in flags:
        values[flag.name] = flag.value
        unexpanded.discard(flag.name)
        if any(word.expands for word in flag.words):
            unexpanded.add(flag.name)
        elif flag.name.endswith("-config"):
            values |= {f"{flag.name}.{key}": item for key, item in _object(flag).items()}
    return Settings(values, frozenset(unexpanded))


def _object(flag: Flag) -> dict[str, Any]:
    try:
        found = json.loads(flag.value) if isinstance(flag.value, str) else flag.value
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise Refusal(
            f"--launch gives --{flag.name} as {str(flag.value)[:60]}: not a JSON object.",
            code="bad_launch",
        )
    return found


def _from_file(syntax: Syntax, name: str) -> Iterator[Flag]:
    import yaml

    path = user_path(name)
    if not path.is_file() or path.stat().st_size > _CONFIG_BYTES:
        raise Refusal(
            f"--launch names --config {name}, which is no file here, or is over {_CONFIG_BYTES:,} "
            "bytes.",
            "Run moeconv in the folder that the command is run in.",
            code="bad_launch",
        )
    try:
        document = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise Refusal(
            f"{name} is not valid YAML: {' '.join(str(error).split())[:200]}", code="bad_launch"
        ) from None
    if not isinstance(document, dict | None):
        raise Refusal(f"{name} is not a YAML mapping of flags to values.", code="bad_launch")
    for key, value in (document or {}).items():
        if (flag := long_name(syntax, f"--{key}")) and value is not None:
            if isinstance(value, list | dict) and not flag.endswith("-config"):
                value = "a list"  # it is only tested for, and YAML's aliases can make it vast
            yield Flag(flag, value, [])
