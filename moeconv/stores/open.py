"""What kind of location a name is, and so which store reads it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from moeconv.stores.paths import Location, is_bucket_url, is_hub_id, looks_like_hub_id, real_path
from moeconv.stores.store import FileStore


@dataclass(frozen=True)
class Kind:
    """Its classes are named, and not imported, so that a client is only loaded if it is used."""

    matches: Callable[[Location], bool]
    store: str  # a `FileStore`, which reads
    sink: str  # a `Sink`, which takes a copy of shards


HUB = Kind(is_hub_id, "moeconv.stores.hub.store:HubStore", "moeconv.transfer.hub.sink:HubSink")
FOLDER = Kind(lambda _: True, "moeconv.stores.store:Folder", "moeconv.transfer.folder:FolderSink")
BUCKET = Kind(
    is_bucket_url, "moeconv.stores.bucket.store:BucketStore", "moeconv.transfer.bucket:BucketSink"
)
KINDS = (BUCKET, HUB, FOLDER)  # the first that matches


def kind_of(location: Location, other_end: Path | None = None) -> Kind:
    """Nothing is copied to itself: in `pull a/b -o a/b`, the first is on the Hub."""
    if (
        other_end
        and looks_like_hub_id(location)
        and real_path(Path(location)) == real_path(other_end)
    ):
        return HUB
    return next(kind for kind in KINDS if kind.matches(location))


def kind_of_destination(location: Location, other_end: Path | None = None) -> Kind:
    """A new folder must be written as a path, so that a mistyped Hub id never becomes one."""
    is_path = not isinstance(location, str) or location.startswith(("/", ".", "~"))
    kind = kind_of(location, other_end)
    return HUB if kind is FOLDER and not (is_path or os.path.isdir(location)) else kind


def store_class(location: Location, other_end: Path | None = None) -> type[FileStore]:
    return resolve_name(kind_of(location, other_end).store)


def open_store(
    location: Location, revision: str | None = None, other_end: Path | None = None
) -> FileStore:
    """A bucket by its URL, a folder if there is one of that name, or else a Hub repository."""
    return store_class(location, other_end).open(location, revision)


def recorded_revision(location: Location, id: str | None, commit: str | None) -> str | None:
    """The commit that a record gives for its source, if the location is that repository."""
    return commit if kind_of(location) is HUB and location == id else None
