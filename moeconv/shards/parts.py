"""Manifests of some ranks of a conversion: taken apart, and joined."""

import dataclasses
from collections.abc import Iterable

import xxhash

from moeconv.shards.changes import Change, lossy_steps
from moeconv.shards.manifest import FileRecord, Manifest, Verification, rank_of
from moeconv.shards.repairs import repair_warnings
from moeconv.spans import select, to_spans


def conversion(manifest: Manifest) -> Manifest:
    """The source and the options: what is known before any file is written."""
    return dataclasses.replace(
        manifest, files={}, changes=[], lossy=[], verification=[], warnings=[]
    )


def identity(manifest: Manifest) -> str:
    """The same for every part of one set of shards."""
    shared = {name: file for name, file in sorted(manifest.files.items()) if rank_of(name) is None}
    return xxhash.xxh3_128_hexdigest(
        dataclasses.replace(conversion(manifest), files=shared).to_bytes()
    )


def belong_together(first: Manifest, second: Manifest) -> bool:
    both = set(first.present_ranks) & set(second.present_ranks)
    return identity(first) == identity(second) and _files(first, both) == _files(second, both)


def with_files(manifest: Manifest, files: dict[str, FileRecord], changes: list[Change]) -> Manifest:
    """In an order that does not depend on which run wrote which file."""
    order = {prefix: position for position, prefix in enumerate(manifest.layers)}
    changes = sorted(changes, key=lambda change: (order[change.layer], change.rank, change.step))
    repairs = set(repair_warnings(manifest, manifest.changes))
    general = [warning for warning in manifest.warnings if warning not in repairs]
    return dataclasses.replace(
        manifest,
        files=dict(sorted(files.items())),
        changes=changes,
        lossy=lossy_steps(changes),
        warnings=general + repair_warnings(manifest, changes),
    )


def with_ranks(manifest: Manifest, ranks: Iterable[int]) -> Manifest:
    """As `shard --ranks` would have written it."""
    if (kept := set(ranks)) == set(manifest.present_ranks):
        return manifest
    changes = [change for change in manifest.changes if change.rank in kept]
    return _verified(with_files(manifest, _files(manifest, kept), changes), manifest.verification)


def joined(old: Manifest, new: Manifest) -> Manifest:
    """Both parts' ranks. The parts must belong together."""
    if not (others := set(old.present_ranks) - set(new.present_ranks)):
        return new
    changes = new.changes + [change for change in old.changes if change.rank in others]
    both = with_files(new, old.files | new.files, changes)
    return _verified(both, old.verification + new.verification)


def _files(manifest: Manifest, ranks: set[int]) -> dict[str, FileRecord]:
    return {n: f for n, f in manifest.files.items() if (r := rank_of(n)) is None or r in ranks}


def _verified(manifest: Manifest, records: list[Verification]) -> Manifest:
    """With one record for each kind of check, naming the present ranks that passed it."""
    present = set(manifest.present_ranks)
    kinds: dict[tuple, tuple[Verification, set[int]]] = {}
    for record in records:
        key = record.method, record.scope, record.gpu, *sorted(record.libraries.items())
        _, ranks = kinds.setdefault(key, (record, set()))
        ranks |= present.intersection(select(record.ranks, manifest.degree.ranks, "rank"))
    kept = [dataclasses.replace(r, ranks=to_spans(ranks)) for r, ranks in kinds.values() if ranks]
    return dataclasses.replace(manifest, verification=kept)
