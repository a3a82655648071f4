"""What a branch holds, and whether a push may change it."""

from dataclasses import dataclass

from moeconv.checkpoint.model import MANIFEST
from moeconv.errors import Refusal, some
from moeconv.hub.card import CARD
from moeconv.hub.shards import UNFINISHED, read_json, read_manifest
from moeconv.hub.snapshot import Snapshot
from moeconv.jsonfile import decode, dump, parse_object
from moeconv.shards.manifest import Manifest, is_output_file, rank_of
from moeconv.shards.parts import belong_together, identity


@dataclass(frozen=True)
class Unfinished:
    """Tells a later push whose the files are, on a branch that has no manifest."""

    identity: str
    files: list[str]  # those that belong to no rank

    @classmethod
    def of(cls, manifest: Manifest) -> "Unfinished":
        return cls(identity(manifest), [name for name in manifest.files if rank_of(name) is None])

    def to_bytes(self) -> bytes:
        return dump(vars(self))


@dataclass(frozen=True)
class Branch:
    label: str
    head: Snapshot
    manifest: Manifest | None  # None also if it cannot be read
    unfinished: Unfinished | None

    @classmethod
    def open(cls, repo: str, name: str) -> "Branch":
        head, label = Snapshot.open(repo, name), f"The branch {name} of {repo}"
        manifest = unfinished = None
        if MANIFEST in head.files:
            try:
                manifest = read_manifest(head)
            except Refusal:  # damaged, or from a newer moeconv: other shards, in any case
                manifest = None
        elif UNFINISHED in head.files:
            document = parse_object(read_json(head, UNFINISHED), UNFINISHED)
            unfinished = decode(Unfinished, document, UNFINISHED)
        elif strangers := [n for n in head.files if n != CARD and not n.startswith(".")]:
            raise Refusal(
                f"{label} holds {some(strangers)}, and no shards. Push to another repository or "
                "--revision; not even --overwrite replaces other files."
            )
        return cls(label, head, manifest, unfinished)

    @property
    def vacant(self) -> bool:
        return MANIFEST not in self.head.files and not self.unfinished

    def is_for(self, manifest: Manifest) -> bool:
        """Whether it holds a part of these shards, finished or not."""
        if self.manifest:
            return belong_together(self.manifest, manifest)
        return self.unfinished is not None and self.unfinished.identity == identity(manifest)

    def taken(self) -> Refusal:
        held = "an unfinished upload of other shards" if self.unfinished else "other shards"
        if self.manifest:
            held += f" ({self.manifest.degree.flags} --backend {self.manifest.backend})"
        return Refusal(
            f"{self.label} holds {held}. Give `moeconv push` another --revision, or --overwrite to "
            "replace them."
        )

    def own_files(self) -> set[str]:
        """Those that a push put there. A file that a person added is not among them."""
        record = self.manifest or self.unfinished
        listed = {MANIFEST, CARD, *filter(is_output_file, record.files if record else ())}
        return {n for n in self.head.files if n in listed or ("/" in n and is_output_file(n))}
