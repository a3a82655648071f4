"""safetensors headers, read and written.

The safetensors library gives no byte offsets, cannot stream a file out, and orders metadata at
random. It stays the judge of what is valid: the tests and the fuzzer compare with it.
"""

import functools
import json
import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from moeconv.errors import Refusal
from moeconv.experts import Shape
from moeconv.io import limits
from moeconv.io.dtypes import BITS, nbytes
from moeconv.io.jsonfile import parse_object, refuse_lfs_pointer, refuse_oversized
from moeconv.io.store import Store, read

Inventory = Mapping[str, tuple[str, Shape]]  # each tensor's dtype and shape

_AGAIN = "Get the file again."
_OTHER_FORMATS = {b"GGUF": "GGUF", b"PK\x03\x04": "pickle", b"\x80": "pickle"}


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
    if start[8:].lstrip()[:1] in (b"{", b"") and length <= size - 8:
        refuse_oversized(length, file)
    for magic, kind in _OTHER_FORMATS.items():
        if start.startswith(magic) and start[8:9] != b"{":
            raise Refusal(
                f"{file} is a {kind} file, whatever its name. Get the checkpoint as safetensors."
            )
    raise Refusal(f"{file} is truncated, or is not a safetensors file: it has no header. {_AGAIN}")


def parse_header(header: bytes, file: str, size: int | None) -> list[Entry]:
    """The tensors of a file of `size` bytes, in the order in which they lie."""
    if not header[8:].strip(b"\0"):
        raise Refusal(f"{file} starts with zeros, as an unfinished download does. {_AGAIN}")
    table = parse_object(header[8:], f"The header of {file}", strict=True)
    metadata = table.pop("__metadata__", None)
    if metadata is not None and not (
        type(metadata) is dict and all(type(value) is str for value in metadata.values())
    ):
        raise Refusal(f"{file} has metadata that is not text. {_AGAIN}")
    entries = [_entry(name, fields, file, len(header)) for name, fields in table.items()]
    entries.sort(key=attrgetter("offset", "nbytes"))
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


def _entry(name: str, fields: Any, file: str, start: int) -> Entry:
    if len(name) > limits.NAME_LENGTH:
        raise Refusal(
            f"{file}: the name {name[:60]!r} passes the limit of {limits.NAME_LENGTH:,} characters."
        )
    try:
        shape, (begin, end) = fields["shape"], fields["data_offsets"]
        if not (len(fields) == 3 and type(shape) is list and type(begin) is type(end) is int):
            raise TypeError
        if len(shape) > limits.AXES:
            raise Refusal(f"has {len(shape):,} axes; the limit is {limits.AXES}.")
        dtype, shape, size = _measure(fields["dtype"], *shape)
    except (TypeError, KeyError, ValueError):
        raise Refusal(f"{file}: {name} has no valid dtype, shape and offsets. {_AGAIN}") from None
    except Refusal as error:
        raise Refusal(f"{file}: {name} {error}") from None
    if end - begin != size:
        raise Refusal(f"{file}: {name} has offsets that do not fit {dtype} {list(shape)}. {_AGAIN}")
    return Entry(name, dtype, shape, file, start + begin, size)


# Thousands of tensors share each answer, in time and in memory. `typed` tells 1 from 1.0 and true.
@functools.lru_cache(typed=True)
def _measure(dtype: str, *shape: int) -> tuple[str, Shape, int]:
    if not all(type(length) is int and length >= 0 for length in shape):
        raise TypeError
    if math.prod(filter(None, shape)) > limits.TENSOR_VALUES:
        raise Refusal(f"has more values than the limit of {limits.TENSOR_VALUES:,}.")
    if math.prod(shape) * BITS[dtype] % 8:
        raise ValueError
    return dtype, shape, nbytes(dtype, shape)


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
