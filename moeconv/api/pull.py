"""`pull`: shards from the Hub, or only some of their ranks."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from moeconv.engines.serving import serve_command
from moeconv.errors import CheckFailed, Refusal, naming, system_errors
from moeconv.io.space import require_space
from moeconv.runtime.progress import Advance, ignore
from moeconv.runtime.spans import to_spans
from moeconv.runtime.workers import Unit, run_on_threads, worker_count
from moeconv.shards.identity import are_parts_of_one_output, conversion_id
from moeconv.shards.manifest import MANIFEST, Manifest
from moeconv.shards.output_dir import OutputDir, inside
from moeconv.shards.partial import joined, with_ranks
from moeconv.shards.reading import Shards
from moeconv.shards.workspace import claim
from moeconv.stores.hub.client import TRANSFERS
from moeconv.stores.hub.download import download
from moeconv.stores.hub.shards import choose_ranks, matches, read_manifest, require_files
from moeconv.stores.hub.snapshot import Snapshot
from moeconv.stores.paths import Location, user_path


@dataclass(frozen=True)
class Pulled:
    path: Path
    repo: str
    commit: str
    manifest: Manifest

    @property
    def serve_command(self) -> str | None:
        return serve_command(self.manifest, str(self.path))

    def to_json(self) -> dict[str, Any]:
        return {
            "output": str(self.path),
            "repo": self.repo,
            "commit": self.commit,
            "present_ranks": self.manifest.present_ranks,
            "absent_ranks": self.manifest.absent_ranks,
            "serve_command": self.serve_command,
        }


@system_errors()
def pull(
    repo: str,
    out: Location,
    *,
    ranks: str | int | Iterable[int] | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
) -> Pulled:
    """Download the shards of one commit, check them, and write their manifest last.

    An unfinished pull is resumed.

    Args:
        repo: The Hub repository, as "owner/name".
        out: The folder to write. If it holds other ranks of these shards, they are kept.
        ranks: Only these, as numbers or as in "0,2-5".
        revision: A branch, tag or commit.
        overwrite: Replace other or damaged shards in `out`.
        workers: How many files are downloaded at once.
    """
    folder = user_path(out)
    workers = TRANSFERS if workers is None else worker_count(workers)
    snapshot = Snapshot.open(repo, revision)
    manifest = read_manifest(snapshot)
    if ranks is not None:
        manifest = with_ranks(manifest, choose_ranks(repo, manifest, ranks))
    elif manifest.absent_ranks:
        raise CheckFailed(
            f"{repo} holds only part of the model: it lacks ranks "
            f"{to_spans(manifest.absent_ranks)}.",
            "Push those first. To fetch the others, give --ranks "
            f"{to_spans(manifest.present_ranks)}.",
            code="missing_ranks",
        )
    require_files(snapshot, manifest, manifest.files)

    with claim(folder) as workspace:
        earlier = (folder / MANIFEST).exists()
        kept = Shards.open(folder) if earlier and not overwrite else None
        if kept:
            _require_same(kept, manifest, repo, workers)
        names = [name for name in manifest.files if not kept or name not in kept.manifest.files]
        replacing = earlier and overwrite
        output_dir = workspace.begin(
            conversion_id(manifest), names, staged=replacing, restart=overwrite
        )
        for name in workspace.run.found:
            if not matches(manifest, name, folder / name, ignore):
                workspace.abandon()
                raise workspace.in_the_way(name)
        if replacing:
            _offer_earlier_files(folder, output_dir, manifest)
        downloads = inside(output_dir.work, "downloads/file").parent
        shutil.rmtree(downloads, ignore_errors=True)  # the halves of files that a kill left
        try:
            absent = [name for name in names if not (output_dir.root / name).exists()]
            require_space(folder, sum(manifest.files[name].bytes for name in absent))
            fetch = partial(_fetch, snapshot, manifest, output_dir, downloads)
            units = [Unit(partial(fetch, name), manifest.files[name].bytes) for name in names]
            run_on_threads("Pulling", units, workers)
        except Exception:
            if not any((output_dir.root / name).exists() for name in names):
                workspace.abandon()
            raise
        if replacing:
            workspace.install()
        if kept:
            manifest = joined([kept.manifest], manifest) if names else kept.manifest
        workspace.finish(manifest)
    return Pulled(folder, repo, snapshot.commit, manifest)


def _require_same(output: Shards, manifest: Manifest, repo: str, workers: int) -> None:
    if not are_parts_of_one_output(output.manifest, manifest):
        raise Refusal(
            f"{output.path} holds other shards than {repo}.",
            "Give another -o, or add --overwrite to replace them.",
            code="other_conversion",
        )
    units = [Unit(partial(output.damage, n), f.bytes) for n, f in output.manifest.files.items()]
    for damage in filter(None, run_on_threads("Checksums", units, workers)):
        raise CheckFailed(
            f"{output.path} is damaged: {damage}",
            "Add --overwrite to fix it.",
            code="damaged_output",
        )


def _offer_earlier_files(folder: Path, output_dir: OutputDir, manifest: Manifest) -> None:
    """So that replacing an output downloads only the files that differ."""
    for name in manifest.files:
        old, new = inside(folder, name), inside(output_dir.root, name)
        with suppress(OSError):  # absent, already there, or a file system without hard links
            if not old.is_symlink() and old.stat().st_size == manifest.files[name].bytes:
                new.parent.mkdir(parents=True, exist_ok=True)
                os.link(old, new)


def _fetch(
    snapshot: Snapshot,
    manifest: Manifest,
    output_dir: OutputDir,
    downloads: Path,
    name: str,
    advance: Advance,
) -> None:
    path, size = inside(output_dir.root, name), manifest.files[name].bytes
    # Reporting no bytes still lets Ctrl-C stop the hashing.
    if path.is_file() and matches(manifest, name, path, lambda _: advance(0)):
        return advance(size)
    downloaded = download(snapshot, name, downloads, partial(matches, manifest), advance)
    with naming(downloaded), open(downloaded, "rb") as file:
        os.fsync(file.fileno())
    path.parent.mkdir(parents=True, exist_ok=True)
    downloaded.replace(path)
