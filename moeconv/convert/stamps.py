"""Noticing a source that changes.

A file's stamp says only that it may have changed: a `chmod` or a new hard link alters it too. So a
stamp never stops a run. It says which bytes to look at again.
"""

from collections.abc import Iterable, Mapping

from moeconv.checkpoint.config import Config
from moeconv.checkpoint.describe import fingerprint
from moeconv.checkpoint.header import read_header
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.scalars import read_scalars
from moeconv.errors import Refusal, some

Stamps = Mapping[str, str]


def source_stamps(model: Model) -> dict[str, str]:
    """Of the files that tensors are made from. The other small files are only copied, last."""
    configs = [name for name in model.small_files if name.lower() in model.config.files]
    return {name: model.store.stamp(name) for name in (*model.weights.headers, *configs)}


def touched_files(before: Stamps, now: Stamps) -> list[str]:
    return [name for name, stamp in now.items() if before.get(name) != stamp]


def is_as_planned(model: Model, planned_fingerprint: str) -> bool:
    """Whether the configs, headers and scalars that were read at the start still stand."""
    store = model.store
    try:
        return (
            repr(Config.read(store)) == repr(model.config)  # a NaN is not equal to itself
            and all(read_header(store, file) == old for file, old in model.weights.headers.items())
            and planned_fingerprint
            == fingerprint(model, {p: read_scalars(store, x) for p, x in model.layers.items()})
        )
    except Refusal:
        return False


def changed_under_run(model: Model, files: Iterable[str]) -> Refusal:
    return Refusal(
        f"{some(list(files))} in {model.store.label} changed while it was being read. Run the same "
        "command again once the source is complete."
    )
