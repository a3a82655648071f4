"""Checks of the source itself. Shards that are true to a damaged source pass every other check."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.checkpoint.guards.common_values import damaged_common
from moeconv.checkpoint.guards.magnitudes import implausible_size
from moeconv.checkpoint.guards.samples import experts_in
from moeconv.checkpoint.guards.zero_runs import (
    ZeroRuns,
    find_zero_runs,
    find_zero_runs_in,
    middles,
    probes_of,
)
from moeconv.checkpoint.guards.zero_scales import zeroed_block_scales
from moeconv.checkpoint.model import Model
from moeconv.convert.shard_store import open_checkpoint, source_shards
from moeconv.convert.streamed import at_once
from moeconv.errors import Refusal
from moeconv.errors.problems import Problem, first_of_each
from moeconv.runtime.processes import Runner
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.stores.digests import fails_its_digest, noted_digest
from moeconv.stores.open import recorded_revision
from moeconv.stores.paths import Location
from moeconv.stores.store import Store

ITSELF = Problem(
    "other_source",
    "--source is that output itself, or a copy of it, so a comparison would show nothing.",
    "Give the checkpoint that it was made of.",
)
NEEDS_SOURCE = "That check compares the output with its source. Add --source."


def open_recorded_source(
    source: Location, revision: str | None, repo: str | None, commit: str | None
) -> Store:
    """A Hub id means the commit that was converted, unless another is asked for."""
    return open_checkpoint(source, revision or recorded_revision(source, repo, commit))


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
    # The source of shards was scanned, and they are slow to sample.
    scanned = [] if source_shards(store) else list(sizes)
    headers, probes = model.weights.headers, middles(model.common)
    scans = [
        Unit(partial(_scan, store, name, len(headers[name]), probes.get(name, [])), sizes[name])
        for name in scanned
    ]
    layers = [(model.layers[prefix], own) for prefix, own in scalars.items()]
    samples = [Unit(partial(_sample_scales, store, *layer, set(scanned)), 0) for layer in layers]
    # First, while the workers start.
    values = at_once(store, partial(_sample_values, model, scalars, files))
    looks: list[Unit[Any]] = [*scans, *samples]
    results = run("Scanning", looks)
    runs = ZeroRuns(store, model.weights.tensors.values(), model.layers, scalars, files)
    zero_runs = map(runs.first_unexplained, scanned, results)
    return first_of_each([*zero_runs, *results[len(scans) :], *values])


def _sample_values(
    model: Model, scalars: Mapping[str, Scalars], files: set[str], store: Store
) -> list[Problem | None]:
    layers = [(model.layers[prefix], own) for prefix, own in scalars.items()]
    sizes = [implausible_size(store, layer, own, experts_in(layer, files)) for layer, own in layers]
    return [*sizes, *damaged_common(replace(model, store=store))]


def _scan(store: Store, name: str, start: int, more: list[int], advance: Advance) -> list[range]:
    if path := store.path_of(name):
        return find_zero_runs(path, start, advance, more)
    probes = [*probes_of(start, size := store.size(name) or 0), *more]
    runs = at_once(store, lambda view: find_zero_runs_in(view, name, start, probes))
    advance(size)
    return runs


def _sample_scales(
    store: Store, layer: SourceLayer, scalars: Scalars, files: set[str], advance: Advance
) -> Problem | None:
    experts = experts_in(layer, files)
    return at_once(store, lambda view: zeroed_block_scales(view, layer, scalars, experts))


def _require_digest(store: Store, name: str, advance: Advance) -> None:
    if fails_its_digest(store, name, advance):
        raise Refusal(
            f"{name} in {store.label} is damaged: it does not match the digest that the Hub gave "
            "for it.",
            "Get it again with `hf download --force-download`.",
            code="damaged_file",
        )
