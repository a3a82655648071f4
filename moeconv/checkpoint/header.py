"""safetensors headers, read and written.

The safetensors library gives no byte offsets, cannot stream a file out, and orders metadata at
random. It stays the judge of what is valid: the tests and the fuzzer compare with it.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from moeconv import limits
from moeconv.checkpoint.store import Store, read
from moeconv.dtypes import BITS, nbytes
from moeconv.errors import Refusal
from moeconv.experts import Shape
from moeconv.jsonfile import parse_object, refuse_lfs_pointer, refuse_oversized

Inventory = Mapping[str, tuple[str, Shape]]  # each tensor's dtype and shape

_AGAIN = "Get the file again."
_OTHER_FORMATS = {b"GGUF": "GGUF", b"PK\x03\x04": "pickle"}


class Entry(NamedTuple):
    """Where a tensor lies. `offset` counts from the start of the file."""

    name: str
    dtype: str
    shape: Shape
    file: str
    offset: int
    nbytes: int


def read_header(store: Store, file: str) -> bytes:
    """The bytes before the first tensor, with their length prefix."""
    size = store.size(file)
    if size is None:
        raise Refusal(f"{file} is missing from {store.label}. Finish the download.")
    start = read(store, file, 0, min(size, 64))
    refuse_lfs_pointer(start, file)
    length = int.from_bytes(start[:8], "little")
    if size >= 8 and length <= min(size - 8, limits.JSON_BYTES):
        return read(store, file, 0, 8 + length)
    if kind := _OTHER_FORMATS.get(
        start[:4], "pickle" if start[:1] == b"\x80" and start[8:9] != b"{" else ""
    ):
        raise Refusal(f"{file} is a {kind} file, whatever its name. moeconv reads safetensors.")
    if start[8:9] == b"{":
        refuse_oversized(length, file)
    raise Refusal(f"{file} is truncated, or is not a safetensors file: it has no header. {_AGAIN}")


def parse_header(header: bytes, file: str, size: int | None) -> list[Entry]:
    """The tensors of a file of `size` bytes, in the order in which they lie."""
    if not header[8:].strip(b"\0"):
        raise Refusal(f"{file} starts with zeros, as an unfinished download does. {_AGAIN}")
    table = parse_object(header[8:], f"The header of {file}", "utf-8", repeats=False)
    metadata = table.pop("__metadata__", None)
    if metadata is not None and not (
        type(metadata) is dict and all(map(_is_text, (*metadata, *metadata.values())))
    ):
        raise Refusal(f"{file} has metadata that is not text. {_AGAIN}")
    entries = [_entry(name, fields, file, len(header)) for name, fields in table.items()]
    entries.sort(key=lambda entry: (entry.offset, entry.nbytes))
    end = len(header)
    for entry in entries:
        if entry.offset != end:
            raise Refusal(f"{file}: {entry.name} overlaps another tensor or leaves a gap. {_AGAIN}")
        end += entry.nbytes
    if size is not None and size != end:
        cause = "is truncated, or its download is unfinished" if size < end else "is too long"
        raise Refusal(f"{file} {cause}: it has {size:,} bytes, its header says {end:,}. {_AGAIN}")
    return entries


def read_entries(store: Store, file: str) -> list[Entry]:
    return parse_header(read_header(store, file), file, store.size(file))


def _is_text(value: Any) -> bool:
    """JSON's escapes can spell half a surrogate pair, which is not text."""
    return type(value) is str and (
        value.isascii() or value.encode(errors="ignore").decode() == value
    )


def _entry(name: str, fields: Any, file: str, start: int) -> Entry:
    if len(name) > limits.NAME_LENGTH or not _is_text(name):
        raise Refusal(
            f"{file}: the name {name[:60]!r} is not text, or passes the limit of "
            f"{limits.NAME_LENGTH} characters."
        )
    try:
        dtype, shape, (begin, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
        bits, well_formed = BITS[dtype], len(fields) == 3 and type(shape) is list
    except (TypeError, KeyError, ValueError):
        well_formed = False
    if well_formed and len(shape) > limits.AXES:
        raise Refusal(f"{file}: {name} has {len(shape)} axes; the limit is {limits.AXES}.")
    if not well_formed or not all(type(n) is int and 0 <= n < 2**48 for n in (*shape, begin, end)):
        raise Refusal(f"{file}: {name} has no valid dtype, shape and offsets. {_AGAIN}")
    if math.prod(shape) * bits != 8 * (end - begin) or math.prod(filter(None, shape)) >= 2**56:
        raise Refusal(f"{file}: {name} is {dtype} {shape}, but has {end - begin:,} bytes. {_AGAIN}")
    return Entry(name, dtype, tuple(shape), file, start + begin, end - begin)


def build_header(tensors: Inventory) -> bytes:
    """A header for tensors in this order, padded so that the data starts on a page."""
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        end = offset + nbytes(dtype, shape)
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 4096)
    return len(text).to_bytes(8, "little") + text
