"""The manifest as JSON: its digest, which shows an edit, and the keys that a later release added.

The digest guards against accidents, not against a forger, who can compute it too. Added keys are
kept when this release writes the manifest again.
"""

import functools
import json
from collections.abc import Iterator
from typing import Any

import xxhash

DIGEST = "digest"

# The way to a key. An item of a list goes by its known content, since lists are split and joined.
KeyPath = tuple[str, ...]


def digest(document: dict[str, Any]) -> str:
    """Of every key but the digest. Spacing, order, nulls and how 1.0 is written do not count."""
    plain = json.loads(
        json.dumps(document | {DIGEST: None}),
        parse_float=lambda text: plain_number(float(text)),
        object_hook=lambda node: {key: value for key, value in node.items() if value is not None},
    )
    return xxhash.xxh3_128_hexdigest(json.dumps(plain, sort_keys=True).encode())


def plain_number(value: float) -> float:
    """Tools disagree on whether to write 1.0 or 1."""
    return int(value) if value.is_integer() else value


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
