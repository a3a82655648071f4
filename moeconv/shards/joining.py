"""Ranks that were made apart, and then met in one folder.

An output that lacks ranks keeps, in each rank's folder, the manifest of that rank alone. So no
rank is lost when one moeconv.json replaces another: by a copy, or as two nodes finish at once.
"""

from pathlib import Path

from moeconv.errors import MoeconvError
from moeconv.errors.problems import Problem
from moeconv.io.jsonfile import read_json_bytes
from moeconv.runtime.spans import to_spans
from moeconv.shards.identity import agree, claims
from moeconv.shards.manifest import Manifest, parse_manifest, rank_folder
from moeconv.shards.output_dir import OutputDir, inside, replace_file
from moeconv.shards.partial import each_rank, joined
from moeconv.stores.store import Store

_NAME = ".moeconv-rank.json"


def rank_manifest(rank: int) -> str:
    return f"{rank_folder(rank)}/{_NAME}"


def with_ranks_found(manifest: Manifest, store: Store) -> tuple[Manifest, list[int]]:
    """With the absent ranks that lie in `store` all the same; and those that do not belong there.

    Only their records are read. If a file is then missing or cut short, that is damage.
    """
    parts, foreign = [], []
    absent = [rank for rank in manifest.absent_ranks if store.size(rank_manifest(rank)) is not None]
    known = claims(manifest) if absent else {}
    for rank in absent:
        try:
            part = parse_manifest(read_json_bytes(store, rank_manifest(rank)), placed=False)
        except (MoeconvError, FileNotFoundError):
            part = None
        if part and part.present_ranks == [rank] and agree(known, new := claims(part)):
            parts.append(part)
            known |= new
        elif store.size(rank_manifest(rank)) is not None:  # else another run has tidied it away
            foreign.append(rank)
    return joined(parts, manifest), foreign


def not_joined(folder: Path, ranks: list[int]) -> Problem:
    spans = to_spans(ranks)
    return Problem(
        "other_conversion",
        f"Ranks {spans} in {folder} are no part of that output: they were made of another source "
        f"or with other options, or their {_NAME} is missing or damaged.",
        f"Delete their folders. Then copy them again, hidden files too, or make them with `moeconv "
        f"shard --ranks {spans}`.",
    )


def write_rank_manifests(manifest: Manifest, output_dir: OutputDir) -> None:
    for rank, part in each_rank(manifest):
        document = part.to_bytes(placed=False)  # `ranks` is long
        replace_file(inside(output_dir.root, rank_manifest(rank)), document, output_dir.temporary())


def rank_manifests(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.glob(f"rank-*/{_NAME}")]
