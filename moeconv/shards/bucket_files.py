"""Putting files into a bucket, so that two writers never mix.

A bucket has no lock that ends with a process. Instead UNFINISHED names a turn, in which any number
of runs of one conversion may write. Before a file is sent, a claim fixes its bytes for that turn.
So a file that is there is finished, and runs that send the same file send the same bytes. Whoever
replaces the output begins a new turn, which stops the runs of the old one.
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

WORK = ".moeconv-upload/"  # the claims and the marks of each turn
CLAIM, MARK = ".claim", ".sent"


@dataclass(frozen=True)
class Turn:
    identity: str  # of what is written
    id: str
    clearing: list[str] | None = None  # an earlier output's files, until they are all deleted


@dataclass(frozen=True)
class Claim:
    record: FileRecord
    encoded_note: str = field(default="", compare=False)

    @property
    def note(self) -> bytes:
        return base64.b64decode(self.encoded_note)


def read_turn(bucket: Bucket) -> tuple[Turn | None, Object | None]:
    """A damaged one belongs to nobody, so only --overwrite takes it."""
    if not (found := bucket.get(UNFINISHED)):
        return None, None
    try:
        return decode(Turn, parse_object(found[0], UNFINISHED), UNFINISHED), found[1]
    except MoeconvError:
        return Turn("", ""), found[1]


@dataclass(frozen=True)
class Uploader:
    """It can be pickled, for workers on any machine."""

    bucket: Bucket
    turn: str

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
                sent = self.bucket.upload(name, pieces, record.bytes)
            else:
                sent = self._put_whole(name, b"".join(pieces))
        except CheckFailed:
            raise
        except MoeconvError as error:
            # A run that has published this very file aborts its other uploads, and ends the turn.
            if error.code == "source_changed" or not self._is_published(name, record):
                self.require_turn()
                raise
        else:
            self.bucket.put(self.mark(name, sent), b"")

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
        return f"{WORK}{self.turn}/{name}"

    def mark(self, name: str, sent: Object) -> str:
        """An empty object, by which a listing shows that a file is still as it was sent."""
        return f"{self.key(name)}.{xxhash.xxh3_64_hexdigest(sent.version.encode())}{MARK}"

    def require_turn(self) -> None:
        turn, _ = read_turn(self.bucket)
        if not turn or turn.id != self.turn:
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
