"""JSON from strangers: bounded parsing, and typed decoding into dataclasses."""

import dataclasses
import functools
import json
import math
import types
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from moeconv import limits
from moeconv.errors import Refusal

T = TypeVar("T")

LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(start: bytes, name: str) -> None:
    if start.startswith(LFS_POINTER):
        raise Refusal(f"{name} is a Git LFS pointer, not the file. Run `git lfs pull`.")


def refuse_oversized(size: int, name: str) -> None:
    if size > limits.JSON_BYTES:
        raise Refusal(f"{name} has {size:,} bytes of JSON; the limit is {limits.JSON_BYTES:,}.")


def parse_object(
    data: bytes, name: str, encoding: str | None = None, repeats: bool = True
) -> dict[str, Any]:
    """Parse a JSON object. With no `encoding`, byte-order marks and UTF-16 are understood.

    With `repeats`, a key may be given twice if both values are the same.
    """
    refuse_lfs_pointer(data, name)
    refuse_oversized(len(data), name)
    if sum(data.count(mark) for mark in (b",", b"[", b"{")) > limits.JSON_VALUES:
        raise Refusal(f"{name} holds more JSON values than the limit of {limits.JSON_VALUES:,}.")

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            seen: dict[str, Any] = {}
            for key, value in pairs:
                if key in seen and not (repeats and seen[key] == value):
                    raise Refusal(f"{name} gives {key[:200]!r} twice. Keep one of them.")
                seen[key] = value
        return members

    too_deep = Refusal(f"{name} is nested deeper than the limit of {limits.JSON_DEPTH}.")
    try:
        value = json.loads(data.decode(encoding) if encoding else data, object_pairs_hook=unique)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(f"{name} is not valid JSON ({error}). Get the file again.") from None
    if not isinstance(value, dict):
        raise Refusal(f"{name} does not hold a JSON object.")
    level: list[Any] = [value]
    for _ in range(limits.JSON_DEPTH):
        members = (node.values() if type(node) is dict else node for node in level)
        level = [child for group in members for child in group if type(child) in (dict, list)]
    if level:
        raise too_deep
    return value


def dump(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


_field_types = functools.cache(get_type_hints)


def decode(kind: type[T], value: Any, where: str) -> T:
    """Build the dataclass `kind` from JSON, checking every type. Unknown keys are ignored."""
    return _decode(kind, value, where)


def _decode(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):  # always `X | None`
        return None if value is None else _decode(arguments[0], value, where)
    if origin is Literal and isinstance(value, str) and value in arguments:
        return value
    if origin is list and isinstance(value, list):
        return [_decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        members = {}
        for field in dataclasses.fields(kind):
            if field.name in value:
                member = _field_types(kind)[field.name]
                members[field.name] = _decode(member, value[field.name], f"{where}.{field.name}")
            elif field.default is field.default_factory:  # both are MISSING
                raise Refusal(f"{where}.{field.name} is missing.")
        return kind(**members)
    if kind is float and type(value) in (int, float) and abs(value) < 1e300:
        return float(value)
    if type(value) is kind and not (kind is float and not math.isfinite(value)):
        return value
    raise Refusal(f"{where} cannot be {str(value)[:60]!r}.")
