"""An output folder while it is being written: locked, resumable, and never left half replaced.

Everything temporary lies in one hidden folder, which goes when the last run succeeds:

    lock        held by one run alone, or shared by runs that each add ranks of their own
    run.json    what the unfinished run is, and the files that it may have written
    *.receipt   a `Receipt` for each finished file
    next/       the new files, while an output that they replace is still whole
    old.json    that output's manifest, while the two are being swapped
    ranks-*/    the same again, for each run that makes only some ranks

Runs of other ranks write no file in common but those that every rank has, and give those the
same bytes. So they are safe even where a lock does not reach from node to node.
"""

import dataclasses
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from moeconv.checkpoint.files.small_files import is_log
from moeconv.errors import Damaged, Refusal, abbreviate
from moeconv.io.jsonfile import decode, dump, parse_object
from moeconv.io.locks import Lock
from moeconv.io.writer import FileRecord
from moeconv.runtime.progress import warn
from moeconv.shards.joining import (
    not_joined,
    rank_manifests,
    with_ranks_found,
    write_rank_manifests,
)
from moeconv.shards.manifest import MANIFEST, Manifest, parse_edited_manifest, rank_of
from moeconv.shards.output_dir import OutputDir, inside, remove, replace_file, sync_folder
from moeconv.shards.swap import OWN_NAME, Swap
from moeconv.stores.paths import real_path
from moeconv.stores.store import Folder, is_inner_path

WORK = ".moeconv-work"

_OF_RANKS = "ranks-"


@dataclass(frozen=True)
class Unfinished:
    """What run.json holds."""

    identity: str
    files: list[str]
    staged: bool  # whether they lie in next/, and not in the output
    found: list[str] = field(default_factory=list)  # needed too, but there before the run began
    source: str = ""  # what little is known of it beforehand; runs in one folder must agree


def _refuse_extra_files(folder: Path) -> None:
    names = set(os.listdir(folder)) - {WORK, "lost+found"}
    if extra_files := sorted(name for name in names if not is_log(folder / name)):
        raise Refusal(
            f"{folder} already holds {abbreviate(extra_files)}, and is no output of moeconv.",
            "Give -o a new or empty folder; not even --overwrite deletes other files.",
            code="output_not_empty",
        )


@contextmanager
def claim(folder: Path, ranks: str | None = None, alone: bool = True) -> Iterator["Workspace"]:
    """Lock a folder, or with `ranks` and not `alone`, only those ranks of it.

    If the run leaves nothing in a folder that it made, the folder goes too.
    """
    if os.path.lexists(folder) and not folder.is_dir():
        raise Refusal(
            f"{folder} is a file.", "Give -o a new or empty folder.", code="output_not_empty"
        )
    made, top = not folder.exists(), real_path(folder) / WORK
    own = top / (_OF_RANKS + xxhash.xxh3_64_hexdigest(ranks.encode())) if ranks else top
    for path in (top, *top.glob(f"{_OF_RANKS}*")):
        if path.is_symlink():
            raise Refusal(
                f"{path} is a link, which moeconv did not make.", "Remove it.", code="unsafe_path"
            )
    if not made and not top.exists() and not (folder / MANIFEST).exists():
        _refuse_extra_files(folder)
    workspace = Workspace(top.parent, own, alone or not ranks)
    try:
        with ExitStack() as stack:
            for path in dict.fromkeys((top, own)):
                lock = Lock(path)
                if not lock.acquire(shared=path == top and not workspace.alone):
                    raise Refusal(
                        f"Another moeconv is writing to {folder}.",
                        "Wait for it, or give another -o.",
                        code="output_locked",
                    )
                stack.callback(lock.release)
            if not lock.supported:
                warn([f"{folder} cannot be locked. Let no other run write the same files there."])
            stack.callback(workspace.sweep)
            yield workspace
    finally:
        with suppress(OSError):
            if made:
                folder.rmdir()


class Workspace:
    def __init__(self, folder: Path, work: Path, alone: bool) -> None:
        self.folder, self.work, self.alone = folder, work, alone
        self._output_dir, self._swap = OutputDir(folder, work), Swap(folder, work)
        self.resumed = False
        self.run = Unfinished("", [], staged=False)

    def begin(
        self,
        identity: str,
        files: Iterable[str],
        *,
        staged: bool,
        restart: bool,
        source: str = "",
    ) -> OutputDir:
        """Start writing `files`, or resume the unfinished run of the same `identity`.

        `staged` keeps them apart until `install`. `restart` discards other unfinished runs. Files
        that are there already, and are not this run's, are left to the caller as `run.found`.
        """
        restarted = False
        for workspace in (self, *self.others()):
            if workspace._swap.interrupted:
                workspace.install()
            run = workspace.unfinished()
            fits = run and (workspace is self or (run.source == source and not staged))
            if run and (run.identity != identity or not fits):
                if not restart:
                    raise Refusal(
                        f"{self.folder} holds an unfinished run with other options, or of "
                        "another source.",
                        "Give another -o, or add --overwrite to discard it.",
                        code="other_conversion",
                    )
                workspace.discard()
                restarted = True
        for leftover in self.work.glob("*.part"):
            leftover.unlink()
        earlier, listed = self.unfinished(), self._listed()
        self.resumed = earlier is not None
        ours = {*(earlier.files if earlier and not earlier.staged else ()), *listed}
        if not (ours or restarted or self.others_files() or (earlier and earlier.found)):
            _refuse_extra_files(self.folder)
        names = sorted({*files, *(earlier.files if earlier else ())})
        there = [name for name in {*names, *ours} if os.path.lexists(inside(self.folder, name))]
        found = {n for n in there if n not in ours and not (restart and OWN_NAME.fullmatch(n))}
        if staged and found:
            raise self.in_the_way(min(found))
        if staged:
            self._swap.require_deletable({n: old for n, old in listed.items() if n not in names})
        own = [name for name in names if name not in found]
        self._note(Unfinished(identity, own, staged, sorted(found), source))
        return OutputDir(self._swap.staging if staged else self.folder, self.work)

    def in_the_way(self, name: str) -> Refusal:
        return Refusal(
            f"{self.folder / name} is in the way, and is not this run's.",
            "Move it.",
            code="output_not_empty",
        )

    def install(self, last: str | None = None) -> None:
        """Replace the earlier output, if any, by the staged files; `last` is moved last."""
        self._swap.remove_old(self.manifest())
        if run := self.unfinished():
            self._note(dataclasses.replace(run, staged=False))
        self._swap.move_in(last)

    def finish(self, manifest: Manifest | None = None) -> Manifest | None:
        """Put the names of the files on disk, and only then write the manifest.

        That gains any ranks that other runs have finished here, and is returned.
        """
        names = [*self.run.files, *self.run.found]
        for folder in {self.folder / up for name in names for up in Path(name).parents}:
            if folder.exists():
                sync_folder(folder)
        foreign: list[int] = []
        if manifest:
            self._remove_unwanted(manifest)
            if manifest.absent_ranks or not self.alone:
                write_rank_manifests(manifest, self._output_dir)
            manifest, foreign = with_ranks_found(manifest, Folder(self.folder))
            self.write_manifest(manifest)
            if self.alone and not manifest.absent_ranks:
                for other in self.others():
                    other.discard()
        (self.work / "run.json").unlink(missing_ok=True)
        if manifest and rank_manifests(self.folder) and not self.others_files():
            self._settle()
        if foreign:
            raise Refusal.of(not_joined(self.folder, foreign))
        return manifest

    def _remove_unwanted(self, manifest: Manifest) -> None:
        """An unfinished run that was resumed may have had other files."""
        unwanted = set(self.run.files) - set(manifest.files) - self.others_files()
        if ranked := [n for n in unwanted if rank_of(n) is not None and (self.folder / n).exists()]:
            warn([f"Deleted {len(ranked)} files of an unfinished run's other ranks."])
        for name in unwanted:
            remove(self.folder, name)

    def _settle(self) -> None:
        """The last run to leave a whole output makes it the same as one made at once."""
        manifest = self.manifest()
        if manifest and not manifest.absent_ranks:
            if manifest.to_bytes() != (self.folder / MANIFEST).read_bytes():
                self.write_manifest(manifest)
            for name in rank_manifests(self.folder):
                remove(self.folder, name)

    def manifest(self) -> Manifest | None:
        """Of the output that is there, edited or not."""
        path = self.folder / MANIFEST
        if not path.exists():
            return None
        try:
            manifest = parse_edited_manifest(path.read_bytes())
            return with_ranks_found(manifest, Folder(self.folder))[0]
        except Refusal as error:
            remedy = f"Without it nothing says which files are moeconv's: delete {self.folder}"
            raise Refusal(
                f"{error}", f"{remedy} yourself, or give another -o.", code="damaged_output"
            ) from None

    def write_manifest(self, manifest: Manifest) -> None:
        replace_file(self.folder / MANIFEST, manifest.to_bytes(), self._output_dir.temporary())

    def abandon(self) -> None:
        """Delete what the unfinished run wrote, and nothing else needs."""
        if (run := self.unfinished()) and not run.staged:
            unneeded = set(run.files) - set(self._listed()) - self.others_files()
            for name in rank_manifests(self.folder):
                if any(file.startswith(f"{Path(name).parent}/") for file in unneeded):
                    remove(self.folder, name)
            for name in unneeded:
                remove(self.folder, name)
        (self.work / "run.json").unlink(missing_ok=True)
        self.sweep()

    def discard(self) -> None:
        """As `abandon`, for any run, while this one is alone."""
        self.abandon()
        if self.work.name != WORK and not self.alone:
            shutil.rmtree(self.work, ignore_errors=True)

    def sweep(self) -> None:
        """Delete the temporary files, unless there is a run to resume."""
        if not (self.work / "run.json").exists():
            for path in self.work.glob("*"):
                if path.is_dir() and not path.is_symlink() and not path.name.startswith(_OF_RANKS):
                    shutil.rmtree(path, ignore_errors=True)
                elif path.name != "lock":
                    with suppress(OSError):
                        path.unlink()

    def unfinished(self) -> Unfinished | None:
        path = self.work / "run.json"
        try:
            run = decode(Unfinished, parse_object(path.read_bytes(), str(path)), str(path))
        except FileNotFoundError:
            return None
        except Refusal:
            raise Damaged(
                f"{path} is damaged, and nothing else says which files that run wrote.",
                f"Delete {self.work} and those files, or give another -o.",
                code="damaged_output",
            ) from None
        if not all(map(is_inner_path, run.files)):
            raise Refusal(
                f"{path} names files outside its folder.",
                f"Delete {self.work}.",
                code="unsafe_path",
            )
        return run

    def others(self) -> list["Workspace"]:
        """Of the other runs here, which may be under way unless this one is alone."""
        top = self.folder / WORK
        places = [top, *sorted(top.glob(f"{_OF_RANKS}*"))]
        return [Workspace(self.folder, work, alone=False) for work in places if work != self.work]

    def others_files(self) -> set[str]:
        runs = filter(None, (other.unfinished() for other in self.others()))
        return {name for run in runs if not run.staged for name in (*run.files, *run.found)}

    def _note(self, run: Unfinished) -> None:
        replace_file(
            self.work / "run.json", dump(dataclasses.asdict(run)), self._output_dir.temporary()
        )
        self.run = run

    def _listed(self) -> dict[str, FileRecord]:
        return manifest.files if (manifest := self.manifest()) else {}
