"""Where workers put files. A file appears under its name only when it is whole and on disk."""

import dataclasses
import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from moeconv.checkpoint.header import Inventory, build_header
from moeconv.dtypes import nbytes
from moeconv.errors import Refusal
from moeconv.jsonfile import decode, dump, parse_object
from moeconv.progress import Advance
from moeconv.shards.changes import Change
from moeconv.shards.manifest import FileRecord
from moeconv.shards.writer import FileWriter


@dataclass(frozen=True)
class Receipt:
    """Proof that a file was finished, for a run that resumes."""

    record: FileRecord
    mtime_ns: int
    changes: list[Change]


@dataclass(frozen=True)
class Site:
    """Holds only paths, so that workers on other machines can use it too."""

    root: Path
    work: Path

    def temporary(self) -> Path:
        return self.work / f"{uuid.uuid4().hex}.part"

    def writer(self, tensors: Inventory, advance: Advance) -> FileWriter:
        sections = {name: nbytes(*tensor) for name, tensor in tensors.items()}
        return FileWriter(self.temporary(), build_header(tensors), sections, advance)

    def commit(self, writer: FileWriter, name: str, changes: Sequence[Change] = ()) -> None:
        record = writer.finish()
        path = inside(self.root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        receipt = Receipt(record, writer.path.stat().st_mtime_ns, [*changes])
        writer.path.replace(path)
        # Not synced: if the receipt is lost or torn, the file is only written again.
        self._receipt_path(name).write_bytes(dump(dataclasses.asdict(receipt)))

    def receipt(self, name: str) -> Receipt | None:
        """None unless the file was finished, and has not been touched since."""
        try:
            receipt = decode(
                Receipt, parse_object(self._receipt_path(name).read_bytes(), name), name
            )
            status = (self.root / name).stat()
        except (FileNotFoundError, Refusal):
            return None
        untouched = (status.st_size, status.st_mtime_ns) == (receipt.record.bytes, receipt.mtime_ns)
        return receipt if untouched else None

    def write_bytes(self, name: str, data: bytes, advance: Advance) -> None:
        with FileWriter(self.temporary(), data, {}, advance) as writer:
            self.commit(writer, name)

    def _receipt_path(self, name: str) -> Path:
        return self.work / f"{xxhash.xxh3_128_hexdigest(name.encode())}.receipt"


def inside(root: Path, name: str) -> Path:
    """`root / name`, unless a linked folder on the way leads out of `root`."""
    path = root / name
    if not path.parent.resolve().is_relative_to(root.resolve()):
        raise Refusal(f"{path.parent} is a link that leads out of {root}. Remove the link.")
    return path


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, data: bytes, temporary: Path) -> None:
    """Put `data` at `path`, whole or not at all, and on disk."""
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)
