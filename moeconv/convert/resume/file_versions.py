"""Noticing a source that changes.

A file's stamp says only that it may have changed: a `chmod` or a new hard link alters it too. So a
stamp never stops a run. It says which bytes to look at again.
"""

from collections.abc import Iterable, Mapping

from moeconv.checkpoint.describe import fingerprint
from moeconv.checkpoint.experts.scalars import read_scalars
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.small_files import find_small_files, is_read_by_engines
from moeconv.checkpoint.model import Model
from moeconv.convert.streamed import files_of, through
from moeconv.errors import Refusal, abbreviate
from moeconv.io.header import read_header

FileVersions = Mapping[str, str]


def source_versions(model: Model, *, anew: bool = False) -> dict[str, str]:
    """Of the weights, and of the small files that an engine reads.

    A bucket is read as it was first listed, so what it holds now takes `anew`.
    """
    store = model.store
    if anew and store.streamed:
        store = through(store, files_of(store).relisted())
    names = (*model.weights.headers, *filter(is_read_by_engines, store.names()))
    return {name: store.version(name) for name in names}


def touched_files(before: FileVersions, now: FileVersions) -> list[str]:
    return [name for name in {**now, **before} if before.get(name) != now.get(name)]


def is_as_planned(model: Model, planned_fingerprint: str) -> bool:
    """Whether the files, configs, headers and scalars that were read at the start still stand."""
    store = model.store
    try:
        return (
            _served(model.small_files)
            == _served(find_small_files(store, model.weights, model.config)[0])
            and repr(Config.read(store, model.config.name))
            == repr(model.config)  # a NaN is not equal to itself
            and all(read_header(store, file) == old for file, old in model.weights.headers.items())
            and planned_fingerprint
            == fingerprint(model, {p: read_scalars(store, x) for p, x in model.layers.items()})
        )
    except Refusal:
        return False


def _served(names: list[str]) -> list[str]:
    return list(filter(is_read_by_engines, names))


def changed_under_run(model: Model, files: Iterable[str], how: str = "") -> Refusal:
    return Refusal(
        f"{abbreviate(list(files))} in {model.store.label} changed while it was being read.",
        f"Run the same command again once the source is complete{how}.",
        code="source_changed",
    )
