"""Manifests of some ranks of a conversion: taken apart, and joined."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from moeconv.io.writer import FileRecord
from moeconv.runtime.spans import select, to_spans
from moeconv.shards.changes import Change, lossy_steps
from moeconv.shards.manifest import Manifest, Verification, rank_of
from moeconv.shards.repairs import repair_warnings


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


def each_rank(manifest: Manifest) -> Iterator[tuple[int, Manifest]]:
    """As `with_ranks` for every rank, in one pass over the files."""
    shared = with_files(manifest, _files(manifest, set()), [])
    files: dict[int | None, dict[str, FileRecord]] = defaultdict(dict)
    changes: dict[int, list[Change]] = defaultdict(list)
    for name, record in manifest.files.items():
        files[rank_of(name)][name] = record
    for change in manifest.changes:
        changes[change.rank].append(change)
    for rank in manifest.present_ranks:
        yield rank, with_records(with_files(shared, shared.files | files[rank], changes[rank]), [])


def joined(parts: Sequence[Manifest], main: Manifest) -> Manifest:
    """`main`, with the ranks that only the other parts have. All must belong together."""
    held, files, changes = set(main.present_ranks), dict(main.files), list(main.changes)
    allowed, carried, records = set(main.allowed), dict(main.carried), []
    for part in parts:
        if new := set(part.present_ranks) - held:
            held |= new
            files |= {name: file for name, file in part.files.items() if rank_of(name) in new}
            changes += (change for change in part.changes if change.rank in new)
            allowed.update(part.allowed)
            carried = part.carried | carried
            records += part.verification
    if files == main.files:
        return main
    both = dataclasses.replace(main, allowed=sorted(allowed), carried=carried)
    return with_records(with_files(both, files, changes), records)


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
