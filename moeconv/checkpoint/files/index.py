"""A checkpoint's index: the file of each tensor."""

import codecs
import json
from typing import Any

import msgspec

from moeconv.errors import Refusal
from moeconv.io import limits
from moeconv.io.jsonfile import (
    count_bytes,
    count_of,
    count_values,
    damaged,
    parse_object,
    readable_size,
    refuse_lfs_pointer,
)
from moeconv.stores.store import Store, is_inner_path, read_large

INDEX = "model.safetensors.index.json"

_OTHER_VALUES = 1000  # the metadata's


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}
    metadata: Any = None

    @property
    def keys(self) -> int:
        """The file has as many colons, unless a key recurs or it is otherwise unusual."""
        in_metadata = 1 + len(self.metadata) if isinstance(self.metadata, dict) else 0
        return in_metadata + 1 + len(self.weight_map)


def read_index(store: Store, name: str) -> dict[str, str]:
    readable_size(store, name, limits.INDEX_BYTES)
    return parse_index(read_large(store, name), name)


def parse_index(data: bytes | bytearray, name: str) -> dict[str, str]:
    refuse_lfs_pointer(data, name)
    size, values = count_bytes(data), count_values(data)
    if size > limits.INDEX_BYTES:
        raise Refusal(
            f"{name} passes the limit of {limits.INDEX_BYTES // 4:,} bytes on non-ASCII JSON.",
            code="over_limit",
        )
    if values > limits.TENSORS + _OTHER_VALUES:
        raise Refusal(
            f"{name} has {values:,} entries; the limit is {limits.TENSORS:,} tensors.",
            code="over_limit",
        )
    index = _decode(data, name)
    affordable = size <= limits.JSON_BYTES and values <= limits.JSON_VALUES
    if affordable and count_of(data, b":") != index.keys:
        parse_object(bytes(data), name)  # msgspec lets a key recur, and this refuses it by name
    if not (weight_map := index.weight_map):
        raise damaged(f"{name} has no weight_map of tensors to files.")
    limits.require(len(weight_map), limits.TENSORS, f"{name} lists {len(weight_map):,} tensors")
    plain = {file: file.removeprefix("./") for file in set(weight_map.values())}
    refuse_too_many_files(len(plain), name)
    for file in sorted(plain):
        if not is_inner_path(plain[file]):
            raise Refusal(
                f"{name} names {file[:200]!r}, which is outside its folder, or is no plain file "
                "name.",
                "Get the checkpoint from a source that you trust.",
                code="unsafe_path",
            )
    if all(file == path for file, path in plain.items()):
        return weight_map
    return {tensor: plain[file] for tensor, file in weight_map.items()}


def _decode(data: bytes | bytearray, name: str) -> _Index:
    """`parse_object` takes three times as long, and holds six times the file's size."""
    try:
        encoding = json.detect_encoding(bytes(data[:4]))
        if encoding.startswith("utf-8"):
            text = memoryview(data)[3 * data.startswith(codecs.BOM_UTF8) :]
            return msgspec.json.decode(text, type=_Index)
        return msgspec.json.decode(data.decode(encoding), type=_Index)
    except msgspec.ValidationError:
        return _Index()
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise damaged(f"{name} is not valid JSON ({error}).", "Fix it, or get it again.") from None


def refuse_too_many_files(files: int, where: str) -> None:
    limits.require(files, limits.WEIGHT_FILES, f"{where} has {files:,} weight files")
