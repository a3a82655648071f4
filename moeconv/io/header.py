"""safetensors headers, read and written.

The safetensors library gives no byte offsets, cannot stream a file out, and orders metadata at
random. It stays the judge of what is valid: the tests and the fuzzer compare with it.
"""

import functools
import math
import re
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from moeconv.errors import Refusal
from moeconv.experts import Shape
from moeconv.formats.dtypes import BITS, nbytes
from moeconv.io import limits
from moeconv.io.jsonfile import (
    count_of,
    count_values,
    damaged,
    parse_object,
    refuse_lfs_pointer,
    refuse_oversized,
)
from moeconv.stores.store import Store, read

Inventory = Mapping[str, tuple[str, Shape]]  # each tensor's dtype and shape

_INVALID = "has no valid dtype, shape and offsets."
_METADATA = re.compile(rb'(\{"__metadata__":\{(?:"[^"]*":"[^"]*",?){0,100}\}),(?=")')
_OTHER_FORMATS = {b"GGUF": "GGUF", b"PK\x03\x04": "pickle", b"\x80": "pickle"}


class Entry(NamedTuple):
    """Where a tensor lies. `offset` counts from the start of the file."""

    name: str
    dtype: str
    shape: Shape
    file: str
    offset: int
    nbytes: int


_entry = functools.partial(tuple.__new__, Entry)  # from its fields, in half the time of `Entry()`


class Entries(list[Entry]):
    """Pickled as columns, which is ten times quicker. Workers are sent a hundred thousand."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_columns, tuple(zip(*self, strict=True))


def _from_columns(*columns: tuple[Any, ...]) -> Entries:
    return Entries(map(_entry, zip(*columns, strict=True)))


def read_header(store: Store, file: str) -> bytes:
    """The bytes before the first tensor, with their length prefix."""
    size = store.size(file)
    if size is None:
        raise damaged(f"{file} is missing from {store.label}.", "Finish the download or the copy.")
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
                f"{file} is a {kind} file, whatever its name.",
                "Get the checkpoint as safetensors.",
                code="unknown_layout",
            )
    raise damaged(f"{file} is truncated, or is not a safetensors file: it has no header.")


def parse_header(header: bytes, file: str, size: int | None) -> list[Entry]:
    """The tensors of a file of `size` bytes, in the order in which they lie."""
    if not header[8:].lstrip(b"\0"):
        raise damaged(f"{file} starts with zeros, as an unfinished download does.")
    table = _usual_table(header[8:], file) or _any_table(header[8:], file)
    entries = _entries(table, file, len(header))
    entries.sort(key=attrgetter("offset", "nbytes"))
    end = len(header)
    for entry in entries:
        if entry.offset != end:
            raise damaged(f"{file}: {entry.name} overlaps another tensor or leaves a gap.")
        end += entry.nbytes
    if size is not None and size != end:
        cause = "is truncated, or its download is unfinished" if size < end else "is too long"
        raise damaged(f"{file} {cause}: it has {size:,} bytes, its header says {end:,}.")
    return entries


def read_entries(store: Store, file: str) -> list[Entry]:
    return parse_header(read_header(store, file), file, store.size(file))


class _Fields(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


def _any_table(text: bytes, file: str) -> dict[str, _Fields]:
    table = parse_object(text, f"The header of {file}", strict=True)
    metadata = table.pop("__metadata__", None)
    if metadata is not None and not (
        type(metadata) is dict and all(type(value) is str for value in metadata.values())
    ):
        raise damaged(f"{file} has metadata that is not text.")
    for name, fields in table.items():
        try:
            table[name] = msgspec.convert(fields, _Fields)
        except msgspec.ValidationError:
            raise damaged(f"{file}: {name[: limits.NAME_LENGTH]} {_INVALID}") from None
    return table


def _usual_table(text: bytes, file: str) -> dict[str, _Fields] | None:
    """The same in a fifth of the time, if the header is spelled as every writer spells it."""
    if not text.isascii() or b"\\" in text or count_values(text) > limits.JSON_VALUES:
        return None
    if metadata := _METADATA.match(text):
        _any_table(metadata[1] + b"}", file)
        text = b"{" + text[metadata.end() :]
    try:
        table = msgspec.json.decode(text, type=dict[str, _Fields])
    except msgspec.DecodeError:
        return None
    # msgspec lets a key recur, and takes -0 for 0. A tensor has five strings.
    unique = count_of(text, b'"') == 10 * len(table) and "__metadata__" not in table
    return table if unique and not (b"-" in text and b"-0" in text) else None


def _entries(table: dict[str, _Fields], file: str, start: int) -> list[Entry]:
    if len(name := max(table, key=len, default="")) > limits.NAME_LENGTH:
        raise Refusal(
            f"{file}: the name {name[:60]!r} passes the limit of {limits.NAME_LENGTH:,} "
            "characters.",
            code="over_limit",
        )
    entries = []
    for name, fields in table.items():
        try:
            dtype, shape, size = _measure(fields.dtype, fields.shape)
        except Refusal as error:
            raise Refusal(f"{file}: {name} {error.cause}", error.remedy, code=error.code) from None
        begin, end = fields.data_offsets
        if end - begin != size:
            raise damaged(f"{file}: {name} has offsets that do not fit {dtype} {list(shape)}.")
        entries.append(_entry((name, dtype, shape, file, start + begin, size)))
    return entries


@functools.lru_cache  # thousands of tensors share each answer, in time and in memory
def _measure(dtype: str, shape: Shape) -> tuple[str, Shape, int]:
    limits.require(len(shape), limits.AXES, f"has {len(shape):,} axes")
    if dtype not in BITS or min(shape, default=0) < 0 or math.prod(shape) * BITS[dtype] % 8:
        raise damaged(_INVALID)
    if math.prod(filter(None, shape)) > limits.TENSOR_VALUES:
        raise Refusal(
            f"has more values than the limit of {limits.TENSOR_VALUES:,}.", code="over_limit"
        )
    return dtype, shape, nbytes(dtype, shape)


def build_header(tensors: Inventory) -> bytes:
    """A header for tensors in this order, padded so that the data starts on a page."""
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + nbytes(dtype, shape)
        table[name] = _Fields(dtype, shape, (start, end))
    text = msgspec.json.encode(table)
    text += b" " * (-(8 + len(text)) % 4096)
    return len(text).to_bytes(8, "little") + text


def file_size(tensors: Inventory) -> int:
    return len(build_header(tensors)) + sum(nbytes(*tensor) for tensor in tensors.values())
