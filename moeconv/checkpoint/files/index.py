"""A checkpoint's index: the file of each tensor."""

import codecs
import json

import msgspec

from moeconv.errors import Refusal
from moeconv.io import limits
from moeconv.io.jsonfile import (
    count_bytes,
    count_values,
    parse_object,
    readable_size,
)
from moeconv.stores.store import Store, is_inner_path, read_large

INDEX = "model.safetensors.index.json"

_OTHER_VALUES = 1000  # the metadata's


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


def read_index(store: Store, name: str) -> dict[str, str]:
    readable_size(store, name, limits.INDEX_BYTES)
    return parse_index(read_large(store, name), name)


def parse_index(data: bytes | bytearray, name: str) -> dict[str, str]:
    size, values = count_bytes(data), count_values(data)
    if size <= limits.JSON_BYTES and values <= limits.JSON_VALUES:
        weight_map = parse_object(bytes(data), name).get("weight_map")
    elif size > limits.INDEX_BYTES:
        raise Refusal(
            f"{name} passes the limit of {limits.INDEX_BYTES // 4:,} bytes on non-ASCII JSON.",
            code="over_limit",
        )
    elif values > limits.TENSORS + _OTHER_VALUES:
        raise Refusal(
            f"{name} has {values:,} entries; the limit is {limits.TENSORS:,} tensors.",
            code="over_limit",
        )
    else:
        weight_map = _large_weight_map(data, name)
    if not weight_map or type(weight_map) is not dict or {*map(type, weight_map.values())} != {str}:
        raise Refusal(
            f"{name} has no weight_map of tensors to files.",
            "Get the file again.",
            code="damaged_file",
        )
    if len(weight_map) > limits.TENSORS:
        raise Refusal(
            f"{name} lists {len(weight_map):,} tensors; the limit is {limits.TENSORS:,}.",
            code="over_limit",
        )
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


def _large_weight_map(data: bytes | bytearray, name: str) -> dict[str, str]:
    """`parse_object` would hold six times the file's size. This builds nothing but the map."""
    try:
        encoding = json.detect_encoding(bytes(data[:4]))
        if encoding.startswith("utf-8"):
            text = memoryview(data)[3 * data.startswith(codecs.BOM_UTF8) :]
            return msgspec.json.decode(text, type=_Index).weight_map
        return msgspec.json.decode(data.decode(encoding), type=_Index).weight_map
    except msgspec.ValidationError:
        return {}
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Refusal(
            f"{name} is not valid JSON ({error}).", "Fix it, or get it again.", code="damaged_file"
        ) from None


def refuse_too_many_files(files: int, where: str) -> None:
    if files > limits.WEIGHT_FILES:
        raise Refusal(
            f"{where} has {files:,} weight files; the limit is {limits.WEIGHT_FILES:,}.",
            code="over_limit",
        )
