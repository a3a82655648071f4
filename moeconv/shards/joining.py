"""Ranks that were made apart, and then met in one folder.

An output that lacks ranks keeps, in each rank's folder, the manifest of that rank alone. So no
rank is lost when one moeconv.json replaces another: by a copy, or as two nodes finish at once.
"""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from moeconv.checkpoint.small_files import is_read_by_engines
from moeconv.checkpoint.weights import read_json_bytes
from moeconv.errors import MoeconvError
from moeconv.io.store import Folder
from moeconv.runtime.progress import warn
from moeconv.runtime.spans import to_spans
from moeconv.shards.manifest import Manifest, parse_manifest, rank_folder
from moeconv.shards.output_dir import OutputDir, inside, replace_file
from moeconv.shards.partial import belong_together, joined, with_ranks

_NAME = ".moeconv-rank.json"


def rank_manifest(rank: int) -> str:
    return f"{rank_folder(rank)}/{_NAME}"


def with_ranks_found(manifest: Manifest, folder: Path) -> Manifest:
    """With each absent rank that lies in `folder` all the same, whole and of this conversion."""
    store, parts, foreign = Folder(folder), [], []
    for rank in manifest.absent_ranks:
        if store.size(name := rank_manifest(rank)) is None:
            continue
        try:
            part = _without_notes(parse_manifest(read_json_bytes(store, name), placed=False))
        except (MoeconvError, FileNotFoundError):
            part = None
        if (
            part
            and part.present_ranks == [rank]
            and belong_together(_without_notes(manifest), part)
            and all(store.size(file) == record.bytes for file, record in part.files.items())
        ):
            parts.append(part)
        elif store.size(name) is not None:  # else another run has just tidied it away
            foreign.append(rank)
    if foreign:
        warn(
            [
                f"Ranks {to_spans(foreign)} in {folder} are incomplete or of another conversion, "
                f"and count as absent. `moeconv shard --ranks {to_spans(foreign)}` checks them."
            ]
        )
    for part in parts:
        manifest = joined(part, manifest)
    return manifest


def _without_notes(manifest: Manifest) -> Manifest:
    """Nodes may have met another README, or any other small file that no engine reads."""
    files = {
        name: record
        for name, record in manifest.files.items()
        if name.endswith(".safetensors") or is_read_by_engines(name)
    }
    return dataclasses.replace(manifest, files=files)


def write_rank_manifests(manifest: Manifest, ranks: Iterable[int], output_dir: OutputDir) -> None:
    for rank in ranks:
        document = with_ranks(manifest, [rank]).to_bytes(placed=False)  # `ranks` is long
        replace_file(inside(output_dir.root, rank_manifest(rank)), document, output_dir.temporary())


def rank_manifests(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.glob(f"rank-*/{_NAME}")]
