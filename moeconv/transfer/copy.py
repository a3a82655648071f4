"""One copy between any two stores: the source is read and checked, and a sink takes it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pkgutil import resolve_name
from typing import Any

from moeconv.convert.carried import SmallFile
from moeconv.convert.verdict import Launched
from moeconv.engines.serving import serve_command
from moeconv.errors import Refusal
from moeconv.shards.manifest import Manifest
from moeconv.shards.reading import Shards
from moeconv.stores.open import Kind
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

    def require_none_for_the_hub(self, reason: str) -> None:
        if self.revision or self.public or self.base_model:
            raise Refusal(
                f"{reason}; --revision, --public and --base-model are for the Hub.",
                "Leave them out.",
                code="bad_option",
            )


@dataclass(frozen=True)
class Pushed:
    repo: str  # or the folder, or the URL in a bucket
    revision: str | None  # None but on the Hub, as `commit` is
    url: str
    commit: str | None
    manifest: Manifest  # the destination's, which may have more ranks than were pushed
    allowed: list[str] = field(default_factory=list)  # the codes that this push let through
    unknown_files: list[str] = field(default_factory=list)  # uploaded all the same
    launch: Launched | None = None

    @property
    def serve_command(self) -> str | None:
        return self.launch.serve_command if self.launch else self.standalone_command

    @property
    def standalone_command(self) -> str | None:
        """Names the commit, so that every node loads the same shards. None until it has all."""
        if self.launch:
            return self.launch.standalone_command
        if self.manifest.absent_ranks:
            return None
        return serve_command(self.manifest, self.repo, self.commit)

    def to_json(self) -> dict[str, Any]:
        return {
            "repo": self.repo,
            "revision": self.revision,
            "url": self.url,
            "commit": self.commit,
            "present_ranks": self.manifest.present_ranks,
            "absent_ranks": self.manifest.absent_ranks,
            "allowed": self.allowed,
            "unknown_files": self.unknown_files,
            "serve_command": self.serve_command,
            "standalone_command": self.standalone_command,
            "launch": self.launch and asdict(self.launch),
        }


class Sink(ABC):
    """Where shards are copied to. It is never taken for whole before it is."""

    @abstractmethod
    def __init__(self, location: Location, options: CopyOptions) -> None: ...

    @abstractmethod
    def receive(self, shards: Shards) -> Pushed:
        """Check and write what the manifest lists, and that last.

        An unfinished copy is resumed, and other ranks of the same shards are kept. Other shards
        are replaced only with `overwrite`.
        """

    @abstractmethod
    def preflight(self, draft: Manifest, files: Mapping[str, SmallFile]) -> None:
        """Refuse now what `receive` would refuse after hours of conversion."""


def open_sink(kind: Kind, location: Location, options: CopyOptions) -> Sink:
    return resolve_name(kind.sink)(location, options)


def copy(shards: Shards, sink: Sink) -> Pushed:
    """Damage that a listing shows is found before anything is written."""
    shards.require_sound(shards.manifest.files, hashed=False)
    return sink.receive(shards)
