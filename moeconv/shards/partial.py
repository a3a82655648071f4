"""Manifests of some ranks of a conversion: taken apart, and joined."""

import dataclasses
from collections.abc import Iterable

import xxhash

from moeconv.io.jsonfile import dump
from moeconv.io.writer import FileRecord
from moeconv.runtime.spans import select, to_spans
from moeconv.shards.changes import Change, lossy_steps
from moeconv.shards.manifest import Manifest, Verification, rank_of
from moeconv.shards.repairs import repair_warnings
from moeconv.shards.seal import with_placeholders

# Since the first release.
_ADDED_KEYS = {"scale_dtype", "linear_beta", "hash_layers", "hash_table", "blocks"}


def conversion(manifest: Manifest) -> Manifest:
    """The source and the options: what is known before any file is written."""
    return dataclasses.replace(
        manifest, files={}, changes=[], lossy=[], verification=[], warnings=[], allowed=[]
    )


def identity(manifest: Manifest) -> str:
    """The same for every part of one set of shards, and in every release."""
    part = dataclasses.replace(conversion(manifest), files=_files(manifest, set()))
    document = part.known_keys() | {"ranks": part.placement()}
    del document["stacking"], document["allowed"], document["repairs"]
    for layer in document["layers"].values():
        layer["routing"] = with_placeholders(layer["routing"])
    layers = document["layers"].values()
    nested = (layer[key] for layer in layers for key in ("activation", "routing"))
    for owner in (*layers, *nested, *document["files"].values()):
        for key in _ADDED_KEYS & owner.keys():
            if owner[key] is None:
                del owner[key]
    document["files"] = dict(sorted(document["files"].items()))
    return xxhash.xxh3_128_hexdigest(dump(document))


def belong_together(first: Manifest, second: Manifest) -> bool:
    both = set(first.present_ranks) & set(second.present_ranks)
    return conversion(first) == conversion(second) and _files(first, both) == _files(second, both)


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
        lossy=manifest.inherited + lossy_steps(changes),
        warnings=list(dict.fromkeys(general + repair_warnings(manifest, changes))),
    )


def with_ranks(manifest: Manifest, ranks: Iterable[int]) -> Manifest:
    """As `shard --ranks` would have written it."""
    if (kept := set(ranks)) == set(manifest.present_ranks):
        return manifest
    changes = [change for change in manifest.changes if change.rank in kept]
    return with_records(with_files(manifest, _files(manifest, kept), changes), [])


def joined(old: Manifest, new: Manifest) -> Manifest:
    """Both parts' ranks. The parts must belong together."""
    if not (others := set(old.present_ranks) - set(new.present_ranks)):
        return new
    changes = new.changes + [change for change in old.changes if change.rank in others]
    repairs = repair_warnings(old, old.changes)
    warnings = [*new.warnings, *(w for w in old.warnings if w not in (*new.warnings, *repairs))]
    both = dataclasses.replace(new, warnings=warnings, carried=old.carried | new.carried)
    return with_records(with_files(both, old.files | new.files, changes), old.verification)


def _files(manifest: Manifest, ranks: set[int]) -> dict[str, FileRecord]:
    return {n: f for n, f in manifest.files.items() if (r := rank_of(n)) is None or r in ranks}


def with_records(manifest: Manifest, records: list[Verification]) -> Manifest:
    """With one record for each kind of check, naming the present ranks that passed it."""
    present = set(manifest.present_ranks)
    kinds: dict[tuple, tuple[Verification, set[int]]] = {}
    for record in (*manifest.verification, *records):
        key = record.scope, record.method, record.gpu, *sorted(record.libraries.items())
        _, ranks = kinds.setdefault(key, (record, set()))
        ranks |= present & _ranks(manifest, record)
    for (scope, *kind), (_, ranks) in kinds.items():
        if scope == "sample" and ("all", *kind) in kinds:
            ranks -= kinds["all", *kind][1]
    kept = [dataclasses.replace(r, ranks=to_spans(ranks)) for r, ranks in kinds.values() if ranks]
    return dataclasses.replace(manifest, verification=kept)


def unchecked_ranks(manifest: Manifest) -> list[int]:
    """The present ranks whose values have never been checked. Checksums show no value."""
    by_bytes, by_reference = (
        {rank for r in manifest.verification if r.method == method for rank in _ranks(manifest, r)}
        for method in ("bytes", "reference")
    )
    computable = any(spec.activation.known for spec in manifest.layers.values())
    return sorted(
        set(manifest.present_ranks) - (by_bytes & by_reference if computable else by_bytes)
    )


def _ranks(manifest: Manifest, record: Verification) -> set[int]:
    return set(select(record.ranks, manifest.parallel.ranks, "rank"))
