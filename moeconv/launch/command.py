"""A launch command: what it asks for, and the same command for moeconv's output."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from moeconv.checkpoint.files.config import Config
from moeconv.engines.engine import Engine, as_words
from moeconv.engines.layer_context import EngineArgs
from moeconv.engines.serving import as_argument, find_engine, quoted
from moeconv.errors import Refusal
from moeconv.launch import sglang, variable, vllm
from moeconv.launch.arguments import Flag, read_flags, settings_of
from moeconv.launch.config_file import read_config_file
from moeconv.launch.credentials import without_secrets
from moeconv.launch.shell import CommandLine, Edit, Word, holds_secret, is_flag
from moeconv.launch.syntax import Changes, Settings, Syntax, bad_launch
from moeconv.parallel import ParallelConfig
from moeconv.stores.paths import is_hub_id, user_path

_SYNTAXES = {syntax.engine: syntax for syntax in (vllm.SYNTAX, sglang.SYNTAX)}

# A release in an image's tag, which may go on with the CUDA version or the platform.
_TAG = r"v?(\d+(?:\.\d+){2,3}(?:rc\d+)?(?:\.post\d+)?)(?:[-_@].*)?"
_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)
_SPECULATES = re.compile(r"--spec|-sc\b|--config\b")
_OWN_DRAFT = re.compile(r"(^|[=:\"' ])(\w*mtp|nextn|dspark)($|[\"',} ])", re.IGNORECASE)


@dataclass(frozen=True)
class Launch:
    """An engine's flags, as values."""

    engine: Engine
    syntax: Syntax
    settings: Settings
    engine_args: EngineArgs
    in_container: bool
    changes_folder: bool  # before it starts the engine

    @staticmethod
    def of_kernel(engine: Engine, parallel: ParallelConfig, kernel: str) -> "Launch":
        """The least that asks for these sizes and this kernel."""
        syntax, flag = _SYNTAXES[engine.name], engine.backend_flag.removeprefix("--")
        settings = Settings({**engine.parallel_flags(parallel), flag: kernel})
        return Launch(engine, syntax, settings, syntax.engine_args(settings), False, False)

    def for_model(self, config: Config) -> "Launch":
        """With the flags that the engine sets by itself for this model."""
        values = {**self.settings.values, **self.syntax.implied(self.settings, config)}
        settings, old = replace(self.settings, values=values), self.engine_args
        new = self.syntax.engine_args(settings)
        new = replace(new, drafts=old.drafts, environment=old.environment, arguments=old.arguments)
        return replace(self, settings=settings, engine_args=new)

    def updated(self) -> tuple[Changes, list[str]]:
        """The changes that this release needs whatever it serves, and notes on them."""
        return self.syntax.updated(self.settings, self.engine) if self.engine.known else ({}, [])

    def printed(self, location: str, changes: Mapping[str, Any]) -> tuple[str, list[str]]:
        """The command for an output, and notes on what it leaves to its user."""
        flags = as_words({**self.settings.values, **changes})
        return " ".join(map(quoted, (*self.engine.serve, as_argument(location), *flags))), []


@dataclass(frozen=True)
class Pasted(Launch):
    """A user's command. Its text is edited in place, so that every other word stays."""

    command: CommandLine
    flags: Sequence[Flag]
    in_file: frozenset[str]  # the flags that its --config sets
    program: Word  # its last word
    end: int  # of the engine's arguments

    @property
    def program_span(self) -> tuple[int, int]:
        """Of `python -m MODULE`, `ENGINE serve`, or an image's name."""
        words = self.command.words[: self.command.words.index(self.program) + 1]
        is_module = any(word.text == "-m" for word in words[-2:])
        count = 3 if is_module else 2 if self.program.text == self.engine.serve[1] else 1
        return words[-count:][0].start, self.program.stop

    @property
    def _first_word(self) -> Word:
        """Of the engine's own command, after any launcher."""
        own = [w for w in self.command.words if w.statement == self.program.statement]
        *earlier, first = [word for word in own if word.start <= self.program_span[0]] or own[:1]
        pythons = [word for word in earlier if word.name.startswith(("python", "torchrun"))]
        return pythons[-1] if pythons and first.text.startswith("-") else first

    @property
    def image_release(self) -> str | None:
        """Other makers number their images in their own way."""
        image = re.compile(rf"(?:.*[/=#])?{self.syntax.repository}:{_TAG}")
        words = self.command.words[: self.command.words.index(self.program) + 1]
        return next((m[1] for word in reversed(words) if (m := image.fullmatch(word.text))), None)

    @property
    def _model_flag(self) -> tuple[str, ...]:
        """Only `serve` is sure to take a model with no flag. An image may start the module."""
        is_verb = self.program.text == self.engine.serve[1]
        return self.syntax.model_flag or (() if is_verb else ("--model",))

    def source(self) -> str:
        """Its model, which must mean the same to moeconv as to the engine."""
        if not (model := str(self.settings.get("model") or "")):
            raise bad_launch(
                "--launch names no model that moeconv can find.",
                f"Give it as SRC, or put it after `{' '.join(self.engine.serve)}`.",
            )
        if is_hub_id(model):
            return model
        remedy = "Give the checkpoint's folder on this machine as SRC."
        if holds_secret(model) and not os.path.exists(model):  # any later message would repeat it
            cause = "--launch serves a model that is neither a folder nor a Hub id."
            raise Refusal(cause, remedy, code="unsupported_location")
        if self.in_container and not user_path(model).exists():
            raise bad_launch(f"--launch serves {model}, a path in the container.", remedy)
        if self.changes_folder and not user_path(model).is_absolute():
            raise bad_launch(f"--launch serves {model} from another folder than this.", remedy)
        return model

    def _follows_flags(self, model: Word) -> bool:
        words = self.command.words
        return not is_flag(model.text) and words[words.index(model) - 1] != self.program

    def with_shards(self, location: str) -> tuple[str, list[str]]:
        """The command as it is, told to load its model from these shards; and notes on it."""
        changes, updated = self.updated()
        passing = variable.setting(self.command, self._first_word, location)
        command, notes = self._shown([*passing, *self._edits(changes)])
        return command, [*updated, *notes]

    def printed(self, location: str, changes: Mapping[str, Any]) -> tuple[str, list[str]]:
        command, notes = self._shown(self._replacing(location, changes))
        if "model" in self.settings.unexpanded and "served-model-name" not in self.settings.values:
            notes.append("Add --served-model-name, if clients ask for the model by its old name.")
        return command, notes

    def for_output(self, location: str, changes: Mapping[str, Any]) -> str:
        """With these changes by long name: True adds a switch, and None takes a flag out."""
        return self.command.edited(self._replacing(location, changes))

    def _shown(self, edits: Sequence[Edit]) -> tuple[str, list[str]]:
        start, stop = self.program_span
        moved = len(self.command.edited(e for e in edits if e.stop <= start))
        moved -= len(self.command.text)
        command, secrets = without_secrets(
            self.command.edited(edits), (start + moved, stop + moved)
        )
        notes = []
        if self.in_container:
            notes.append(
                "Mount the output at that path in the container, and add moeconv to its image."
            )
        if secrets:
            notes.append(
                "The command's secrets are not repeated. Before you run it, set "
                f"{', '.join(secrets)} in the shell."
            )
        return command, notes

    def _replacing(self, location: str, changes: Mapping[str, Any]) -> list[Edit]:
        settings = self.settings
        # Clients ask for the model by the name that it had.
        unnamed = "served-model-name" not in settings.values and "model" not in settings.unexpanded
        old = settings.get("model") if unnamed else None
        name = {"served-model-name": os.path.expanduser(str(old))} if old else {}
        edits = self._edits(changes, {"model": as_argument(location), "revision": None, **name})
        return [*variable.unsetting(self.command, self._first_word), *edits]

    def _edits(self, changes: Mapping[str, Any], of_model: Changes | None = None) -> list[Edit]:
        if stuck := [f for f, value in changes.items() if value is None and f in self.in_file]:
            raise bad_launch(
                f"The --config file sets {' and '.join(stuck)}, which must be changed for the "
                "output.",
                "Move that from the file to the command, where moeconv can change it.",
            )
        edits, added, at = [], [], self.program.stop
        for flag, value in {**(of_model or {}), **changes}.items():
            values = [] if value is True else [str(value)]
            given = [each.words for each in self.flags if each.name == flag]
            if flag == "model" and given and self._follows_flags(word := given[0][0]):
                edits.append(Edit(word.start, word.stop))
                given = []  # with --served-model-name, vLLM wants it first
            edits += [
                Edit(w[0].start, w[-1].stop, _respelled(w[0], values) if value else [])
                for w in given
            ]
            if flag == "model" and not given:
                edits.append(Edit(at, at, [*self._model_flag, value]))
            elif value and not given:
                added += [f"--{flag}", *values]
        return [*edits, Edit(self.end, self.end, added)]


def _respelled(first: Word, values: list[str]) -> list[str]:
    """A flag as the user wrote it, with other values."""
    if not is_flag(first.text):
        return values
    spelled, assigns, _ = first.text.partition("=")
    return [f"{spelled}={values[0]}"] if assigns else [spelled, *values]


def parse_launch(pasted: str) -> Pasted:
    command = CommandLine.of(pasted)
    syntax, last = _only_program(command.words)
    program, before = command.words[last], command.words[:last]
    if stranded := command.stranded_flag(program.statement):
        raise bad_launch(
            f"--launch has {stranded.shown} after the end of the engine's command.",
            "End each line before it with a backslash, take out comments and <placeholders> there, "
            "and put redirections last.",
        )
    arguments = [word for word in command.words[last + 1 :] if word.statement == program.statement]
    flags = read_flags(syntax, arguments)
    is_module = bool(before) and before[-1].text == "-m"
    if is_module and any(f.name == "model" and not is_flag(f.words[0].text) for f in flags):
        raise bad_launch(
            f"{program.shown} does not serve a model that has no flag.", "Put --model before it."
        )
    config = settings_of(syntax, flags).get("config")
    from_file = read_config_file(syntax, config) if config is not None else []
    settings = settings_of(syntax, [*from_file, *flags])
    in_file = frozenset(flag.name for flag in from_file)
    environment = {m[1]: m[2] for word in before if (m := _ASSIGNMENT.fullmatch(word.text))}
    texts = tuple(word.text for word in arguments)
    engine_args = replace(
        syntax.engine_args(settings),
        drafts=_drafts(texts),
        environment=environment,
        arguments=texts,
    )
    engine, end = find_engine(syntax.engine), [program, *arguments][-1].stop
    earlier = {word.name for word in before}
    elsewhere = bool(earlier & variable.CONTAINERS.keys()), bool(earlier & {"cd", "pushd"})
    return Pasted(
        engine, syntax, settings, engine_args, *elsewhere, command, flags, in_file, program, end
    )


def _drafts(arguments: Sequence[str]) -> bool | None:
    if not any(map(_SPECULATES.match, arguments)):
        return False
    return any(map(_OWN_DRAFT.search, arguments)) or None


def _only_program(words: Sequence[Word]) -> tuple[Syntax, int]:
    texts = [word.text for word in words]
    starts = list(_programs(texts))
    if not starts and any(any(_programs(text.split())) for text in texts):
        raise bad_launch(
            "--launch has the engine's command inside quotes, as for `bash -c`.",
            "Give what is inside them alone.",
        )
    if len(starts := starts or list(_images(texts))) != 1:
        known = " or ".join(f"`{' '.join(each.programs[0])}`" for each in _SYNTAXES.values())
        count = f"{len(starts)} commands" if starts else "no command"
        raise bad_launch(f"--launch has {count} that moeconv knows.", f"Give one {known}.")
    return starts[0]


def _programs(words: Sequence[str]) -> Iterator[tuple[Syntax, int]]:
    """Each engine's command among the words, with the index of its last word."""
    names = [word.rpartition("/")[2] for word in words]
    for syntax in _SYNTAXES.values():
        for program in syntax.programs:
            for start in range(len(words)):
                if tuple(names[start : start + len(program)]) == program:
                    yield syntax, start + len(program) - 1


def _images(words: Sequence[str]) -> Iterator[tuple[Syntax, int]]:
    """The same for a container image whose entry point is the command, or its first word."""
    for syntax in _SYNTAXES.values():
        for index, word in enumerate(words):
            owner, _, name = re.sub("[:@][^/]*$", "", word).rpartition("/")
            if owner and name == syntax.image:
                verb = syntax.programs[0][1] in words[index + 1 : index + 2]
                if verb or not any(each.startswith("--entrypoint") for each in words[:index]):
                    yield syntax, index + verb
