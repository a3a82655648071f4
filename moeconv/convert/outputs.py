"""Where a run's files go: what `Run` needs of a folder or a bucket, and the folder."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from moeconv.checkpoint.files.small_files import is_read_by_engines
from moeconv.convert.jobs import Destination, Done
from moeconv.convert.resume.work import Work
from moeconv.errors import CheckFailed, MoeconvError, Unavailable
from moeconv.io.space import require_space
from moeconv.io.writer import FileRecord, checksum
from moeconv.runtime.progress import ignore
from moeconv.shards.identity import conversion_id, small_files
from moeconv.shards.joining import rank_manifests
from moeconv.shards.manifest import MANIFEST, Manifest, rank_of
from moeconv.shards.output_dir import Receipt
from moeconv.shards.reading import Shards
from moeconv.shards.workspace import WORK, claim
from moeconv.stores.store import FileStore, Folder

_MEMO = "user.moeconv.memo"  # an attribute of the manifest's file, so that no file is added


class Output(Protocol):
    """A run calls these in about this order."""

    label: str

    def finished(self) -> Shards | None:
        """The output that is there, of any conversion."""

    def memo(self) -> bytes | None:
        """What `finish` was given, if that is kept. In a bucket it vouches for the files too."""

    def awaits_ranks(self) -> bool:
        """Whether nodes that may all have --overwrite have published a part of this conversion."""

    def is_untidy(self, earlier: Manifest) -> bool:
        """Whether a run was killed after it had written this manifest."""

    def claim(self, ranks: str | None) -> AbstractContextManager[object]:
        """For a run of these ranks, or of all."""

    def manifest(self) -> Manifest | None:
        """As it is once the output is claimed."""

    def begin(self, tensor_files: list[str], earlier: Manifest | None) -> None:
        """Refuses another conversion's files, unless they are to be overwritten."""

    def receipts(self, names: Iterable[str]) -> dict[str, Receipt]:
        """Of the finished files."""

    def restart(self) -> None:
        """Discard the finished files."""

    def require_space(self, missing: Collection[str]) -> None: ...

    def adopt(self, missing: Collection[str]) -> None:
        """Files that another run wrote are kept, and get receipts, if this one would give them."""

    def destination(self) -> Destination:
        """From here on, files are written."""

    def arrived(self, done: Iterable[Done]) -> None: ...

    def write_small_files(self) -> tuple[dict[str, FileRecord], int]:
        """As they are now, so that a change to one costs nothing. Also gives the bytes written."""

    def lost(self, name: str) -> MoeconvError:
        """For a file that was written, and has no receipt."""

    def store(self) -> FileStore:
        """Where this run's files lie."""

    def finish(self, manifest: Manifest, memo: bytes) -> Manifest:
        """Write the manifest, which gains any ranks that other runs have finished."""

    def give_up(self, resumable: bool) -> None:
        """After a failure: delete what this run wrote, unless a later one can use it."""

    def abandon(self) -> None:
        """Delete the unfinished run's files, which are wrong."""


class FolderOutput:
    def __init__(self, folder: Path, work: Work, overwrite: bool) -> None:
        self.label, self._folder, self._work, self._overwrite = str(folder), folder, work, overwrite
        self._staged = False  # beside an output that it replaces

    def finished(self) -> Shards | None:
        return Shards.open(self._folder) if (self._folder / MANIFEST).exists() else None

    def memo(self) -> bytes | None:
        with suppress(OSError, AttributeError):
            return os.getxattr(self._folder / MANIFEST, _MEMO)
        return None

    def awaits_ranks(self) -> bool:
        return False  # only one run at a time can overwrite a folder

    def is_untidy(self, earlier: Manifest) -> bool:
        unjoined = not earlier.absent_ranks and rank_manifests(self._folder)
        return (self._folder / WORK).exists() or bool(unjoined)

    @contextmanager
    def claim(self, ranks: str | None) -> Iterator[None]:
        with claim(self._folder, ranks, alone=self._overwrite) as self._workspace:
            yield

    def manifest(self) -> Manifest | None:
        return self._workspace.manifest()

    def begin(self, tensor_files: list[str], earlier: Manifest | None) -> None:
        self._staged = self._overwrite and (self._workspace.folder / MANIFEST).exists()
        # Small files that the source no longer has are removed at the end.
        self._files = [*self._work.small, *(small_files(earlier) if earlier else ()), *tensor_files]
        self._tensor_files = tensor_files
        self._begin()

    def _begin(self) -> None:
        draft, model = self._work.plan.manifest, self._work.plan.model
        output_dir = self._workspace.begin(
            conversion_id(draft),
            self._files,
            staged=self._staged,
            restart=self._overwrite,
            source=f"{draft.source.fingerprint} {draft.source.samples}",
        )
        self._dir = output_dir.as_private_as(model.store, model.weights.headers)

    def receipts(self, names: Iterable[str]) -> dict[str, Receipt]:
        return self._dir.receipts(names)

    def restart(self) -> None:
        self._workspace.abandon()
        self._begin()

    def require_space(self, missing: Collection[str]) -> None:
        work, root = self._work, self._dir.root
        jobs = work.jobs(set(missing).difference(self._workspace.run.found))
        carried = [file for name, file in work.small.items() if not (root / name).exists()]
        require_space(root, sum(each.nbytes for each in (*jobs, *carried)))

    def adopt(self, missing: Collection[str]) -> None:
        found = set(missing).intersection(self._workspace.run.found)
        if name := self._work.differing_file(self._dir, found):
            raise self._not_this_run_s(name)

    def destination(self) -> Destination:
        return self._dir

    def arrived(self, done: Iterable[Done]) -> None:
        """Their receipts are in the folder."""

    def write_small_files(self) -> tuple[dict[str, FileRecord], int]:
        found, others = self._workspace.run.found, self._workspace.others_files()
        records, written = {}, 0
        for name, file in self._work.small_files_left().items():
            path = self._dir.root / name
            there = checksum(path) if path.is_file() else None
            # Nodes may have met another README: the first one's stays.
            notes = not is_read_by_engines(name) and (name in found or name in others)
            if there and (notes or there == file.record()):
                records[name] = there
            elif name in found:
                raise self._not_this_run_s(name)
            else:
                records[name] = file.write(name, self._dir, ignore)
                written += file.nbytes
        return records, written

    def lost(self, name: str) -> MoeconvError:
        if self._workspace.others_files():  # one of them has replaced it
            return self._not_this_run_s(name)
        return Unavailable(
            f"{name} was written, but is not in {self._dir.root}.",
            "Give -o a bucket, or a folder that all workers share.",
            code="worker_failed",
        )

    def _not_this_run_s(self, name: str) -> MoeconvError:
        if rank_of(name) is None and not self._workspace.others_files():
            return self._workspace.in_the_way(name)
        return CheckFailed(
            f"{self._workspace.folder / name} is damaged, or was made of another source or with "
            "other options.",
            "Delete it, and run the same command again.",
            code="damaged_output",
        )

    def store(self) -> FileStore:
        return Folder(self._dir.root if self._staged else self._folder)

    def finish(self, manifest: Manifest, memo: bytes) -> Manifest:
        if self._staged:
            self._workspace.install()
            self._staged = False
        manifest = self._workspace.finish(manifest) or manifest
        with suppress(OSError, AttributeError):  # without it, a rerun only reads the source again
            if memo:
                os.setxattr(self._folder / MANIFEST, _MEMO, memo)
        return manifest

    def give_up(self, resumable: bool) -> None:
        if not self._workspace.resumed and not (resumable and self.receipts(self._tensor_files)):
            self.abandon()

    def abandon(self) -> None:
        self._workspace.abandon()
