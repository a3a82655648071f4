"""A launch command's --config file, turned into flags as the engine turns it.

The file may hold keys, so no message quotes a value or a line of it.
"""

import json
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from moeconv.errors import Refusal
from moeconv.launch.arguments import Flag, read_group
from moeconv.launch.shell import Word, shown
from moeconv.launch.syntax import Settings, Syntax, bad_launch
from moeconv.launch.yaml_text import documents
from moeconv.stores.paths import user_path

_BYTES = 2**17  # also with its aliases written out


def read_config_files(
    syntax: Syntax, settings: Settings, arguments: Sequence[Word], mounted: Mapping[str, str | None]
) -> list[Flag]:
    """Those of --config, or of Dynamo's flags for a file. `mounted` are the launch's own files."""
    section, key, of_json = (
        _value(arguments, f"--{flag}")
        for flag in ("disagg-config", "disagg-config-key", "engine-config-json")
    )
    flags = _flags(syntax, _document(of_json, mounted), of_json) if of_json else []
    if section and key:
        if not isinstance(found := _document(section, mounted).get(key), dict):
            raise bad_launch(f"{shown(section, 200)} has no section {shown(key)}.", "Correct it.")
        return flags + _flags(syntax, found, section)
    if (name := settings.get("config")) is None:
        return flags
    document = _document(name, mounted)
    if not name.endswith((".yaml", ".yml")):
        raise bad_launch(f"The engine would not read {shown(name, 200)}.", "End its name in .yaml.")
    return flags + _flags(syntax, document, name)


def _value(arguments: Sequence[Word], flag: str) -> str | None:
    texts = [part for word in arguments for part in word.text.split("=", 1)]
    return next((value for name, value in pairwise(texts) if name == flag), None)


def _flags(syntax: Syntax, document: Mapping[Any, Any], name: str) -> list[Flag]:
    label, flags = shown(name, 200), []
    for key, value in document.items():
        if not (isinstance(key, str) and re.fullmatch(r"\w[\w.+-]{0,199}", key, re.ASCII)):
            raise bad_launch(
                f"{label} has a key that is no flag's name.",
                "Write each as `name: value`, with no dashes in front.",
            )
        try:
            texts = _arguments(syntax, f"--{key}", value)
        except (TypeError, RecursionError):
            raise bad_launch(
                f"{label} has a mapping that the engine cannot turn into JSON.",
                "Put dates in quotes.",
            ) from None
        words = [_word(text, label) for text in texts]
        flag, spare = read_group(syntax, words) if words else (None, [])
        if spare or (flag and not "".join(str(flag.value).split()).isprintable()):
            raise bad_launch(
                f"{label} gives {key} a value that it does not take.",
                "Give a switch true or false, and another flag one plain value.",
            )
        flags += [flag] if flag else []
    return flags


def _word(text: str, label: str) -> Word:
    """A file that a script writes may have a variable for a value."""
    variable = re.fullmatch(r"\$([A-Z_]\w*)", text)
    lacks = (variable[1],) if variable else ()
    return Word(text, 0, 0, bool(variable), f"a value in {label}", lacks=lacks)


def _arguments(syntax: Syntax, flag: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        if syntax.spells_booleans and syntax.flags.get(flag) not in syntax.switches:
            return [flag, str(value).lower()]
        return [flag] if value else []
    if isinstance(value, list):
        return [flag, *map(str, value)] if value else []
    return [flag, json.dumps(value) if isinstance(value, dict) else str(value)]


def _document(name: str, mounted: Mapping[str, str | None]) -> dict[Any, Any]:
    label = shown(name, 200)
    path = posixpath.normpath(name)
    if (text := mounted[path] if path in mounted else _read(name, label)) is None:
        raise bad_launch(f"--launch writes {label} in more ways than one.", "Keep one.")
    document, *more = documents(text, label, _BYTES) or [{}]
    if more or not isinstance(document, dict | None):
        raise bad_launch(f"{label} is not a YAML mapping.", "Write each flag as `name: value`.")
    return document or {}


def _read(name: str, label: str) -> str:
    if not os.path.isfile(os.path.expanduser(name)):
        raise bad_launch(
            f"--launch names the config {label}, which is no file here.",
            "Run moeconv in the folder that the command is run in. For a container, put the "
            "ConfigMap that it mounts in the same manifest.",
        )
    with user_path(name).open("rb") as file:
        data = file.read(_BYTES + 1)
    if len(data) > _BYTES:
        raise Refusal(f"{label} has over {_BYTES:,} bytes.", "Shorten it.", code="over_limit")
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise bad_launch(f"The engine would not read {label}.", "Save it as UTF-8.") from None
