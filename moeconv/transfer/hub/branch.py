"""What a branch holds, and whether a push may change it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import xxhash

from moeconv.errors import CheckFailed, Refusal, abbreviate
from moeconv.io.jsonfile import decode, dump, parse_object, refuse_oversized
from moeconv.shards.identity import are_parts_of_one_output, changed_small_files, conversion_id
from moeconv.shards.manifest import (
    MANIFEST,
    ORIGIN_FILES,
    Manifest,
    is_output_file,
    is_tensor_file,
    parse_manifest,
    rank_of,
)
from moeconv.shards.reading import UNFINISHED
from moeconv.stores.hub.snapshot import Snapshot

T = TypeVar("T")

CARD = "README.md"


@dataclass(frozen=True)
class Unfinished:
    """Tells a later push whose the files are, on a branch that has no manifest."""

    identity: str
    files: list[str]  # those that belong to no rank

    @classmethod
    def of(cls, manifest: Manifest) -> "Unfinished":
        shared = {n: file.xxh3_128 for n, file in manifest.files.items() if rank_of(n) is None}
        digest = xxhash.xxh3_128_hexdigest(dump([conversion_id(manifest), sorted(shared.items())]))
        return cls(digest, [*shared])

    @classmethod
    def parse(cls, data: bytes) -> "Unfinished":
        return decode(cls, parse_object(data, UNFINISHED), UNFINISHED)

    def to_bytes(self) -> bytes:
        return dump(vars(self))


@dataclass(frozen=True)
class Branch:
    label: str
    head: Snapshot
    manifest: Manifest | None
    unfinished: Unfinished | None
    unreadable: str | None  # why neither could be read, though one is there

    @classmethod
    def open(cls, repo: str, name: str) -> "Branch":
        head, label = Snapshot.open(repo, name), f"The branch {name} of {repo}"
        manifest = unfinished = unreadable = None
        if MANIFEST in head.files:
            manifest, unreadable = _read(head, MANIFEST, parse_manifest)
        elif UNFINISHED in head.files:
            unfinished, unreadable = _read(head, UNFINISHED, Unfinished.parse)
        elif extra_files := [n for n in head.files if n != CARD and not n.startswith(".")]:
            raise Refusal(
                f"{label} holds {abbreviate(extra_files)}, and no shards.",
                "Push to another repository or --revision; not even --overwrite replaces other "
                "files.",
                code="output_not_empty",
            )
        return cls(label, head, manifest, unfinished, unreadable)

    @property
    def vacant(self) -> bool:
        return not (self.manifest or self.unfinished or self.unreadable)

    def is_for(self, manifest: Manifest) -> bool:
        """Whether it holds a part of these shards, finished or not."""
        if self.manifest:
            return are_parts_of_one_output(self.manifest, manifest)
        return self.unfinished == Unfinished.of(manifest)

    def taken(self, manifest: Manifest) -> Refusal:
        held = "an unfinished upload of other shards" if self.unfinished else "other shards"
        if self.manifest and (changed := changed_small_files(self.manifest, manifest)):
            held += f", with another {abbreviate(changed)}"
        elif self.manifest:
            held += f" ({self.manifest.parallel.flags} --backend {self.manifest.backend})"
        elif self.unreadable:
            held += f", whose record cannot be read ({self.unreadable.removesuffix('.')})"
        return Refusal(
            f"{self.label} holds {held}.",
            "Give `moeconv push` another --revision, or --overwrite to replace them.",
            code="other_conversion",
        )

    def own_files(self) -> set[str]:
        """Those that a push put there. A file that a person added is not among them."""
        record = self.manifest or self.unfinished
        listed = {MANIFEST, CARD, *filter(is_output_file, record.files if record else ())}
        return {
            name
            for name in self.head.files
            if name in listed or is_tensor_file(name) or name.startswith(f"{ORIGIN_FILES}/")
        }


def _read(head: Snapshot, name: str, parse: Callable[[bytes], T]) -> tuple[T | None, str | None]:
    """A record, or why it is unreadable: damaged, or from a newer moeconv.

    A download that fails says nothing about the record, and is raised.
    """
    try:
        refuse_oversized(head.files[name].size, name)
    except Refusal as error:
        return None, str(error)
    data = head.read(name)
    try:
        return parse(data), None
    except (CheckFailed, Refusal) as error:
        return None, str(error)
