"""An output folder while it is being written: locked, resumable, and never left half replaced.

Everything temporary lies in one hidden folder, which goes when the run succeeds:

    lock        held by the one run that may write
    run.json    what the unfinished run is, and the files that it may have written
    *.receipt   one for each finished file
    next/       the new files, while an output that they replace is still whole
    old.json    that output's manifest, while the two are being swapped
"""

import dataclasses
import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from moeconv.checkpoint.config import CONFIG
from moeconv.checkpoint.model import MANIFEST
from moeconv.checkpoint.store import is_inner_path
from moeconv.errors import Refusal, Unavailable, some
from moeconv.jsonfile import decode, dump, parse_object
from moeconv.progress import size_text, warn
from moeconv.shards.manifest import FileRecord, Manifest, parse_manifest
from moeconv.shards.site import Site, inside, replace_file, sync_folder
from moeconv.shards.writer import checksum

WORK = ".moeconv-work"

_CHECKPOINT = "checkpoint"  # the identity of `pad` and `merge`, which do not resume
_OWN_NAME = re.compile(r"(rank-\d+/layer|common/model|origin/(scalars|headers))[\d-]*\.safetensors")


@dataclass(frozen=True)
class _Run:
    identity: str
    files: list[str]
    staged: bool  # whether they lie in next/, and not in the output


def free_bytes(folder: Path) -> int:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(existing).free


def require_space(folder: Path, nbytes: int) -> None:
    if (free := free_bytes(folder)) < nbytes:
        raise Unavailable(
            f"Writing to {folder} needs {size_text(nbytes)}, and its disk has {size_text(free)} "
            "free. Free some space, or write elsewhere."
        )


def _is_ours(folder: Path, name: str, record: FileRecord) -> bool:
    """A manifest may be a stranger's, and list any file; and people edit the small ones."""
    path = inside(folder, name)
    if _OWN_NAME.fullmatch(name) or not os.path.lexists(path):
        return True
    return path.is_file() and checksum(path) == record


@contextmanager
def claim(folder: Path) -> Iterator["Workspace"]:
    """Lock a folder. If the run leaves nothing in a folder that it made, the folder goes too."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise Refusal(f"{folder} is a file. Give -o a new or empty folder.")
    made = not folder.exists()
    workspace = Workspace(folder.resolve())
    if workspace.work.is_symlink():
        raise Refusal(f"{workspace.work} is a link, which moeconv did not make. Remove it.")
    if not made and not workspace.work.exists() and not (folder / MANIFEST).exists():
        workspace.refuse_strangers()
    workspace.work.mkdir(parents=True, exist_ok=True)
    path = workspace.work / "lock"
    lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = os.path.samestat(os.fstat(lock), path.stat())  # its last holder may have left
        except (BlockingIOError, FileNotFoundError):
            held = False
        if not held:
            raise Refusal(
                f"Another moeconv is writing to {folder}. Wait for it, or give another -o."
            )
        try:
            yield workspace
        finally:
            if not (workspace.work / "run.json").exists():
                shutil.rmtree(workspace.work, ignore_errors=True)
    finally:
        os.close(lock)
        if not (workspace.work / "run.json").exists():
            with suppress(OSError):  # NFS keeps the folder until the lock is closed
                workspace.work.rmdir()
            with suppress(OSError):
                if made:
                    folder.rmdir()


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder, self.work = folder, folder / WORK
        self.resumed = False
        self._files: list[str] = []

    def begin(self, identity: str, files: Iterable[str], *, staged: bool, restart: bool) -> Site:
        """Start writing `files`, or resume the unfinished run of the same `identity`.

        `staged` keeps them apart until `install`. `restart` discards another unfinished run.
        """
        if (self.work / "old.json").exists() and not (self.folder / MANIFEST).exists():
            self.install()  # the last run was killed while it replaced an output
        earlier = self.unfinished()
        if restarted := earlier is not None and earlier.identity != identity:
            if not restart:
                raise Refusal(
                    f"{self.folder} holds an unfinished run with other options, or whose source "
                    "has been touched since. Give another -o, or add --overwrite to discard it."
                )
            self.abandon()
            earlier = None
        for leftover in self.work.glob("*.part"):
            leftover.unlink()
        self.resumed = earlier is not None
        listed = self._listed()
        ours = {*(earlier.files if earlier and not earlier.staged else ()), *listed}
        if not ours and not restarted:
            self.refuse_strangers()
        self._files = sorted({*files, *(earlier.files if earlier else ())})
        for name in (*self._files, *ours):
            if os.path.lexists(inside(self.folder, name)) and name not in ours:
                raise Refusal(
                    f"{self.folder / name} is in the way, and moeconv did not write it. Move it."
                )
        for name in sorted(listed.keys() - set(self._files)) if staged else ():
            if not _is_ours(self.folder, name, listed[name]):
                raise Refusal(
                    f"{self.folder / name} is not as moeconv wrote it, so it cannot be deleted, "
                    "and it must not stay beside other shards. Move it away."
                )
        self._note(_Run(identity, self._files, staged))
        return Site(self._staging if staged else self.folder, self.work)

    def refuse_strangers(self) -> None:
        strangers = sorted(set(os.listdir(self.folder)) - {WORK, "lost+found"})
        if strangers:
            raise Refusal(
                f"{self.folder} already holds {some(strangers)}, and is no output of moeconv. "
                "Give -o a new or empty folder; not even --overwrite deletes other files."
            )

    def install(self, last: str | None = None) -> None:
        """Replace the earlier output, if any, by the staged files; `last` is moved last."""
        old, staging = self.work / "old.json", self._staging
        if (self.folder / MANIFEST).exists():
            (self.folder / MANIFEST).replace(old)
            sync_folder(self.folder)
        if old.exists() and old.stat().st_size:
            for name, record in parse_manifest(old.read_bytes()).files.items():
                if _is_ours(self.folder, name, record):
                    self._remove(name)
            os.truncate(old, 0)  # the old files are gone, and the new ones are moving in
        if run := self.unfinished():
            self._note(dataclasses.replace(run, staged=False))
        names = [str(path.relative_to(staging)) for path in staging.rglob("*") if path.is_file()]
        for name in sorted(names, key=lambda name: name == last):
            inside(self.folder, name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(self.folder / name)
        old.unlink(missing_ok=True)

    def finish(self, manifest: Manifest | None = None) -> None:
        """Put the names of the files on disk, and only then write the manifest."""
        if manifest:  # an unfinished run that was resumed may have had other ranks
            unwanted = set(self._files) - set(manifest.files)
            if count := sum((self.folder / name).exists() for name in unwanted):
                warn([f"Deleted {count} files of an unfinished run's other ranks."])
            for name in unwanted:
                self._remove(name)
        for folder in {self.folder / up for name in self._files for up in Path(name).parents}:
            if folder.exists():
                sync_folder(folder)
        if manifest:
            self.write_manifest(manifest)
        (self.work / "run.json").unlink(missing_ok=True)

    def write_manifest(self, manifest: Manifest) -> None:
        replace_file(
            self.folder / MANIFEST, manifest.to_bytes(), Site(self.folder, self.work).temporary()
        )

    def abandon(self) -> None:
        """Delete what the unfinished run wrote."""
        if (run := self.unfinished()) and not run.staged:
            for name in set(run.files) - set(self._listed()):
                self._remove(name)
        shutil.rmtree(self.work / "next", ignore_errors=True)
        for path in (*self.work.glob("*.receipt"), self.work / "run.json"):
            path.unlink(missing_ok=True)

    @property
    def _staging(self) -> Path:
        return inside(self.work, "next/file").parent

    def unfinished(self) -> _Run | None:
        path = self.work / "run.json"
        if not path.exists():
            return None
        run = decode(_Run, parse_object(path.read_bytes(), str(path)), str(path))
        if not all(map(is_inner_path, run.files)):
            raise Refusal(f"{path} names files outside its folder. Delete {self.work}.")
        return run

    def _note(self, run: _Run) -> None:
        temporary = Site(self.folder, self.work).temporary()
        replace_file(self.work / "run.json", dump(dataclasses.asdict(run)), temporary)

    def _listed(self) -> dict[str, FileRecord]:
        path = self.folder / MANIFEST
        try:
            return parse_manifest(path.read_bytes()).files if path.exists() else {}
        except Refusal as error:
            remedy = f"Without it nothing says which files are moeconv's: delete {self.folder}"
            raise Refusal(f"{error} {remedy} yourself, or give another -o.") from None

    def _remove(self, name: str) -> None:
        inside(self.folder, name).unlink(missing_ok=True)
        with suppress(OSError):  # a folder goes with its last file
            for parent in Path(name).parents[:-1]:
                (self.folder / parent).rmdir()


@contextmanager
def new_checkpoint(folder: Path, files: list[str]) -> Iterator[Path]:
    """A place to write a checkpoint, from which it moves to `folder` only if all goes well."""
    for name in files:
        if not is_inner_path(name) or name.startswith(".") or name == MANIFEST:
            raise Refusal(f"{name[:200]!r} cannot be the name of a checkpoint's file.")
    if (folder / MANIFEST).exists():
        raise Refusal(f"{folder} holds shards. Give -o a new or empty folder.")
    with claim(folder) as workspace:
        if (run := workspace.unfinished()) and run.identity != _CHECKPOINT:
            raise Refusal(f"{folder} holds unfinished shards. Give -o a new or empty folder.")
        workspace.abandon()
        site = workspace.begin(_CHECKPOINT, files, staged=True, restart=False)
        try:
            yield site.root
            workspace.install(last=CONFIG)  # without which no engine loads it
        except BaseException:
            workspace.abandon()
            raise
        workspace.finish()
