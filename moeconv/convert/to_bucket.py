"""A bucket as a run's `Output`. Each job writes its files in scratch space, and sends them."""

import ctypes
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace

from moeconv.convert.jobs import SENDING, Done
from moeconv.convert.resume.work import Work
from moeconv.errors import MoeconvError, Refusal, Unavailable
from moeconv.io.jsonfile import as_json, decode, dump, parse_object
from moeconv.io.scratch import Scratch
from moeconv.io.writer import FileRecord
from moeconv.runtime.progress import Advance, ignore
from moeconv.shards.bucket_files import CLAIM, Claim, Uploader
from moeconv.shards.bucket_output import BucketOutput, identity_of
from moeconv.shards.identity import small_files
from moeconv.shards.manifest import MANIFEST, Manifest
from moeconv.shards.output_dir import OutputDir, Receipt, in_scratch
from moeconv.shards.reading import UNFINISHED, Shards
from moeconv.stores.bucket.store import BucketStore
from moeconv.stores.store import TRANSFERS, FileStore


@dataclass(frozen=True)
class Uploads:
    """A `Destination`. Each file's receipt goes with its claim."""

    uploader: Uploader

    @contextmanager
    def local(self, names: list[str], scratch: Scratch, advance: Advance) -> Iterator[OutputDir]:
        def send(name: str) -> None:
            receipt, path = receipts[name], output_dir.root / name
            note = dump(as_json(replace(receipt, mtime_ns=0)))
            self.uploader.put(name, path, receipt.record, note, lambda _: advance(0))

        with in_scratch(scratch, advance) as output_dir:
            yield output_dir
            receipts = output_dir.receipts(names)
            with scratch.turn("send", SENDING, advance), ThreadPoolExecutor(TRANSFERS) as pool:
                list(pool.map(send, receipts))
        with suppress(AttributeError):  # glibc would keep the freed parts, in each thread's arena
            ctypes.CDLL(None).malloc_trim(0)


class ToBucket:
    """Nothing is written until `destination`, and an earlier output stays until `finish`."""

    def __init__(self, url: str, work: Work, overwrite: bool) -> None:
        self._work, self._overwrite = work, overwrite
        self._output = BucketOutput(url, identity_of(work.plan.manifest), work.plan.model.store)
        self.label = self._output.url
        self._uploads: Uploads | None = None
        self._alone = True

    def finished(self) -> Shards | None:
        output = self._output
        store = BucketStore(output.bucket, output.objects, reads_ahead=False)
        if output.held:
            return Shards(store.root, output.held, store)
        return Shards.read(store) if MANIFEST in output.objects else None  # which says why not

    def memo(self) -> bytes | None:
        return self._output.memo()

    def awaits_ranks(self) -> bool:
        output = self._output
        return bool(output.held and output.held.absent_ranks and not output.holds_other)

    def is_untidy(self, earlier: Manifest) -> bool:
        output = self._output
        return UNFINISHED in output.objects and not (earlier.absent_ranks or output.awaits_swap)

    def claim(self, ranks: str | None) -> AbstractContextManager[None]:
        self._alone = ranks is None
        return nullcontext()

    def manifest(self) -> Manifest | None:
        return self._output.held

    def begin(self, tensor_files: list[str], earlier: Manifest | None) -> None:
        output, self._earlier = self._output, earlier
        self._files = [*self._work.small, *tensor_files]
        if earlier:  # whose config may have been edited since, and with it the fingerprint
            output.identity = identity_of(earlier)
            self._overwrite = False  # it is added to
        output.require_writable(self._files, self._overwrite)
        self._sent = output.finished() if output.continues(self._overwrite) else {}
        self._receipts = {n: found for n, c in self._sent.items() if (found := _receipt(n, c))}

    def receipts(self, names: Iterable[str]) -> dict[str, Receipt]:
        return {name: self._receipts[name] for name in names if name in self._receipts}

    def restart(self) -> None:
        self._sent, self._receipts = {}, {}

    def require_space(self, missing: Collection[str]) -> None:
        """A bucket has no end."""

    def adopt(self, missing: Collection[str]) -> None:
        """Every file there has its receipt, or is made again and held to its claim."""

    def destination(self) -> Uploads:
        if self._overwrite:  # which lets small files change
            self._sent = {n: claim for n, claim in self._sent.items() if n not in self._work.small}
        self._uploads = Uploads(self._output.begin(self._files, self._overwrite, self._sent))
        return self._uploads

    def arrived(self, done: Iterable[Done]) -> None:
        for each in done:
            self._receipts |= each.receipts

    def write_small_files(self) -> tuple[dict[str, FileRecord], int]:
        assert self._uploads
        output, listed = self._output, small_files(self._earlier) if self._earlier else {}
        there = {name: claim.record for name, claim in self._sent.items()}
        there |= {name: record for name, record in listed.items() if name in output.objects}
        records, new = {}, {}
        for name, file in self._work.small_files_left().items():
            if name in there and there[name] == file.record():
                records[name] = there[name]
            else:
                new[name] = file
        output.bucket.delete(output.uploader.key(name) + CLAIM for name in new if name in listed)
        nbytes = sum(file.nbytes for file in new.values())
        with (
            self._uploads.local([*new], Scratch(nbytes), ignore) as output_dir,
            ThreadPoolExecutor(TRANSFERS) as pool,
        ):
            written = pool.map(lambda name: new[name].write(name, output_dir, ignore), new)
            records |= zip(new, written, strict=True)
        return records, nbytes

    def lost(self, name: str) -> MoeconvError:
        return Unavailable(f"{name} was not sent to {self.label}.", code="worker_failed")

    def store(self) -> FileStore:
        return self._output.store(staged=True)

    def finish(self, manifest: Manifest, memo: bytes) -> Manifest:
        output = self._output
        if memo and not self._alone:  # other nodes have left theirs meanwhile
            theirs = BucketOutput(output.url, output.identity).memo() or b""
            memo = b" ".join(sorted({*memo.split(), *theirs.split()}))
        return output.finish(manifest, memo, self._earlier)

    def give_up(self, resumable: bool) -> None:
        """Other nodes' files would go too."""
        if self._uploads and self._alone and not (resumable or self._output.resumed):
            self.abandon()

    def abandon(self) -> None:
        self._output.abandon()


def _receipt(name: str, claim: Claim) -> Receipt | None:
    with suppress(Refusal):  # a file that `push` sent has none
        return decode(Receipt, parse_object(claim.note, name), name)
    return None
