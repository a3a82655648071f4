"""Replacing an output by staged files. A swap that was killed is finished by doing it again."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from moeconv.errors import Refusal
from moeconv.io.writer import FileRecord, checksum
from moeconv.runtime.progress import warn
from moeconv.shards.joining import rank_manifests
from moeconv.shards.manifest import MANIFEST, Manifest, parse_edited_manifest
from moeconv.shards.output_dir import OutputDir, inside, remove, replace_file, sync_folder

OWN_NAME = re.compile(
    r"(rank-\d+/layer|common/model|origin/(scalars|shadowed|headers))[\d-]*\.safetensors"
)


def edited_names(name: str) -> Iterator[str]:
    """An edited file is kept under the first of these that is free."""
    yield f"{name}.edited"
    yield from (f"{name}.edited-{number}" for number in itertools.count(2))


class Swap:
    def __init__(self, folder: Path, work: Path) -> None:
        self._folder, self._work, self._old = folder, work, work / "old.json"

    @property
    def staging(self) -> Path:
        return inside(self._work, "next/file").parent

    @property
    def interrupted(self) -> bool:
        return self._old.exists() and not (self._folder / MANIFEST).exists()

    def require_deletable(self, files: dict[str, FileRecord]) -> None:
        for name in sorted(files):
            if not self._is_ours(name, files[name]):
                raise Refusal(
                    f"{self._folder / name} is not as moeconv wrote it, so it cannot be deleted, "
                    "and it must not stay beside other shards.",
                    "Move it away.",
                    code="output_not_empty",
                )

    def remove_old(self, manifest: Manifest | None) -> None:
        """The output that has this manifest, or else what is left of one."""
        folder, old, staging = self._folder, self._old, self.staging
        if manifest:
            # Copied, not moved: the file may be a link, and another output's manifest too.
            replace_file(old, manifest.to_bytes(), OutputDir(folder, self._work).temporary())
            (folder / MANIFEST).unlink()
            sync_folder(folder)
        if old.exists() and old.stat().st_size:
            for name in rank_manifests(folder):
                remove(folder, name)
            for name, record in parse_edited_manifest(old.read_bytes()).files.items():
                if self._is_ours(name, record):
                    remove(folder, name)
                elif (staging / name).exists():
                    self._set_aside(name)
            os.truncate(old, 0)  # the old files are gone, and the new ones are moving in

    def move_in(self, last: str | None) -> None:
        staging = self.staging
        names = [str(path.relative_to(staging)) for path in staging.rglob("*") if path.is_file()]
        for name in sorted(names, key=lambda name: name == last):
            inside(self._folder, name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(self._folder / name)
        self._old.unlink(missing_ok=True)

    def _is_ours(self, name: str, record: FileRecord) -> bool:
        """A manifest is untrusted, and may list any file; and people edit the small ones."""
        path = inside(self._folder, name)
        if OWN_NAME.fullmatch(name) or not os.path.lexists(path):
            return True
        return path.is_file() and checksum(path) == record

    def _set_aside(self, name: str) -> None:
        path = self._folder / name
        if path.is_file() and checksum(path) == checksum(self.staging / name):
            return
        kept = next(new for new in edited_names(str(path)) if not os.path.lexists(new))
        path.rename(kept)
        warn([f"{name} was not as moeconv wrote it. It is replaced, and kept as {kept}."])
