"""A launch command's --config file, turned into flags as the engine turns it.

The file may hold keys, so no message quotes a value or a line of it.
"""

import json
import os
import re
from typing import Any

from moeconv.errors import Refusal
from moeconv.launch.arguments import Flag, read_group
from moeconv.launch.shell import Word, shown
from moeconv.launch.syntax import Syntax, bad_launch
from moeconv.stores.paths import user_path

_BYTES = 2**17  # also with its aliases written out
_DEPTH = 50


def read_config_file(syntax: Syntax, name: str) -> list[Flag]:
    label, flags = shown(name, 200), []
    for key, value in _document(name, label).items():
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
        words = [Word(text, 0, 0, 0, False, f"a value in {label}") for text in texts]
        flag, spare = read_group(syntax, words) if words else (None, [])
        if spare or (flag and not "".join(str(flag.value).split()).isprintable()):
            raise bad_launch(
                f"{label} gives {key} a value that it does not take.",
                "Give a switch true or false, and another flag one plain value.",
            )
        flags += [flag] if flag else []
    return flags


def _arguments(syntax: Syntax, flag: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        if syntax.spells_booleans and syntax.flags.get(flag) not in syntax.switches:
            return [flag, str(value).lower()]
        return [flag] if value else []
    if isinstance(value, list):
        return [flag, *map(str, value)] if value else []
    return [flag, json.dumps(value) if isinstance(value, dict) else str(value)]


def _document(name: str, label: str) -> dict[Any, Any]:
    import yaml

    if not os.path.isfile(os.path.expanduser(name)):
        raise bad_launch(
            f"--launch names --config {label}, which is no file here.",
            "Run moeconv in the folder that the command is run in.",
        )
    if not name.endswith((".yaml", ".yml")):
        raise bad_launch(f"The engine would not read {label}.", "End its name in .yaml.")
    with user_path(name).open("rb") as file:
        data = file.read(_BYTES + 1)
    if len(data) > _BYTES:
        raise Refusal(f"{label} has over {_BYTES:,} bytes.", "Shorten it.", code="over_limit")
    try:
        _require_small(text := data.decode(), label)
        document = yaml.safe_load(text)
    except UnicodeDecodeError:
        raise bad_launch(f"The engine would not read {label}.", "Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", at line {mark.line + 1} and column {mark.column + 1}" if mark else ""
        raise bad_launch(f"{label} is not valid YAML{place}.", "Correct it.") from None
    except (ValueError, ArithmeticError, LookupError, AttributeError, TypeError):
        raise bad_launch(  # PyYAML's constructors let these through
            f"{label} has a value that YAML takes for a date or another type, and that is not one.",
            "Put it in quotes.",
        ) from None
    if not isinstance(document, dict | None):
        raise bad_launch(f"{label} is not a YAML mapping.", "Write each flag as `name: value`.")
    return document or {}


def _require_small(text: str, label: str) -> None:
    """Before anything is built: aliases let a few lines stand for gigabytes."""
    import yaml

    total, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []  # each collection's anchor, and the total before it
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total, sizes[event.anchor] = total + 1, _BYTES  # if it holds itself, it is endless
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        if total > _BYTES or len(opened) > _DEPTH:
            raise Refusal(
                f"With its aliases written out, {label} has over {_BYTES:,} bytes or {_DEPTH} "
                "levels.",
                "Shorten it.",
                code="over_limit",
            )
