"""YAML that a user gave, read within limits. It may hold keys, so no message quotes a line."""

from typing import Any

from moeconv.errors import Refusal
from moeconv.launch.syntax import bad_launch

_DEPTH = 50


def documents(text: str, label: str, limit: int, loader: Any = None) -> list[Any]:
    """`limit` is in characters, with its aliases written out. `loader` is a safe one."""
    import yaml

    try:
        _require_small(text, label, limit)
        return list(yaml.load_all(text, loader or yaml.SafeLoader))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", at line {mark.line + 1} and column {mark.column + 1}" if mark else ""
        raise bad_launch(f"{label} is not valid YAML{place}.", "Correct it.") from None
    except (ValueError, ArithmeticError, LookupError, AttributeError, TypeError):
        raise bad_launch(  # PyYAML's constructors let these through
            f"{label} has a value that YAML takes for a date or another type, and that is not one.",
            "Put it in quotes.",
        ) from None


def _require_small(text: str, label: str, limit: int) -> None:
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
            total, sizes[event.anchor] = total + 1, limit  # if it holds itself, it is endless
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        if total > limit or len(opened) > _DEPTH:
            raise Refusal(
                f"With its aliases written out, {label} has over {limit:,} bytes or {_DEPTH} "
                "levels.",
                "Shorten it.",
                code="over_limit",
            )
