"""Keys that a later release added to a manifest. They are kept when this one writes it again."""

import functools
import json
from collections.abc import Iterator
from typing import Any

# The way to a key. An item of a list goes by its known content, since lists are split and joined.
KeyPath = tuple[str, ...]


def unknown_keys(found: Any, known: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each key of the document `found` that the same document, as understood, lacks."""
    if found == known:
        return
    if isinstance(known, dict):
        for key, value in found.items():
            if key in known:
                yield from unknown_keys(value, known[key], (*path, key))
            else:
                yield (*path, key), value
    elif isinstance(known, list):
        for value, item in zip(found, known, strict=True):
            yield from unknown_keys(value, item, (*path, json.dumps(item)))


def put_back(document: dict[str, Any], unknown: dict[KeyPath, Any]) -> None:
    """A key whose owner is gone, such as the record of a dropped file, goes with it."""

    @functools.cache
    def members(path: KeyPath) -> dict[str, Any]:
        node = members(path[:-1]).get(path[-1], {}) if path else document
        return {json.dumps(item): item for item in node} if isinstance(node, list) else node or {}

    owners = [members(path[:-1]) for path in unknown]  # all are found before any is changed
    for owner, (path, value) in zip(owners, unknown.items(), strict=True):
        owner[path[-1]] = value


def holds(found: Any, known: Any) -> bool:
    """Whether `found` is `known`, but for added keys."""
    if found == known:
        return True
    return (
        isinstance(found, dict)
        and isinstance(known, dict)
        and all(key in found and holds(found[key], value) for key, value in known.items())
    )
