"""Putting files into a bucket, so that two writers never mix.

A bucket has no lock that ends with a process. Instead UNFINISHED names a turn, in which any number
of runs of one conversion may write. Before a file is sent, a claim fixes its bytes for that turn.
So a file that is there is finished, and runs that send the same file send the same bytes. Whoever
replaces the output begins a new turn, which stops the runs of the old one. That turn is staged: its
files wait beside their claims, and the old output stays until bucket_swap.py puts them in place.
"""

import base64
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from moeconv.errors import CheckFailed, MoeconvError, Refusal, naming
from moeconv.io.jsonfile import as_json, decode, dump, parse_object
from moeconv.io.writer import FileRecord
from moeconv.runtime.progress import Advance, ignore
from moeconv.shards.files import checked
from moeconv.shards.manifest import MANIFEST, parse_manifest
from moeconv.shards.reading import UNFINISHED
from moeconv.stores.bucket.client import PART_BYTES, Bucket, Object
from moeconv.stores.store import is_inner_path

WORK = ".moeconv-upload/"  # the claims and the marks of each turn
STAGED = "new-"  # begins the name of a folder there that holds its files too
MEMO = ".moeconv-memo"
CLAIM, MARK = ".claim", ".sent"


@dataclass(frozen=True)
class Turn:
    identity: str  # of what is written
    id: str
    folder: str = ""  # in WORK. A turn that only stops the runs before it keeps their folder
    replaces: list[str] = field(default_factory=list)  # an earlier output's files

    @property
    def staged(self) -> bool:
        return self.folder.startswith(STAGED)


NO_TURN = Turn("", "")


@dataclass(frozen=True)
class Claim:
    record: FileRecord
    encoded_note: str = field(default="", compare=False)

    @property
    def note(self) -> bytes:
        return base64.b64decode(self.encoded_note)


def claimed_names(objects: Iterable[str]) -> set[str]:
    claims = (name for name in objects if name.startswith(WORK) and name.endswith(CLAIM))
    names = (name.removeprefix(WORK).partition("/")[2].removesuffix(CLAIM) for name in claims)
    return set(filter(is_inner_path, names))


def read_turn(bucket: Bucket) -> tuple[Turn | None, Object | None]:
    """A damaged one belongs to nobody, so only --overwrite takes it."""
    if not (found := bucket.get(UNFINISHED)):
        return None, None
    try:
        return decode(Turn, parse_object(found[0], UNFINISHED), UNFINISHED), found[1]
    except MoeconvError:
        return NO_TURN, found[1]


@dataclass(frozen=True)
class Uploader:
    """It can be pickled, for workers on any machine."""

    bucket: Bucket
    turn: Turn

    def put(
        self,
        name: str,
        content: Path | Iterable[bytes],
        record: FileRecord,
        note: bytes = b"",
        advance: Advance = ignore,
    ) -> None:
        """The file appears only if it matches `record`. `note` is kept for a run that resumes."""
        self.claim(name, Claim(record, base64.b64encode(note).decode()))
        pieces = self._checked(name, content, record, advance)
        try:
            if record.bytes > PART_BYTES:
                sent = self.bucket.upload(self.place(name), pieces, record.bytes)
            else:
                sent = self._put_whole(self.place(name), b"".join(pieces))
        except CheckFailed:
            raise
        except MoeconvError as error:
            # A run that has published this very file aborts its other uploads, and ends the turn.
            if error.code == "source_changed" or not self._is_published(name, record):
                self.require_turn()
                raise
        else:
            self.bucket.put(self.mark(name, sent), b"")

    def install(self, name: str, record: FileRecord) -> None:
        """Copy a staged file to its name."""
        try:
            self.require_turn()
            self.bucket.copy(self.place(name), name, record.bytes)
        except MoeconvError:
            if not self._is_published(name, record):
                self.require_turn()
                raise

    def _put_whole(self, name: str, data: bytes) -> Object:
        if sent := self.bucket.put_if(name, data, None):
            return sent
        self.require_turn()  # so what lies there is stale or damaged, and no later turn's
        return self.bucket.put(name, data)

    def claim(self, name: str, claim: Claim) -> None:
        if self.bucket.put_if(self.key(name) + CLAIM, data := dump(as_json(claim)), None):
            return
        if self.claimed(name) not in (claim, None):
            raise Refusal(
                f"Another run gave {name} in {self.bucket.url} other bytes: its source or its "
                "options differ from this one's.",
                "Give another prefix, or add --overwrite to replace all that is there.",
                code="other_conversion",
            )
        self.bucket.put(self.key(name) + CLAIM, data)  # with the newer note

    def claimed(self, name: str) -> Claim | None:
        found = self.bucket.get(self.key(name) + CLAIM)
        try:
            return decode(Claim, parse_object(found[0], name), name) if found else None
        except MoeconvError:
            return None

    def key(self, name: str) -> str:
        return f"{WORK}{self.turn.folder}/{name}"

    def place(self, name: str) -> str:
        """Where a file is sent."""
        return self.key(name) if self.turn.staged else name

    @property
    def withdrawn(self) -> str:
        """An empty object, which shows that any manifest is this turn's own."""
        return self.key(f".{self.turn.id}.withdrawn")

    def claims_in(self, objects: Iterable[str]) -> set[str]:
        return claimed_names(name for name in objects if name.startswith(self.key("")))

    def mark(self, name: str, sent: Object) -> str:
        """An empty object, by which a listing shows that a file is still as it was sent."""
        return f"{self.key(name)}.{xxhash.xxh3_64_hexdigest(sent.version.encode())}{MARK}"

    def require_turn(self) -> None:
        turn, _ = read_turn(self.bucket)
        if not turn or turn.id != self.turn.id:
            raise Refusal(
                f"Another run has taken over {self.bucket.url}, so this one stops.",
                "Let that one finish, or give another prefix.",
                code="output_locked",
            )

    def _checked(
        self, name: str, content: Path | Iterable[bytes], record: FileRecord, advance: Advance
    ) -> Iterator[bytes]:
        pieces = _read(content) if isinstance(content, Path) else content
        for piece in checked(pieces, name, record):
            yield piece
            advance(len(piece))
        self.require_turn()  # a turn that begins after this aborts the upload

    def _is_published(self, name: str, record: FileRecord) -> bool:
        """By a run that finished while this one was sending it."""
        try:
            found = self.bucket.get(MANIFEST)
            return bool(found and parse_manifest(found[0]).files.get(name) == record)
        except MoeconvError:
            return False


def _read(path: Path) -> Iterator[bytes]:
    with naming(path), open(path, "rb") as file:
        yield from iter(lambda: file.read(PART_BYTES), b"")
