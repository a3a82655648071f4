"""One copy between any two stores: the source is read and checked, and a sink takes it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name

from moeconv.convert.carried import SmallFile
from moeconv.shards.manifest import Manifest
from moeconv.shards.reading import Shards
from moeconv.convert.shard_store import Kind
from moeconv.stores.paths import Location


@dataclass(frozen=True)
class CopyOptions:
    overwrite: bool = False
    workers: int | None = None
    # These are for the Hub.
    revision: str | None = None
    public: bool = False
    base_model: str | None = None
    allow: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Copied:
    location: str  # as an engine is given it
    url: str
    manifest: Manifest  # the destination's, which may have more ranks than were copied
    revision: str | None = None
    commit: str | None = None
    allowed: list[str] = field(default_factory=list)  # the codes that this copy let through
    unknown_files: list[str] = field(default_factory=list)  # uploaded all the same


class Sink(ABC):
    """Where shards are copied to. It is never taken for whole before it is."""

    @abstractmethod
    def __init__(self, location: Location, options: CopyOptions) -> None: ...

    @abstractmethod
    def receive(self, shards: Shards) -> Copied:
        """Check and write what the manifest lists, and that last.

        An unfinished copy is resumed, and other ranks of the same shards are kept. Other shards
        are replaced only with `overwrite`.
        """

    @abstractmethod
    def preflight(self, draft: Manifest, files: Mapping[str, SmallFile]) -> None:
        """Refuse now what `receive` would refuse after hours of conversion."""


def open_sink(kind: Kind, location: Location, options: CopyOptions) -> Sink:
    return resolve_name(kind.sink)(location, options)


def copy(shards: Shards, sink: Sink) -> Copied:
    """Damage that a listing shows is found before anything is written."""
    shards.require_sound(shards.manifest.files, hashed=False)
    return sink.receive(shards)
