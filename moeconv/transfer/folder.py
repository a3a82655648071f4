"""Copying shards into a folder."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from moeconv.convert.carried import SmallFile
from moeconv.errors import MoeconvError, Refusal, naming
from moeconv.io.space import require_space
from moeconv.runtime.progress import Advance, ignore
from moeconv.runtime.workers import Unit, run_on_threads, worker_count
from moeconv.shards.files import matches
from moeconv.shards.identity import agree, are_parts_of_one_output, claims, conversion_id
from moeconv.shards.manifest import MANIFEST, Manifest, rank_of
from moeconv.shards.output_dir import OutputDir, inside
from moeconv.shards.partial import joined, with_ranks
from moeconv.shards.reading import Shards
from moeconv.shards.shared_files import refuse_unlisted
from moeconv.shards.workspace import claim
from moeconv.stores.paths import Location, real_path, user_path
from moeconv.stores.store import TRANSFERS, Folder
from moeconv.transfer.copy import CopyOptions, Pushed, Sink


class FolderSink(Sink):
    def __init__(self, location: Location, options: CopyOptions) -> None:
        self.folder, self.overwrite = user_path(location), options.overwrite
        self.workers = TRANSFERS if options.workers is None else worker_count(options.workers)
        options.require_none_for_the_hub(f"{location} is a folder")

    def preflight(self, draft: Manifest, files: Mapping[str, SmallFile]) -> None:
        with claim(self.folder) as workspace:
            if (held := workspace.manifest()) and conversion_id(held) != conversion_id(draft):
                raise self._taken()

    def receive(self, shards: Shards) -> Pushed:
        folder, manifest, source = self.folder, shards.manifest, shards.store.path
        if source and real_path(folder).is_relative_to(source):
            raise Refusal(
                f"{folder} is inside {shards.label}, which is only read.",
                "Give another folder.",
                code="bad_option",
            )
        with claim(folder) as workspace:
            earlier = (folder / MANIFEST).exists()
            kept = self._kept(manifest) if earlier else None
            replacing = earlier and self.overwrite
            whole = joined([kept], manifest) if kept else manifest
            # What is staged replaces all that was there, so it takes the other ranks too.
            names = [
                name for name in whole.files if replacing or not kept or name not in kept.files
            ]
            output_dir = workspace.begin(
                conversion_id(manifest), names, staged=replacing, restart=self.overwrite
            )
            for name in workspace.run.found:
                if not matches(manifest.files, name, folder / name, ignore):
                    workspace.abandon()
                    raise workspace.in_the_way(name)
            if replacing:
                _offer_earlier_files(folder, output_dir, whole)
            try:
                self._write(shards, [name for name in names if name in manifest.files], output_dir)
                if kept and (others := [name for name in names if name not in manifest.files]):
                    self._write(Shards(folder, kept), others, output_dir)
            except Exception:
                if not any((output_dir.root / name).exists() for name in names):
                    workspace.abandon()
                raise
            if replacing:
                workspace.install()
            manifest = kept if kept and not names else whole
            workspace.finish(manifest)
        refuse_unlisted(Folder(folder), manifest.files)
        return Pushed(str(folder), None, str(folder), None, manifest)

    def _kept(self, manifest: Manifest) -> Manifest | None:
        """The ranks of these same shards that stay there. Each is checked."""
        try:
            held = Shards.open(self.folder)
        except MoeconvError:
            if self.overwrite:
                return None
            raise
        if self.overwrite and not agree(claims(held.manifest), claims(manifest)):
            return None
        if not (self.overwrite or are_parts_of_one_output(held.manifest, manifest)):
            raise self._taken()
        # Another tool may have copied the manifest, and only some of its ranks.
        there = {rank_of(name) for name in held.manifest.files if (self.folder / name).exists()}
        ranks = {rank for rank in held.manifest.present_ranks if rank in there}
        others = ranks - set(manifest.present_ranks)
        theirs = [name for name in held.manifest.files if rank_of(name) in others]
        remedy = "Copy that rank again with --overwrite, or delete its folder."
        held.require_sound(theirs, self.workers, remedy=remedy)
        if self.overwrite:
            return with_ranks(held.manifest, others) if others else None
        kept = with_ranks(held.manifest, ranks)
        ours = [name for name in kept.files if rank_of(name) not in others]
        held.require_sound(ours, self.workers, remedy="Add --overwrite to fix it.")
        return kept

    def _taken(self) -> Refusal:
        return Refusal(
            f"{self.folder} holds other shards.",
            "Give another folder, or add --overwrite to `pull` or `push` to replace them.",
            code="other_conversion",
        )

    def _write(self, shards: Shards, names: list[str], output_dir: OutputDir) -> None:
        files = shards.manifest.files
        scratch = inside(output_dir.work, "downloads/file").parent
        shutil.rmtree(scratch, ignore_errors=True)  # the halves of files that a kill left
        absent = [name for name in names if not (output_dir.root / name).exists()]
        require_space(self.folder, sum(files[name].bytes for name in absent))
        write = partial(_write_file, shards, output_dir, scratch)
        units = [Unit(partial(write, name), files[name].bytes) for name in names]
        run_on_threads("Copying", units, self.workers)


def _offer_earlier_files(folder: Path, output_dir: OutputDir, manifest: Manifest) -> None:
    """So that replacing an output copies only the files that differ."""
    for name in manifest.files:
        old, new = inside(folder, name), inside(output_dir.root, name)
        with suppress(OSError):  # absent, already there, or a file system without hard links
            if not old.is_symlink() and old.stat().st_size == manifest.files[name].bytes:
                new.parent.mkdir(parents=True, exist_ok=True)
                os.link(old, new)


def _write_file(
    shards: Shards, output_dir: OutputDir, scratch: Path, name: str, advance: Advance
) -> None:
    path, sound = inside(output_dir.root, name), partial(matches, shards.manifest.files)
    # Reporting no bytes still lets Ctrl-C stop the hashing.
    if path.is_file() and sound(name, path, lambda _: advance(0)):
        return advance(shards.manifest.files[name].bytes)
    copied = shards.store.download(name, scratch, sound, advance)
    with naming(copied), open(copied, "rb") as file:
        os.fsync(file.fileno())
    path.parent.mkdir(parents=True, exist_ok=True)
    copied.replace(path)
