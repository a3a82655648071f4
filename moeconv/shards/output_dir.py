"""Where workers put files. A file appears under its name only when it is whole and on disk."""

import dataclasses
import errno
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from moeconv.errors import Refusal, naming
from moeconv.formats.dtypes import nbytes
from moeconv.io.header import Inventory, build_header
from moeconv.io.jsonfile import decode, dump, parse_object
from moeconv.io.scratch import Scratch
from moeconv.io.writer import FileComparer, FileRecord, FileWriter, ScratchWriter, checksum
from moeconv.runtime.progress import Advance
from moeconv.shards.changes import Change
from moeconv.shards.document import DIGEST, digest
from moeconv.stores.paths import real_path
from moeconv.stores.store import Store, read_pieces


@dataclass(frozen=True)
class Seen:
    """What was learned of a source in a bucket while a file was made, and is not fetched again."""

    versions: str  # a digest of those of the objects that it was made from
    allowed: list[str]  # the codes of the problems that were let through
    sample: str | None  # of its layer's experts


@dataclass(frozen=True)
class Receipt:
    """What a finished file holds and was made from, until the manifest has that."""

    record: FileRecord
    mtime_ns: int
    changes: list[Change]
    seen: Seen | None = None


@dataclass(frozen=True)
class OutputDir:
    """Holds only paths, so that workers on other machines can use it too."""

    root: Path
    work: Path
    comparing: bool = False  # with the files that are there, instead of writing them
    umask: int = 0  # beyond the process's own, so that a private source stays private
    durable: bool = True
    seen: Seen | None = None  # for the receipts

    def local(
        self, names: list[str], scratch: Scratch, advance: Advance
    ) -> AbstractContextManager["OutputDir"]:
        return nullcontext(self)

    def temporary(self) -> Path:
        return self.work / f"{uuid.uuid4().hex}.part"

    def writer(
        self, name: str, tensors: Inventory, advance: Advance, header: bytes | None = None
    ) -> FileWriter:
        sections = {tensor: nbytes(*form) for tensor, form in tensors.items()}
        return self._open(name, header or build_header(tensors), sections, advance)

    def write_bytes(self, name: str, data: bytes, advance: Advance) -> FileRecord:
        with self._open(name, data, {}, advance) as writer:
            return self.commit(writer, name)

    def copy(self, store: Store, source: str, name: str, advance: Advance) -> FileRecord:
        with self._open(name, b"", {source: store.size(source) or 0}, advance) as writer:
            for piece in read_pieces(store, source):
                writer.append_bytes(source, memoryview(piece))
            return self.commit(writer, name)

    def as_private_as(self, store: Store, names: Iterable[str]) -> "OutputDir":
        return dataclasses.replace(self, umask=self.umask | store.umask(names))

    def commit(
        self,
        writer: FileWriter,
        name: str,
        changes: Sequence[Change] = (),
        made_from: str | None = None,
    ) -> FileRecord:
        record = dataclasses.replace(writer.finish(), made_from=made_from)
        path = inside(self.root, name)
        if writer.path != path:
            path.parent.mkdir(parents=True, exist_ok=True)
            writer.path.replace(path)
        self._give_receipt(name, Receipt(record, 0, [*changes], self.seen))
        return record

    def _give_receipt(self, name: str, receipt: Receipt) -> None:
        receipt = dataclasses.replace(receipt, mtime_ns=(self.root / name).stat().st_mtime_ns)
        # Not synced: if the receipt is lost or torn, the file is only written again.
        with naming(path := self._receipt_path(name)):
            document = dataclasses.asdict(receipt)
            path.write_bytes(dump(document | {DIGEST: digest(document)}))

    def receipt(self, name: str) -> Receipt | None:
        """None unless the file was finished, and still has the same bytes."""
        try:
            document = parse_object(self._receipt_path(name).read_bytes(), name)
            receipt = decode(Receipt, document, name)
            status = (self.root / name).stat()
        except (FileNotFoundError, Refusal):
            return None
        if document.get(DIGEST) != digest(document) or status.st_size != receipt.record.bytes:
            return None
        # A time that differs proves nothing: some mounts set it late, or on every rename.
        if status.st_mtime_ns != receipt.mtime_ns:
            if checksum(self.root / name) != receipt.record:
                return None
            self._give_receipt(name, receipt)
        return receipt

    def receipts(self, names: Iterable[str]) -> dict[str, Receipt]:
        return {name: receipt for name in names if (receipt := self.receipt(name))}

    def _open(
        self, name: str, header: bytes, sections: Mapping[str, int], advance: Advance
    ) -> FileWriter:
        if self.comparing:
            return FileComparer(inside(self.root, name), header, sections, advance)
        kind = FileWriter if self.durable else ScratchWriter
        return kind(self.temporary(), header, sections, advance, self.umask)

    def _receipt_path(self, name: str) -> Path:
        return self.work / f"{xxhash.xxh3_128_hexdigest(name.encode())}.receipt"


@contextmanager
def in_scratch(scratch: Scratch, advance: Advance) -> Iterator[OutputDir]:
    with scratch.room("output", advance) as room:
        yield OutputDir(room / "files", room, durable=False)


def inside(root: Path, name: str) -> Path:
    """`root / name`, unless a linked folder on the way leads out of `root`."""
    path = root / name
    if not real_path(path.parent).is_relative_to(real_path(root)):
        raise Refusal(
            f"{path.parent} is a link that leads out of {root}.",
            "Remove the link.",
            code="unsafe_path",
        )
    return path


def remove(root: Path, name: str) -> None:
    inside(root, name).unlink(missing_ok=True)
    with suppress(OSError):  # a folder goes with its last file
        for parent in Path(name).parents[:-1]:
            (root / parent).rmdir()


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with naming(folder):
            os.fsync(descriptor)
    except OSError as error:  # some mounts cannot, and keep their names by other means
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF):
            raise
    finally:
        os.close(descriptor)


def replace_file(path: Path, data: bytes, temporary: Path) -> None:
    """Put `data` at `path`, whole or not at all, and on disk."""
    try:
        with naming(path), open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)
