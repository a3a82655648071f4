"""Untrusted JSON: bounded parsing, and typed decoding into dataclasses."""

import codecs
import json
import re
from typing import Any, TypeVar

import msgspec
import numpy as np

from moeconv.errors import Refusal
from moeconv.io import limits
from moeconv.stores.store import Store, read

T = TypeVar("T")

LFS_POINTER = b"version https://git-lfs"

_HALF_A_PAIR = re.compile(
    r"\\ud(?:[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f])", re.IGNORECASE
)


def damaged(cause: str, remedy: str = "Get the file again.") -> Refusal:
    return Refusal(cause, remedy, code="damaged_file")


def refuse_lfs_pointer(start: bytes | bytearray, name: str) -> None:
    if start.startswith(LFS_POINTER):
        raise damaged(f"{name} is a Git LFS pointer, not the file.", "Run `git lfs pull`.")


def refuse_oversized(size: int, name: str, limit: int = limits.JSON_BYTES) -> None:
    limits.require(size, limit, f"{name} has {size:,} bytes of JSON")


def readable_size(store: Store, name: str, limit: int = limits.JSON_BYTES) -> int:
    size = store.size(name)
    if size is None:
        raise damaged(f"{name} in {store.label} is not a readable file.", "Finish the download.")
    refuse_oversized(size, name, limit)
    return size


def read_json_bytes(store: Store, name: str) -> bytes:
    return read(store, name, 0, readable_size(store, name))


def count_bytes(data: bytes | bytearray) -> int:
    """One emoji makes Python hold a whole string at four bytes a character."""
    ascii = data.isascii() or (data.startswith(codecs.BOM_UTF8) and data[3:].isascii())
    plain = ascii and (b"\\" not in data or b"\\u" not in data)  # one byte is quicker to seek
    return len(data) if plain else 4 * len(data)


def count_values(data: bytes | bytearray) -> int:
    """No fewer than the JSON holds, and known before anything is allocated for them."""
    return count_of(data, b",[{")


def count_of(data: bytes | bytearray, characters: bytes) -> int:
    """Several times quicker than `bytes.count`."""
    array = np.frombuffer(data, np.uint8)
    pieces = (array[start : start + 2**18] for start in range(0, len(array), 2**18))
    return sum(int(np.count_nonzero(piece == byte)) for piece in pieces for byte in characters)


def require_within_limits(
    data: bytes,
    name: str,
    most_bytes: int = limits.JSON_BYTES,
    most_values: int = limits.JSON_VALUES,
) -> None:
    refuse_oversized(len(data), name, most_bytes)
    if count_bytes(data) > most_bytes:
        raise Refusal(
            f"{name} passes the limit of {most_bytes // 4:,} bytes on non-ASCII JSON.",
            code="over_limit",
        )
    if count_values(data) > most_values:
        raise Refusal(
            f"{name} holds more JSON values than the limit of {most_values:,}.", code="over_limit"
        )


def parse_object(
    data: bytes,
    name: str,
    *,
    strict: bool = False,
    most_bytes: int = limits.JSON_BYTES,
    most_values: int = limits.JSON_VALUES,
    invalid: type[Refusal] = Refusal,
) -> dict[str, Any]:
    """Parse a JSON object, with or without a byte-order mark. A key may recur with the same value.

    `strict` is how the safetensors library reads: plain UTF-8, in which -0 is no integer. It also
    refuses every repeated key, of which that library would keep the last. The caller must then
    check the whole structure, as the depth is not measured.
    """
    refuse_lfs_pointer(data, name)
    require_within_limits(data, name, most_bytes, most_values)

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            seen: dict[str, Any] = {}
            for key, value in pairs:
                if key in seen and (strict or seen[key] != value):
                    raise damaged(f"{name} gives {key[:200]!r} twice.", "Keep one of them.")
                seen[key] = value
        return members

    too_deep = Refusal(
        f"{name} is nested deeper than the limit of {limits.JSON_DEPTH}.", code="over_limit"
    )
    parse_int = _signed_zero_as_float if strict and b"-0" in data else int
    try:
        text = _text(data, "utf-8" if strict else json.detect_encoding(data))
        value = json.loads(text, object_pairs_hook=unique, parse_int=parse_int)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise invalid(
            f"{name} is not valid JSON ({error}).", "Fix it, or get it again.", code="damaged_file"
        ) from None
    if not isinstance(value, dict):
        raise damaged(f"{name} does not hold a JSON object.")
    if not strict and is_too_deep(value, limits.JSON_DEPTH):
        raise too_deep
    return value


def is_too_deep(value: Any, depth: int) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(depth):
        members = (node.values() if type(node) is dict else node for node in level)
        level = [child for group in members for child in group if type(child) in (dict, list)]
    return bool(level)


def _text(data: bytes, encoding: str) -> str:
    """JSON's escapes can spell half a surrogate pair, which could be neither shown nor saved."""
    text = data.decode(encoding)
    if "\\" in text and _HALF_A_PAIR.search(text.replace("\\\\", "_")):
        raise ValueError("a \\u escape is half of a surrogate pair")
    return text


def _signed_zero_as_float(digits: str) -> float:
    return -0.0 if digits == "-0" else int(digits)


def dump(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def as_json(value: Any) -> Any:
    """Dataclasses as objects, with every field in order. Many times quicker than `asdict`."""

    def members(instance: Any) -> dict[str, Any]:
        return {name: getattr(instance, name) for name in instance.__dataclass_fields__}

    return json.loads(json.dumps(value, default=members))


def decode(kind: type[T], value: Any, where: str) -> T:
    """Build the dataclass `kind` from JSON, checking every type. Unknown keys are ignored."""
    try:
        json.dumps(value, allow_nan=False)  # msgspec would take NaN and infinity as floats
        return msgspec.convert(value, kind)
    except (ValueError, msgspec.ValidationError) as error:
        newer = str(error).startswith("Invalid enum value")
        remedy = "Upgrade moeconv." if newer else "Get the file again."
        raise damaged(f"{where} cannot be read: {error!s:.200}.", remedy) from None
