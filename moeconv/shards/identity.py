"""Whether two sets of files are of the same conversion. Everything that must know asks here.

The conversion's id says how its files are made. Each file's receipt, which ends up as its record in
the manifest, says what it was made from.
"""

import dataclasses
from collections.abc import Hashable
from pathlib import PurePosixPath

import xxhash

from moeconv.io.jsonfile import as_json, dump
from moeconv.io.writer import FileRecord
from moeconv.shards.manifest import Manifest, is_tensor_file, rank_of

Claims = dict[Hashable, object]


def conversion_id(manifest: Manifest) -> str:
    """Of all that decides the ranks' bytes, apart from the source's values."""
    # A layer's routing changes no byte.
    layers = {prefix: as_json(spec) | {"routing": None} for prefix, spec in manifest.layers.items()}
    options = manifest.backend, manifest.arch, manifest.engine, manifest.parallel.flags
    return xxhash.xxh3_128_hexdigest(dump([options, layers]))


def claims(manifest: Manifest) -> Claims:
    """What some ranks' manifest says of their conversion. Other ranks' must not contradict it."""
    source, parallel = manifest.source, manifest.parallel
    found: Claims = {
        "id": conversion_id(manifest),
        "source": (dataclasses.replace(source, samples=None), manifest.inherited),
    }
    if source.samples:
        found["samples"] = source.samples
    for name, record in manifest.files.items():
        if is_tensor_file(name):
            found[name] = record.xxh3_128
        # Ranks that hold slices of the same experts were made from the same bytes.
        if record.made_from and (rank := rank_of(name)) is not None:
            found[parallel.ep_rank(rank), PurePosixPath(name).name] = record.made_from
    return found


def agree(known: Claims, new: Claims) -> bool:
    return all(known.get(subject, value) == value for subject, value in new.items())


def small_files(manifest: Manifest) -> dict[str, FileRecord]:
    return {name: file for name, file in manifest.files.items() if not is_tensor_file(name)}


def changed_small_files(first: Manifest, second: Manifest) -> list[str]:
    """Those that differ between two outputs of one conversion."""
    if not agree(claims(first), claims(second)):
        return []
    old, new = small_files(first), small_files(second)
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))


def are_parts_of_one_output(first: Manifest, second: Manifest) -> bool:
    """As `push` and `pull` need: they copy files, and cannot make the small ones anew."""
    return agree(claims(first), claims(second)) and small_files(first) == small_files(second)
