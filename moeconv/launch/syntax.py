"""How an engine's launch command is written, and its flags as values."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moeconv.checkpoint.files.config import Config
from moeconv.engines.engine import Engine
from moeconv.engines.kv_identity import PathUse
from moeconv.engines.layer_context import EngineArgs
from moeconv.errors import Refusal
from moeconv.errors.problems import Problem

Changes = dict[str, Any]  # to a command, by long name: True adds a switch, None takes a flag out


class Flaw(NamedTuple):
    """Of a command."""

    problem: Problem
    changes: Changes  # that plainly mend it, if any do


def bad_launch(cause: str, remedy: str) -> Refusal:
    return Refusal(cause, remedy, code="bad_launch")


@dataclass(frozen=True)
class Settings:
    """A command's flags by their long names, with its config file's beneath them.

    `flag.key` names a member of a JSON object. No message quotes a value: it may be a secret.
    """

    values: Mapping[str, Any]  # with each object parsed, and also each dotted flag as it was given
    # Those that rest on a variable whose value is not known, each with its refusal.
    unexpanded: Mapping[str, Refusal] = field(default_factory=dict)

    def get(self, name: str, default: Any = None) -> Any:
        self._require_expanded(name)
        return self.written(name, default)

    def written(self, name: str, default: Any = None) -> Any:
        """With any shell variable left in it. A config file's null reaches an engine as "None"."""
        found = _member(self.values, name)
        return default if found in (None, "None") else found

    def count(self, name: str, default: int = 1) -> int:
        text = self._text(name, default)
        if not text.isdecimal() or len(text) > 9:
            raise bad_launch(f"In --launch, --{name} must be a whole number.", "Correct it.")
        return int(text)

    def choice(self, name: str, default: str) -> str:
        """The name of a backend, a format or a mode. A message may show it."""
        text = self._text(name, default)
        if not re.fullmatch(r"[A-Za-z][\w-]{0,59}", text, re.ASCII):
            raise bad_launch(
                f"In --launch, --{name} must be one of the engine's names for it.", "Correct it."
            )
        return text

    def setting(self, name: str, value: str) -> Changes:
        """The changes that give a flag, or a member of an object, this value."""
        flag, _, key = name.partition(".")
        if not key or self._dotted(flag):
            return {name: value}
        return {flag: json.dumps(self.get(flag, {}) | {key: value})}

    def cutting(self, flag: str, kept: dict[str, Any]) -> Changes:
        """The changes that leave an object with only this part of it."""
        names = self._dotted(flag) or [flag]
        parts = {name: _member({flag: kept}, name) for name in names}
        return {
            name: json.dumps(part) if part is not None else None
            for name, part in parts.items()
            if part != self.written(name)
        }

    def _text(self, name: str, default: object) -> str:
        self._require_expanded(name)
        found = _member(self.values, name)
        return str(default if found is None else found)

    def _require_expanded(self, name: str) -> None:
        for flag, refusal in self.unexpanded.items():
            if f"{name}.".startswith(f"{flag}.") or flag.startswith(f"{name}."):
                raise refusal

    def _dotted(self, flag: str) -> list[str]:
        return [name for name in self.values if name.startswith(f"{flag}.")]


def _member(found: Any, name: str) -> Any:
    for key in name.split("."):
        found = found.get(key) if isinstance(found, Mapping) else None
    return found


@dataclass(frozen=True)
class Syntax:
    """How an engine's launch command is written."""

    engine: str  # its name
    programs: tuple[tuple[str, ...], ...]  # the words that start it
    model_flag: tuple[str, ...]  # empty if the model needs none
    flags: Mapping[str, str]  # each spelling of those that moeconv reads, and its long name
    switches: tuple[str, ...]  # those that take no value
    objects: tuple[str, ...]  # those that take a JSON object
    engine_args: Callable[[Settings], EngineArgs]
    # Given the environment too: an option under which a kernel wants other bytes or scalars.
    changes_layout: Callable[[Settings, Mapping[str, str]], str | None]
    # Flags that the engine refuses together. Its `engine_args` are those of the mended command.
    conflicts: Callable[[Settings], Iterable[Flaw]]
    no_output: Mapping[str, str]  # flags that it takes only with the source, and why
    for_shards: Callable[[Settings], Changes]  # what they need where they replace the model
    path_use: Callable[[Settings], PathUse | None]  # by the command's KV connectors
    repository: str  # of the engine's own container images, whose tags are its releases
    # The flags that name a model's files, or change its config.
    tokenizer: str
    tokenizer_revision: str
    config_path: str
    overrides: str
    paths: Mapping[str, str | None]  # the others, each with the flag that pins its revision
    code_revision: str | None = None
    # A flag with which it loads weights again in a way that only suits the source's own sizes.
    needs_source: Callable[[Settings, EngineArgs], str | None] = lambda settings, args: None
    # The flags that it sets by itself for this model.
    implied: Callable[[Settings, Config], dict[str, Any]] = lambda settings, config: {}
    # The changes that replace flags which this release does not take, and notes on them.
    updated: Callable[[Settings, Engine], tuple[Changes, list[str]]] = lambda *_: ({}, [])
    # Flags of another engine or an older release, which would stop it; and what it takes for each.
    mistaken: Mapping[str, str] = field(default_factory=dict)
    underscores: bool = True  # whether they may stand for the dashes inside a flag
    spells_booleans: bool = False  # whether a config file's `true` is a value, but for a switch
    image: str | None = None  # the container image that has the command as its entry point

    def against_outputs(self, settings: Settings) -> list[Flaw]:
        """Each flag with which none can be served."""
        return [
            Flaw(Problem("unsupported_feature", f"--{f} {why}.", f"Leave out --{f}."), {f: None})
            for f, why in self.no_output.items()
            if settings.written(f) not in (None, False, "none")
        ]


def spellings(*flags: str) -> dict[str, str]:
    """Each is a long name, followed by any other spellings with their dashes."""
    rows = [flag.split() for flag in flags]
    return {spelled: name for name, *others in rows for spelled in (f"--{name}", *others)}
