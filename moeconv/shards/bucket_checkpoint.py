"""A checkpoint that `pad` or `merge` writes to a bucket. Its config appears last."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from moeconv.errors import CheckFailed, Refusal
from moeconv.io.writer import FileRecord, FileWriter, checksum
from moeconv.shards.bucket_files import Claim, Uploader
from moeconv.shards.bucket_output import CHECKPOINT, BucketOutput
from moeconv.shards.changes import Change
from moeconv.shards.output_dir import OutputDir
from moeconv.shards.reading import UNFINISHED
from moeconv.stores.bucket.client import Bucket
from moeconv.stores.bucket.store import BucketStore
from moeconv.stores.store import Store

FILES_AT_ONCE = 4  # by default, as each lies whole in scratch space


@dataclass(frozen=True, kw_only=True)
class _Sending(OutputDir):
    """Each file is in scratch space only until it is sent."""

    uploader: Uploader
    last: str
    finished: Mapping[str, Claim] = field(default_factory=dict)

    def commit(
        self,
        writer: FileWriter,
        name: str,
        changes: Sequence[Change] = (),
        made_from: str | None = None,
    ) -> FileRecord:
        if name == self.last:
            return super().commit(writer, name)
        if Claim(record := writer.finish()) != self.finished.get(name):
            self.uploader.put(name, writer.path, record)
        return record


def finished_checkpoint(url: str) -> BucketStore | None:
    """What lies there, unless a run is still writing it."""
    store = BucketStore(Bucket(url))
    return store if store.objects and store.size(UNFINISHED) is None else None


@contextmanager
def bucket_checkpoint(
    url: str, files: list[str], last: str, identity: str, source: Store
) -> Iterator[OutputDir]:
    """A run of the same `identity` is resumed, and any other begun again."""
    output = BucketOutput(url, CHECKPOINT + identity, source)
    if output.holds_other and (output.held or not output.writing.startswith(CHECKPOINT)):
        raise Refusal(f"{url} holds shards.", "Give -o an empty prefix.", code="output_not_empty")
    if output.holds_other or output.uploader.turn.staged:
        output.discard(files)
    uploader = output.begin(files)
    with TemporaryDirectory(prefix="moeconv-") as scratch:
        root = Path(scratch)
        try:
            yield _Sending(root, root, uploader=uploader, last=last, finished=output.finished())
            uploader.put(last, root / last, checksum(root / last))
        except (Refusal, CheckFailed) as error:  # after any other error, it can be resumed
            output.end(())
            if error.code != "other_conversion":
                raise
            raise Refusal(error.cause, "Run the same command again.", code=error.code) from None
    uploader.require_turn()
    output.end(files)
