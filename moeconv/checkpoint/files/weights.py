"""Which files of a folder are the model's weights, and the tensors in them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import add, attrgetter

from moeconv.checkpoint.dialects import mistral
from moeconv.checkpoint.files.index import INDEX, read_index, refuse_too_many_files
from moeconv.errors import Refusal, abbreviate, collecting
from moeconv.errors.problems import Problem
from moeconv.io import limits
from moeconv.io.header import Entry, parse_header, read_entries, read_header
from moeconv.io.jsonfile import count_bytes, count_values, damaged
from moeconv.stores.paths import UNREADABLE
from moeconv.stores.store import Store, read

_HELD_UNMEASURED = 2**28  # bytes of headers; any more are read twice
_NUMBERED = re.compile(r"model(?:\.safetensors)?-([0-9]{1,6})-of-([0-9]{1,6})\.safetensors")
_NOT_THE_MODEL = ("mtp", mistral.STEM, "adapter")
_DRAFT = "mtp.safetensors"
_UNFINISHED = (".incomplete", ".part", ".partial", ".aria2", ".crdownload", ".download", ".tmp")
_OTHER_WEIGHTS = (".index.json", ".onnx", ".h5", ".msgpack", ".npz", *UNREADABLE)


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Entry]
    headers: dict[str, bytes]  # by file
    index: str | None
    extra_files: list[str]  # safetensors files that are no part of the model
    shadowed: list[Entry] = field(default_factory=list)  # copies that the index does not choose


def holds_weights(name: str) -> bool:
    """Including backups, such as model.safetensors.bak."""
    return ".safetensors" in name.lower() or name.lower().endswith(_OTHER_WEIGHTS + _UNFINISHED)


def find_name(store: Store, wanted: str) -> str | None:
    """The file of this name, in any letter case."""
    names = store.names()
    return wanted if wanted in names else next((n for n in names if n.lower() == wanted), None)


def read_weights(store: Store, found: list[Problem] | None = None) -> Weights:
    """Given `found`, each file or tensor that is damaged goes there, and the rest is read."""
    index = _find_index(store)
    files, listed = (
        _listing(read_index(store, index)) if index else (_files_without_index(store), 0)
    )
    headers = _read_headers(store, files, found)
    tensors: dict[str, Entry] = {}
    copies: list[Entry] = []  # of tensors that a later file has too
    for file, header in headers.items():
        own = {}
        with collecting(found):
            own = {entry.name: entry for entry in parse_header(header, file, store.size(file))}
        copies += (tensors[name] for name in sorted(own.keys() & tensors.keys()))
        tensors |= own
        _refuse_too_many_tensors(len(tensors) + len(copies), file)
    if index and _digest(map(attrgetter("name", "file"), tensors.values())) != listed:
        weight_map = read_index(store, index)
        for number, copy in enumerate(copies):
            if weight_map.get(copy.name) == copy.file:
                tensors[copy.name], copies[number] = copy, tensors[copy.name]
        _check_index(index, weight_map, tensors, found)
    extra_files, own_files = [], set(files)
    for file in store.names():
        if file.endswith(".safetensors") and file not in own_files and not file.startswith("."):
            further = read_entries(store, file) if _is_loaded_too(file, index) else []
            if all(entry.name in tensors for entry in further):  # a second copy, if anything
                extra_files.append(file)
                continue
            headers |= _read_headers(store, [file])
            copies += (entry for entry in further if tensors.setdefault(entry.name, entry) != entry)
            _refuse_too_many_tensors(len(tensors) + len(copies), file)
    if copies and not index:
        name = copies[0].name
        raise damaged(
            f"{name} is in both {copies[0].file} and {tensors[name].file}, and no index chooses.",
            "Move the file that is not part of this model out of the folder.",
        )
    return Weights(tensors, headers, index, extra_files, copies)


def _is_loaded_too(file: str, index: str | None) -> bool:
    """With no index, an engine loads every file. SGLang loads a draft's that the index omits."""
    return file == _DRAFT or not (index or file.lower().startswith(_NOT_THE_MODEL))


def _listing(weight_map: dict[str, str]) -> tuple[list[str], int]:
    """An index's files, and a digest of the rest: it is too large to hold beside the tensors."""
    return sorted(set(weight_map.values())), _digest(weight_map.items())


def _digest(homes: Iterable[tuple[str, str]]) -> int:
    """Of tensors' names with their files, in any order."""
    return sum(map(hash, homes))


def _check_index(
    index: str, weight_map: dict[str, str], tensors: dict[str, Entry], found: list[Problem] | None
) -> None:
    """A file that could not be read has been reported already."""
    unread = {*weight_map.values()} - {entry.file for entry in tensors.values()} if found else ()
    for name in weight_map | tensors:
        listed = weight_map.get(name, "no file")
        held = tensors[name].file if name in tensors else "none of them"
        if listed != held and listed not in unread:
            with collecting(found):
                raise damaged(
                    f"{index} disagrees with its files: it puts {name[:200]} in {listed}, but it "
                    f"is in {held}.",
                    "Get the index and the weights from one revision.",
                )


def is_consolidated(store: Store) -> bool:
    """Whether the only weights are in Mistral's own format. A release may have both kinds."""
    names = [name.lower() for name in store.names() if ".safetensors" in name.lower()]
    others = [name for name in names if not name.startswith((".", *_NOT_THE_MODEL))]
    return not others and any(name.startswith(mistral.STEM) for name in names)


def _find_index(store: Store) -> str | None:
    return find_name(store, mistral.INDEX if is_consolidated(store) else INDEX)


def _read_headers(
    store: Store, files: list[str], found: list[Problem] | None = None
) -> dict[str, bytes]:
    """All are measured before any is parsed, so that a refusal is quick and holds little."""
    names = set(store.names())
    headers: dict[str, bytes] = {}
    size = values = tensors = 0
    refuse_too_many_files(len(files), store.label)
    for file in files:
        header = b""
        with collecting(found):
            for marker in (file + ending for ending in _UNFINISHED):
                # aria2 gives a file its full size at once, so only its marker tells.
                if marker in names and (file not in names or marker.endswith(".aria2")):
                    raise damaged(f"{file} is an unfinished download ({marker}).", "Finish it.")
            header = read_header(store, file)
        size, values = size + count_bytes(header[8:]), values + count_values(header)
        if size > limits.HEADER_BYTES or values > limits.HEADER_VALUES:
            raise Refusal(
                f"With {file}, the headers pass the limit of {limits.HEADER_BYTES:,} bytes or "
                f"{limits.HEADER_VALUES:,} JSON values.",
                code="over_limit",
            )
        _refuse_too_many_tensors(tensors := tensors + header.count(b'"data_offsets":'), file)
        if header:
            headers[file] = header if size <= _HELD_UNMEASURED else b""
    return {file: header or read_header(store, file) for file, header in headers.items()}


def _refuse_too_many_tensors(count: int, file: str) -> None:
    if count > limits.TENSORS:
        raise Refusal(
            f"With {file}, the tensors pass the limit of {limits.TENSORS:,}.", code="over_limit"
        )


def _files_without_index(store: Store) -> list[str]:
    names = store.names()
    if single := find_name(store, "model.safetensors"):
        return [single]
    if numbered := [match for name in names if (match := _NUMBERED.fullmatch(name))]:
        totals = sorted({int(match[2]) for match in numbered})
        if len(totals) > 1:
            raise damaged(
                f"{store.label} has no {INDEX}, and holds sets of {abbreviate(totals)} files.",
                "Add the index, or move out all sets but one.",
            )
        absent = sorted(set(range(1, totals[0] + 1)) - {int(match[1]) for match in numbered})
        if absent:
            first, (start, stop) = numbered[0][0], numbered[0].span(1)
            name = f"{first[:start]}{absent[0]:0{stop - start}}{first[stop:]}"
            raise Refusal(
                f"{name} is missing from {store.label}: its download is unfinished.",
                code="damaged_file",
            )
        return [match[0] for match in numbered]
    files = [n for n in names if n.endswith(".safetensors") and not n.startswith(".")]
    if files:
        return [name for name in files if not name.startswith(_NOT_THE_MODEL)] or files
    for name in names:
        if name.endswith(_UNFINISHED):
            raise damaged(f"{name} is an unfinished download.", "Finish it.")
        if kind := UNREADABLE.get("." + name.rpartition(".")[2].lower()):
            raise Refusal(
                f"{name} is a {kind} file. moeconv reads only safetensors: get that form of the "
                "checkpoint.",
                code="unknown_layout",
            )
    raise Refusal(
        f"{store.label} holds no .safetensors file.",
        "Give a checkpoint's folder or Hub id.",
        code="not_found",
    )


def read_small(store: Store, entries: Iterable[Entry]) -> dict[str, bytes]:
    """The bytes of many small tensors by name, with one read for those that lie close together."""
    neighbours: dict[tuple[str, int], list[Entry]] = defaultdict(list)
    for entry in entries:
        neighbours[entry.file, entry.offset >> 16].append(entry)
    found = {}
    for (file, _), group in sorted(neighbours.items()):
        names, _, _, _, offsets, sizes = zip(*group, strict=True)
        start, stops = min(offsets), [*map(add, offsets, sizes)]
        data = read(store, file, start, max(stops) - start)
        for name, offset, stop in zip(names, offsets, stops, strict=True):
            found[name] = data[offset - start : stop - start]
    return found
