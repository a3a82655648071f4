"""The files that every rank reads: common/, the configs, the tokenizer and the like."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from fnmatch import fnmatchcase

from moeconv.checkpoint.files.small_files import TEMPLATES, is_read_by_engines
from moeconv.errors import CheckFailed
from moeconv.shards.manifest import COMMON, ORIGIN, Manifest, is_tensor_file, rank_of
from moeconv.stores.store import Store

# Up to this size a file takes milliseconds to hash, so every rank does it before reading it.
SMALL_BYTES = 64 * 2**20

_FOR_PEOPLE = re.compile(r"(.*/)?([^/]*\.md|(README|LICEN[CS]E|NOTICE)[^/]*)")
# By folder: what an engine takes from there, beside the small files of the root.
_TAKEN = {
    "": ("*.safetensors", "*.index.json", "*.bin", "*.pt"),
    COMMON: ("*.safetensors", "*.index.json"),
    TEMPLATES: ("*.jinja",),
}


def shared_files(manifest: Manifest) -> list[str]:
    return [n for n in manifest.files if rank_of(n) is None and not n.startswith(f"{ORIGIN}/")]


def is_for_people(name: str) -> bool:
    return bool(_FOR_PEOPLE.fullmatch(name))


def unlisted_files(store: Store, listed: Collection[str]) -> list[str]:
    """Those that an engine would read: it takes whatever lies there, listed or not."""
    carried = _carried_folders(listed)
    names: list[str] = []
    for folder in {*_TAKEN, *carried}:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            names += store.names(folder)
    return sorted(name for name in names if name not in listed and _would_be_read(name, carried))


def stray(name: str) -> str:
    return f"{name} is no part of this output, but an engine would read it."


def refuse_unlisted(
    store: Store, listed: Collection[str], remedy: Callable[[str], str] = lambda _: ""
) -> None:
    if names := unlisted_files(store, listed):
        how = f"Move it away. {remedy(names[0])}".rstrip()
        raise CheckFailed(f"{store.label}: {stray(names[0])}", how, code="damaged_output")


def _carried_folders(listed: Collection[str]) -> set[str]:
    """The source's own, the root among them."""
    carried = (n for n in listed if not is_tensor_file(n) and not n.startswith(f"{ORIGIN}/"))
    return {"", *(name.rpartition("/")[0] for name in carried)}


def _would_be_read(name: str, carried_folders: set[str]) -> bool:
    folder, _, file = name.rpartition("/")
    taken = any(fnmatchcase(file, pattern) for pattern in _TAKEN.get(folder, ()))
    return file[0] != "." and (taken or (folder in carried_folders and is_read_by_engines(name)))
