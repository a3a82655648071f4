"""Checks of the files beside a source's weights."""

import json
from collections.abc import Collection

from moeconv.checkpoint.files.small_files import is_read_by_engines
from moeconv.checkpoint.model import Model
from moeconv.convert.shard_store import source_shards
from moeconv.errors import abbreviate, let_through
from moeconv.errors.problems import Problem
from moeconv.io.jsonfile import LFS_POINTER
from moeconv.shards.manifest import is_output_file, is_tensor_file
from moeconv.shards.shared_files import unlisted_files
from moeconv.stores.digests import fails_its_digest, noted_digest
from moeconv.stores.store import Store, read

_TEXT = (".json", ".jinja", ".txt", ".py", ".tiktoken")
_READ_WHOLE = 2**20  # bytes; of a longer file, only the ends are read


def check_source_files(model: Model, allow: Collection[str]) -> list[str]:
    """Refuse a source whose output would lack, or spoil, a file that an engine reads.

    Returns the codes that were let through.
    """
    problems = [*uncarried_files(model), *edited_files(model), *damaged_files(model)]
    return let_through(problems, allow)


def uncarried_files(model: Model) -> list[Problem]:
    has_code = "auto_map" in model.config.root  # which may import any module beside it
    problems = [
        problem
        for name, problem in model.uncarried.items()
        if is_read_by_engines(name) or (has_code and name.endswith(".py"))
    ]
    for name in filter(is_read_by_engines, model.small_files):
        if is_tensor_file(name) or not is_output_file(name):
            cause = f"{name} is in a folder whose name an output needs for itself."
            problems.append(Problem("file_not_carried", cause, "Rename that folder, or move it."))
    output = source_shards(model.store)
    if output and (added := unlisted_files(output.store, output.manifest.files)):
        cause = f"{abbreviate(added)} in {output.label} is no part of those shards."
        remedy = "Move it away. To add a file, add it to their source, or to what `merge` gives."
        problems.append(Problem("file_not_carried", cause, remedy))
    return problems


def edited_files(model: Model) -> list[Problem]:
    """If any differs from the digest that the Hub gave, the store no longer claims a commit."""
    store, names = model.store, [*model.small_files, *filter(None, [model.weights.index])]
    if edited := [name for name in names if fails_its_digest(store, name)]:
        store.commit = None
    return [
        Problem(
            "edited_file",
            f"{name} is damaged, or was edited: it does not match the digest that the Hub gave.",
            "Get it again with `hf download --force-download`.",
        )
        for name in filter(is_read_by_engines, edited)
    ]


def damaged_files(model: Model) -> list[Problem]:
    """What an unfinished download leaves of a tokenizer, a template or code that has no digest."""
    return [
        Problem("incomplete_checkpoint", f"{name} {damage}.", "Get it again, or remove it.")
        for name in filter(is_read_by_engines, model.small_files)
        if not noted_digest(model.store, name) and (damage := _damage(model.store, name))
    ]


def _damage(store: Store, name: str) -> str | None:
    size = store.size(name) or 0
    if not size:
        return None if name.endswith(".py") else "is empty"
    whole = size <= _READ_WHOLE
    start = read(store, name, 0, size if whole else 4096)
    end = start if whole else read(store, name, size - 4096, 4096)
    if start.startswith(LFS_POINTER):
        return "is a Git LFS pointer, which `git lfs pull` replaces with the file"
    if not start.strip(b"\0") or (name.endswith(_TEXT) and bytes(8) in start + end):
        return "has zeros in place of its bytes"
    if not (name.endswith(".json") and start.lstrip()[:1] in b"{[<"):
        return None
    sound = _is_json(start) if whole else end.rstrip().endswith((b"}", b"]"))
    return None if sound else "is cut short, or is not valid JSON"


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return False
    return True
