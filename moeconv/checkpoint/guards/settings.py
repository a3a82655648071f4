"""One value of a config, as a guard names it."""

import json
from typing import Any, NamedTuple

from moeconv.checkpoint.files.config import Config, Json


class Setting(NamedTuple):
    path: str  # its key, after those of the objects around it
    value: Any

    def __str__(self) -> str:
        return f"{_short(json.dumps(self.path)[1:-1], 90)} = {_short(json.dumps(self.value), 40)}"


def _short(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def scopes(config: Config) -> list[tuple[str, Json]]:
    """The objects from the config's top down to the language model's, each with its path."""
    text = config.text

    def descend(path: str, scope: Json) -> list[tuple[str, Json]]:
        if scope is text:
            return [(path, scope)]
        for key, value in scope.items():
            if isinstance(value, dict) and (rest := descend(f"{path}{key}.", value)):
                return [(path, scope), *rest]
        return []

    return descend("", config.root)
