"""A launch command: what it asks for, and the same command for moeconv's output."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from moeconv.checkpoint.files.config import Config
from moeconv.engines.engine import Engine, as_words
from moeconv.engines.layer_context import EngineArgs
from moeconv.engines.serving import SHARDS_VARIABLE, as_argument, find_engine, quoted
from moeconv.errors import Refusal
from moeconv.launch import variable
from moeconv.launch.arguments import Flag, read_flags, settings_of
from moeconv.launch.assumptions import assumptions
from moeconv.launch.config_file import read_config_files
from moeconv.launch.environment import CONTAINERS
from moeconv.launch.host import Host, Printed, Rewrite
from moeconv.launch.programs import SYNTAXES, Start, names_an_engine, starts_in
from moeconv.launch.script import Run, runs_of
from moeconv.launch.shell import Edit, Word, holds_secret, is_flag
from moeconv.launch.syntax import Changes, Settings, Syntax, bad_launch
from moeconv.parallel import ParallelConfig
from moeconv.stores.paths import is_bucket_url, is_hub_id, user_path

# A release in an image's tag, which may go on with the CUDA version or the platform.
_TAG = r"v?(\d+(?:\.\d+){2,3}(?:rc\d+)?(?:\.post\d+)?)(?:[-_@].*)?"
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
    name: str = field(default="", kw_only=True)  # where the launch has several workers
    place: str = field(default="@FILE", kw_only=True)  # from which it can be read again
    assumptions: Sequence[str] = field(default=(), kw_only=True)  # sentences

    @staticmethod
    def of_kernel(engine: Engine, parallel: ParallelConfig, kernel: str) -> "Launch":
        """The least that asks for these sizes and this kernel."""
        syntax, flag = SYNTAXES[engine.name], engine.backend_flag.removeprefix("--")
        settings = Settings({**engine.parallel_flags(parallel), flag: kernel})
        return Launch(engine, syntax, settings, syntax.engine_args(settings), False, False)

    def for_model(self, config: Config) -> "Launch":
        """With the flags that the engine sets by itself for this model."""
        return self.with_flags(self.syntax.implied(self.settings, config))

    def with_flags(self, changes: Changes) -> "Launch":
        """With other values. The text of a command stays as it is."""
        merged, old = {**self.settings.values, **changes}, self.engine_args
        values = {flag: value for flag, value in merged.items() if changes.get(flag, 0) is not None}
        settings = replace(self.settings, values=values)
        arguments = (*old.arguments, *(f"--{f}" for f, value in changes.items() if value is True))
        new = self.syntax.engine_args(settings)
        new = replace(new, drafts=old.drafts, environment=old.environment, arguments=arguments)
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

    host: Host
    flags: Sequence[Flag]
    in_file: frozenset[str]  # the flags that its --config sets
    earlier: Sequence[Word]  # of the statements before the engine's
    own: Sequence[Word]  # of that statement, up to the last that names the program
    statement: int
    first_argument: Word | None
    end: int  # of the engine's arguments
    keeps_model: bool = True  # False where the output must replace it, whatever the verdict
    release_given: bool = False

    @property
    def program(self) -> Word:
        return self.own[-1]

    @property
    def is_dynamo(self) -> bool:
        return self.program.text.startswith("dynamo.")

    def updated(self) -> tuple[Changes, list[str]]:
        """Dynamo's image has a release of its own, which may well take the flags as they are."""
        changes, notes = super().updated()
        if not changes or not self.is_dynamo or self.release_given:
            return changes, notes
        return {}, [
            f"{self.engine.title} {self.engine.release} spells --{next(iter(changes))} otherwise. "
            "It is left as it is: give --engine-version, for the release in Dynamo's image."
        ]

    @property
    def _program_start(self) -> int:
        """The index of `python` in `python -m MODULE`, of `ENGINE serve`, or of an image's name."""
        is_module = any(word.text == "-m" for word in self.own[-2:])
        count = 3 if is_module else 2 if self.program.text == self.engine.serve[1] else 1
        return max(0, len(self.own) - count)

    @property
    def _launcher(self) -> Sequence[Word]:
        """The statement's words, up to the first of the engine's own command."""
        words = self.own[: self._program_start + 1]
        pythons = [n for n, w in enumerate(words) if w.name.startswith(("python", "torchrun"))]
        is_option = words[-1].text.startswith(("-", f"{self.engine.name}."))
        return words[: pythons[-1] + 1] if pythons and is_option else words

    @property
    def image_release(self) -> str | None:
        """Other makers number their images in their own way."""
        image = re.compile(rf"(?:.*[/=#])?{self.syntax.repository}:{_TAG}")
        texts = [*self.host.before, *(word.text for word in (*self.earlier, *self.own))]
        return next((m[1] for text in reversed(texts) if (m := image.fullmatch(text))), None)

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
        if is_hub_id(model) or (is_bucket_url(model) and not holds_secret(model)):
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

    def named_shards(self, inherited: str | None) -> str | None:
        """What the engine finds in the variable, if the shell that runs this has that value."""
        own = {SHARDS_VARIABLE: inherited} if inherited and not self.host.is_container else {}
        return self.host.received(self.statement, self.own, own).get(SHARDS_VARIABLE) or None

    def with_shards(self, location: str) -> tuple[Rewrite, list[str]]:
        """The command as it is, told to load its model from these shards; and notes on it."""
        changes, updated = self.updated()
        received = self.host.received(self.statement, self.own, {SHARDS_VARIABLE: location})
        is_set = self.host.is_container and SHARDS_VARIABLE in received
        passing = variable.setting(self.earlier, self._launcher, location, is_set)
        return self._rewrite([*passing, *self._edits(changes)], location), updated

    def replacing(self, location: str, changes: Mapping[str, Any]) -> Rewrite:
        """With these changes by long name: True adds a switch, and None takes a flag out."""
        return self._rewrite(self._replacing(location, changes), "")

    def printed(self, location: str, changes: Mapping[str, Any]) -> Printed:
        return self.host.printed([self.replacing(location, changes)])

    def changed(self, changes: Mapping[str, Any]) -> Printed:
        """All that was given, with these changes and no other."""
        return self.host.printed([self._rewrite(self._edits(changes), None)])

    def _rewrite(self, edits: Sequence[Edit], shards: str | None) -> Rewrite:
        span = self.own[self._program_start].start, self.program.stop
        return Rewrite(self.host, edits, span, shards)

    def _replacing(self, location: str, changes: Mapping[str, Any]) -> list[Edit]:
        settings = self.settings
        # Clients ask for the model by the name that it had.
        unnamed = "served-model-name" not in settings.values and "model" not in settings.unexpanded
        old = settings.get("model") if unnamed else None
        name = {"served-model-name": os.path.expanduser(str(old))} if old else {}
        edits = self._edits(changes, {"model": as_argument(location), "revision": None, **name})
        return [*variable.unsetting(self.earlier, self._launcher), *edits]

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
            named = [each for each in self.flags if each.name == flag]
            given = [each.words for each in named if each.is_editable]
            if fixed := next((each.words[0] for each in named if not each.is_editable), None):
                if not (value and is_flag(fixed.text)):
                    raise bad_launch(
                        f"--launch has --{flag} in a variable or a branch, and it must be changed "
                        "for the output.",
                        "Write it in the engine's command, where moeconv can change it.",
                    )
                added += [f"--{flag}", *values]  # the last counts
                continue
            word = given[0][0] if flag == "model" and given else None
            if word and not is_flag(word.text) and word != self.first_argument:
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


def commands_in(host: Host | None) -> list[tuple[int, Callable[[], Pasted]]]:
    """With their statements. Each is read when called, so one that is not chosen stops nothing."""
    if not host:
        return []
    runs, arrays = runs_of(host.command, host.environment)
    return [(s.run.statement, partial(_parsed, host, runs, s)) for s in starts_in(runs, arrays)]


def _parsed(host: Host, runs: Sequence[Run], start: Start) -> Pasted:
    syntax, run = start.syntax, start.run
    own, arguments = run.words[: start.last + 1], run.words[start.last + 1 :]
    if stranded := host.command.stranded_flag(run.statement):
        raise bad_launch(
            f"--launch has {stranded.shown} after the end of the engine's command.",
            "End each line before it with a backslash, take out comments and <placeholders> there, "
            "and put redirections last.",
        )
    flags = read_flags(syntax, arguments)
    is_module = len(own) > 1 and own[-2].text == "-m"
    if is_module and any(f.name == "model" and not is_flag(f.words[0].text) for f in flags):
        raise bad_launch(
            f"{own[-1].shown} does not serve a model that has no flag.", "Put --model before it."
        )
    others = [each for each in runs if each.statement < run.statement]
    files = {**host.files, **_written(others)}
    from_file = read_config_files(syntax, settings_of(syntax, flags), arguments, files)
    settings = settings_of(syntax, [*from_file, *flags])
    # What stands before another worker's command is that worker's alone.
    earlier = [word for each in others if not names_an_engine(_text(each)) for word in each.words]
    before = [*host.before, *(word.text for word in (*earlier, *own))]
    environment = host.received(run.statement, own, {})
    texts = tuple(word.text for word in arguments)
    engine_args = replace(
        syntax.engine_args(settings),
        drafts=_drafts(texts),
        environment=environment,
        arguments=texts,
    )
    names = {text.rpartition("/")[2] for text in before}
    return Pasted(
        find_engine(syntax.engine),
        syntax,
        settings,
        engine_args,
        in_container=host.is_container or bool(names & CONTAINERS.keys()),
        changes_folder=bool(names & {"cd", "pushd"}),
        host=host,
        flags=flags,
        in_file=frozenset(flag.name for flag in from_file),
        earlier=earlier,
        own=own,
        statement=run.statement,
        first_argument=next(iter(arguments), None),
        end=run.end,
        assumptions=assumptions(host, runs, start, flags, before, environment),
    )


def _text(run: Run) -> str:
    return " ".join(word.text for word in run.words)


def _written(runs: Iterable[Run]) -> dict[str, str | None]:
    """By path. None for a file that has different texts in different places."""
    files: dict[str, str | None] = {}
    for name, text in filter(None, (run.writes for run in runs)):
        path = posixpath.normpath(name)
        files[path] = text if files.get(path, text) == text else None
    return files


def _drafts(arguments: Sequence[str]) -> bool | None:
    if not any(map(_SPECULATES.match, arguments)):
        return False
    return any(map(_OWN_DRAFT.search, arguments)) or None
