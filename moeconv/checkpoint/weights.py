"""Which files of a folder are the model's weights, and the tensors in them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby

from moeconv.errors import Refusal, abbreviate
from moeconv.io import limits
from moeconv.io.header import Entry, parse_header, read_header
from moeconv.io.jsonfile import count_bytes, count_values, parse_object, refuse_oversized
from moeconv.io.store import Store, is_inner_path, read

INDEX = "model.safetensors.index.json"

_NUMBERED = re.compile(r"model(?:\.safetensors)?-([0-9]{1,6})-of-([0-9]{1,6})\.safetensors")
_NOT_THE_MODEL = ("mtp", "consolidated", "adapter")
_UNFINISHED = (".incomplete", ".part", ".partial", ".aria2", ".crdownload", ".download", ".tmp")
UNREADABLE = {".gguf": "GGUF", **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt", ".pkl"), "pickle")}
_OTHER_WEIGHTS = (".index.json", ".onnx", ".h5", ".msgpack", ".npz", *UNREADABLE)


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Entry]
    headers: dict[str, bytes]  # by file
    index: str | None
    extra_files: list[str]  # safetensors files that are no part of the model


def holds_weights(name: str) -> bool:
    """Including backups, such as model.safetensors.bak."""
    return ".safetensors" in name.lower() or name.lower().endswith(_OTHER_WEIGHTS + _UNFINISHED)


def read_json_bytes(store: Store, name: str) -> bytes:
    size = store.size(name)
    if size is None:
        raise Refusal(f"{name} in {store.label} is not a readable file. Finish the download.")
    refuse_oversized(size, name)
    return read(store, name, 0, size)


def find_name(store: Store, wanted: str) -> str | None:
    """The file of this name, in any letter case."""
    names = store.names()
    return wanted if wanted in names else next((n for n in names if n.lower() == wanted), None)


def read_weights(store: Store) -> Weights:
    index = find_name(store, INDEX)
    weight_map = parse_index(read_json_bytes(store, index), index) if index else None
    files = sorted(set(weight_map.values())) if weight_map else _files_without_index(store)
    headers = _read_headers(store, files)
    tensors: dict[str, Entry] = {}
    for file, header in headers.items():
        for entry in parse_header(header, file, store.size(file)):
            if (first := tensors.setdefault(entry.name, entry)) is not entry:
                raise Refusal(
                    f"{entry.name} is in both {first.file} and {file}. Move the file that is not "
                    "part of this model out of the folder."
                )
        if len(tensors) > limits.TENSORS:
            raise Refusal(f"With {file}, the tensors pass the limit of {limits.TENSORS:,}.")
    if weight_map:
        _check_index(weight_map, tensors)
    extra_files = [n for n in store.names() if n.endswith(".safetensors") and n not in headers]
    return Weights(tensors, headers, index, [name for name in extra_files if name[0] != "."])


def _read_headers(store: Store, files: list[str]) -> dict[str, bytes]:
    """All are measured before any is parsed, so that a refusal is quick."""
    names = set(store.names())
    headers, size, values = {}, 0, 0
    _refuse_too_many(len(files), store.label)
    for file in files:
        for marker in (file + ending for ending in _UNFINISHED):
            # aria2 gives a file its full size at once, so only its marker tells.
            if marker in names and (file not in names or marker.endswith(".aria2")):
                raise Refusal(f"{file} is an unfinished download ({marker}). Finish it.")
        header = headers[file] = read_header(store, file)
        size, values = size + count_bytes(header[8:]), values + count_values(header)
        if size > limits.HEADER_BYTES or values > limits.HEADER_VALUES:
            raise Refusal(
                f"With {file}, the headers pass the limit of {limits.HEADER_BYTES:,} bytes or "
                f"{limits.HEADER_VALUES:,} JSON values."
            )
    return headers


def _refuse_too_many(files: int, where: str) -> None:
    if files > limits.WEIGHT_FILES:
        raise Refusal(f"{where} has {files:,} weight files; the limit is {limits.WEIGHT_FILES:,}.")


def parse_index(data: bytes, name: str) -> dict[str, str]:
    """Each tensor's file."""
    weight_map = parse_object(data, name).get("weight_map")
    if (
        not weight_map
        or type(weight_map) is not dict
        or not all(type(f) is str for f in weight_map.values())
    ):
        raise Refusal(f"{name} has no weight_map of tensors to files. Get the file again.")
    if len(weight_map) > limits.TENSORS:
        raise Refusal(f"{name} lists {len(weight_map):,} tensors; the limit is {limits.TENSORS:,}.")
    plain = {file: file.removeprefix("./") for file in set(weight_map.values())}
    _refuse_too_many(len(plain), name)
    for file in sorted(plain):
        if not is_inner_path(plain[file]):
            raise Refusal(
                f"{name} names {file[:200]!r}, which is outside its folder, or is no plain file "
                "name. Get the checkpoint from a source that you trust."
            )
    return {tensor: plain[file] for tensor, file in weight_map.items()}


def _check_index(weight_map: dict[str, str], tensors: dict[str, Entry]) -> None:
    found = {name: entry.file for name, entry in tensors.items()}
    if found != weight_map:
        name = next(n for n in chain(weight_map, found) if weight_map.get(n) != found.get(n))
        raise Refusal(
            f"{INDEX} disagrees with its files: it puts {name[:200]} in "
            f"{weight_map.get(name, 'no file')}, but it is in {found.get(name, 'none of them')}. "
            "Get the index and the weights from one revision."
        )


def _files_without_index(store: Store) -> list[str]:
    names = store.names()
    if single := find_name(store, "model.safetensors"):
        return [single]
    if numbered := [match for name in names if (match := _NUMBERED.fullmatch(name))]:
        totals = sorted({int(match[2]) for match in numbered})
        if len(totals) > 1:
            raise Refusal(
                f"{store.label} has no {INDEX}, and holds sets of {abbreviate(totals)} files. "
                "Add the index, or move out all sets but one."
            )
        absent = sorted(set(range(1, totals[0] + 1)) - {int(match[1]) for match in numbered})
        if absent:
            first, (start, stop) = numbered[0][0], numbered[0].span(1)
            name = f"{first[:start]}{absent[0]:0{stop - start}}{first[stop:]}"
            raise Refusal(f"{name} is missing from {store.label}: its download is unfinished.")
        return [match[0] for match in numbered]
    files = [n for n in names if n.endswith(".safetensors") and not n.startswith(".")]
    if files:
        return [name for name in files if not name.startswith(_NOT_THE_MODEL)] or files
    for name in names:
        if name.endswith(_UNFINISHED):
            raise Refusal(f"{name} is an unfinished download. Finish it.")
        if kind := UNREADABLE.get("." + name.rpartition(".")[2].lower()):
            raise Refusal(
                f"{name} is a {kind} file. moeconv reads only safetensors: get that form of the "
                "checkpoint."
            )
    raise Refusal(
        f"{store.label} holds no .safetensors file. Give a checkpoint's folder or Hub id."
    )


def read_small(store: Store, entries: Iterable[Entry]) -> Iterator[tuple[Entry, bytes]]:
    """The bytes of many small tensors, with one read for those that lie close together."""
    ordered = sorted(set(entries), key=lambda entry: (entry.file, entry.offset))
    for _, neighbours in groupby(ordered, key=lambda entry: (entry.file, entry.offset >> 16)):
        group = list(neighbours)
        start = group[0].offset
        data = read(store, group[0].file, start, max(e.offset + e.nbytes for e in group) - start)
        for entry in group:
            yield entry, data[entry.offset - start : entry.offset - start + entry.nbytes]
