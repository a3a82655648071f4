"""Checks of the source itself. Shards that are true to a damaged source pass every other check."""

from collections.abc import Mapping
from functools import partial

from moeconv.checkpoint.guards.magnitudes import implausible_size
from moeconv.checkpoint.guards.zero_runs import ZeroRuns, find_zero_runs
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.scalars import Scalars
from moeconv.checks.checksums import unlisted_files
from moeconv.convert.shard_store import ShardStore
from moeconv.errors import Refusal, abbreviate
from moeconv.io.digests import file_digests, noted_digest
from moeconv.io.store import Store
from moeconv.runtime.processes import Runner
from moeconv.runtime.progress import Advance, ignore
from moeconv.runtime.workers import Unit, run_on_threads


def file_warnings(model: Model) -> list[str]:
    """Of the files that a conversion leaves out, or that were edited."""
    warnings = [*model.left_out, *edited_small_files(model)]
    if isinstance(model.store, ShardStore):
        output = model.store.output
        if added := unlisted_files(output.store, output.manifest.files):
            warnings.append(f"Left out {abbreviate(added)}: the shards' manifest does not list it.")
    return warnings


def edited_small_files(model: Model) -> list[str]:
    """A warning if any differs from its digest. The store then no longer claims a commit."""
    store, names = model.store, [*model.small_files, *filter(None, [model.weights.index])]
    if not (edited := [name for name in names if _differs(store, name, ignore)]):
        return []
    store.commit = None
    return [
        f"Edited or damaged since the download, as the Hub's digests show: {abbreviate(edited)}. "
        "No Hub commit is recorded."
    ]


def examine_weights(
    model: Model,
    scalars: Mapping[str, Scalars],
    files: set[str],
    workers: int | None,
    run: Runner | None = None,
) -> list[str]:
    """Fetch these files. Refuse one that fails its digest, and warn of what looks like damage.

    A caller that has worker processes gives them as `run`.
    """
    store, run = model.store, run or partial(run_on_threads, workers=workers)
    store.fetch(files)
    sizes = {name: store.size(name) or 0 for name in sorted(files)}
    if noted := [name for name in sizes if noted_digest(store, name)]:
        units = [Unit(partial(_require_digest, store, name), sizes[name]) for name in noted]
        run_on_threads("Digests", units, workers)
    magnitudes = [implausible_size(store, model.layers[p], s, files) for p, s in scalars.items()]
    scans = {
        name: Unit(partial(find_zero_runs, path, len(model.weights.headers[name])), size)
        for name, size in sizes.items()
        if (path := store.path_of(name))  # shards have none, and their source was scanned
    }
    found = run("Scanning", [*scans.values()])
    zeros = [*map(ZeroRuns(model, scalars, files).first_unexplained, scans, found)]
    return [*_first(zeros, "files"), *_first(magnitudes, "layers")]


def _differs(store: Store, name: str, advance: Advance) -> bool:
    digest = noted_digest(store, name)
    return bool(
        digest and (path := store.path_of(name)) and digest not in file_digests(path, advance)
    )


def _require_digest(store: Store, name: str, advance: Advance) -> None:
    if _differs(store, name, advance):
        raise Refusal(
            f"{name} in {store.label} is damaged: it does not match the digest that the Hub gave "
            "for it. Get it again with `hf download --force-download`."
        )


def _first(found: list[str | None], what: str) -> list[str]:
    first, *others = [*filter(None, found)] or [""]
    more = f" The same holds for {len(others)} more of the {what}." if others else ""
    return [first + more] if first else []
