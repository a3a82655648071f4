"""Checks of the source itself. Shards that are true to a damaged source pass every other check."""

from collections.abc import Mapping
from functools import partial

from moeconv.checkpoint.guards.magnitudes import implausible_size
from moeconv.checkpoint.guards.zero_runs import ZeroRuns, find_zero_runs
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.scalars import Scalars
from moeconv.errors import Refusal
from moeconv.errors.problems import Code, Problem
from moeconv.io.digests import fails_its_digest, noted_digest
from moeconv.io.store import Store
from moeconv.runtime.processes import Runner
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads


def examine_weights(
    model: Model,
    scalars: Mapping[str, Scalars],
    files: set[str],
    workers: int | None,
    run: Runner | None = None,
) -> list[Problem]:
    """Fetch these files. Refuse one that fails its digest, and list what looks like damage.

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
    return [
        *_first("zero_run", zeros, "files"),
        *_first("implausible_scales", magnitudes, "layers"),
    ]


def _require_digest(store: Store, name: str, advance: Advance) -> None:
    if fails_its_digest(store, name, advance):
        raise Refusal(
            f"{name} in {store.label} is damaged: it does not match the digest that the Hub gave "
            "for it.",
            "Get it again with `hf download --force-download`.",
            code="damaged_file",
        )


def _first(code: Code, found: list[str | None], what: str) -> list[Problem]:
    first, *others = [*filter(None, found)] or [""]
    more = f" The same holds for {len(others)} more of the {what}." if others else ""
    return [Problem(code, first + more)] if first else []
