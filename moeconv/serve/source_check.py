"""Whether shards were made from the model that an engine was given."""

import os
from contextlib import suppress
from pathlib import Path
from typing import cast

from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.weights import holds_weights, read_weights
from moeconv.errors import Unavailable, abbreviate, system_errors
from moeconv.errors.problems import Problem
from moeconv.serve import node_cache
from moeconv.serve.held_ranges import HeldRanges, Range
from moeconv.shards.document import digest
from moeconv.shards.reading import Shards
from moeconv.shards.source_digests import config_digests, samples_of, source_digests
from moeconv.stores.hub.cache import cached, is_as_downloaded
from moeconv.stores.open import BUCKET, HUB, kind_of, open_store, store_class
from moeconv.stores.store import MANIFEST, FileStore, Folder

_OR_UNSET = "or unset MOECONV_SHARDS."
_GAP = 2**14  # bytes: in a bucket, samples that are closer share a request


@system_errors()
def source_problem(
    output: Shards, model: str, revision: str | None, noting: bool = True
) -> Problem | None:
    """By the commit if both have one, and otherwise by configs, headers and samples.

    Unless `noting`, it writes nothing to the node's cache.
    """
    made, recorded = output.manifest.source, output.manifest.source_digests
    if not recorded:
        return Problem(
            "other_source",
            f"{output.label} is from an earlier moeconv, with no digests to compare with {model}.",
            f"Run the same `moeconv shard` again, which only adds them, {_OR_UNSET}",
        )
    snapshot = _snapshot(output, model, revision)
    if made.commit and (commit := _commit(snapshot, model, revision)):
        if commit == made.commit:
            return _problem(output, model, _differing_configs(output, snapshot) if snapshot else [])
        return Problem(
            "other_source",
            f"{output.label} was made from {made.id} at commit {made.commit}, but the model is "
            f"{model} at {commit}.",
            f"Serve that commit with --revision, run `moeconv shard` on this one, {_OR_UNSET}",
        )
    at_hand = snapshot and (_is_edited(snapshot) or recorded.keys() <= set(snapshot.names()))
    store = snapshot if snapshot and at_hand else _open(model, revision)
    if store.size(MANIFEST) is not None:
        cause = f"The model, {model}, is itself shards, but MOECONV_SHARDS names {output.label}."
        return Problem("other_source", cause, f"Give their source as the model, {_OR_UNSET}")
    differing = _differing_once if store.streamed and noting else _differing
    return _problem(output, model, differing(output, store))


def _problem(output: Shards, model: str, changed: list[str]) -> Problem | None:
    if not changed:
        return None
    flag = " with --overwrite" if any(map(holds_weights, changed)) else ""
    return Problem(
        "other_source",
        f"{output.label} was not made from {model} as it is now: they differ in "
        f"{abbreviate(changed)}.",
        f"Run `moeconv shard` on this model{flag}, {_OR_UNSET}",
    )


def _differing_configs(output: Shards, snapshot: Folder) -> list[str]:
    """An engine has fetched only those that it reads."""
    found = config_digests(Config.read(snapshot, output.config_name))
    return [name for name in found if found[name] != output.manifest.source_digests.get(name)]


def _differing(output: Shards, store: FileStore) -> list[str]:
    recorded, config = output.manifest.source_digests, Config.read(store, output.config_name)
    weights = read_weights(store)
    if store.streamed:  # each sample costs a request, so all are asked for at once
        samples = (
            Range(file, offset, offset + size)
            for file, header in weights.headers.items()
            for offset, size in samples_of(file, header)
        )
        (held := HeldRanges(store)).hold(samples, _GAP)
        store = cast(FileStore, held)
    found = source_digests(store, config, weights)
    return [name for name in recorded | found if recorded.get(name) != found.get(name)]


def _differing_once(output: Shards, store: FileStore) -> list[str]:
    """A node notes a source that has passed, for its other ranks and its later starts."""
    folder = node_cache.folder_of(output.manifest)
    versions = {name: store.version(name) for name in store.names()}
    note = folder / f".source-{digest({store.label: [versions, output.manifest.source_digests]})}"
    with node_cache.writing(folder):
        if not note.exists() and (changed := _differing(output, store)):
            return changed
        note.touch()
    return []


def source_version(output: Shards, model: str, revision: str | None) -> object:
    """It changes if the model does, however little."""
    snapshot = _snapshot(output, model, revision)
    if commit := _commit(snapshot, model, revision):
        return commit
    store = snapshot or _open(model, revision)
    return {name: store.version(name) for name in store.names() if holds_weights(name)}


def newest_version(output: Shards, model: str) -> object:
    """As `source_version`, but it asks the Hub: the cache's `main` may be behind."""
    if kind_of(model) is HUB:
        with suppress(Unavailable):
            return _open(model, None).commit
    return source_version(output, model, None)


def _snapshot(output: Shards, model: str, revision: str | None) -> Folder | None:
    """The model's folder in the Hub cache, from which the engine has just read the config."""
    if kind_of(model) is HUB:
        config = cached(model, output.config_name, revision)
        return Folder(config.parent) if config else None
    return folder if os.path.isdir(model) and (folder := Folder(Path(model))).commit else None


def _commit(snapshot: Folder | None, model: str, revision: str | None) -> str | None:
    if snapshot:
        return None if _is_edited(snapshot) else snapshot.commit
    return _open(model, revision).commit if kind_of(model) is HUB else None


def _is_edited(snapshot: Folder) -> bool:
    weights = (name for name in snapshot.names() if name.endswith(".safetensors"))
    return not all(is_as_downloaded(snapshot.path_of(name)) for name in weights)


def _open(model: str, revision: str | None) -> FileStore:
    if kind_of(model) is BUCKET:  # opened as `shard` does, it asks for many headers at once
        return open_store(model)
    return store_class(model).open(model, revision, in_engine=True)
