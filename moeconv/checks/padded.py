"""`verify` of what `pad` wrote: its files are as written, and are the source with padding."""

from functools import partial

import numpy as np

from moeconv.checkpoint.dialects.dialect import WHOLE_MATRIX_KINDS
from moeconv.checkpoint.experts.matrices import MatrixReader, padded_parts
from moeconv.checkpoint.experts.scalars import Scalars, read_scalars
from moeconv.checkpoint.files.small_files import is_read_by_engines
from moeconv.checkpoint.model import Model, read_model
from moeconv.checks.bytes import differing_copies
from moeconv.checks.checksums import as_failures, check_unlisted
from moeconv.checks.configs import config_differences
from moeconv.checks.report import Failure, Report
from moeconv.checks.source import ITSELF, NEEDS_SOURCE, examine_weights, open_recorded_source
from moeconv.convert.carried import Carried
from moeconv.convert.copies import Copy
from moeconv.convert.input_scales import fills, is_filled
from moeconv.convert.widening import widen_whole
from moeconv.engines.shared_expert import with_stored_size
from moeconv.errors import (
    CheckFailed,
    Refusal,
    abbreviate,
    let_through,
)
from moeconv.io.writer import FileRecord
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.shards.files import check_files
from moeconv.shards.records import PAD_RECORD, PadRecord, inherited_steps, require_same_history
from moeconv.stores.paths import Location
from moeconv.stores.store import FileStore


def verify_padded(
    store: FileStore,
    source: Location | None,
    revision: str | None,
    chosen: set[str],
    workers: int | None,
    allow: frozenset[str],
) -> Report:
    padding, report = PadRecord.read(store), Report("all", [], [])
    if source is None and "bytes" in chosen:
        raise Refusal(NEEDS_SOURCE, code="bad_option")
    if not padding.files and (source is None or "bytes" not in chosen):
        raise Refusal(
            f"{PAD_RECORD} is an early one, with no checksums.",
            "Verify it with --source.",
            code="bad_option",
        )
    if "checksums" in chosen and padding.files:
        report.methods.append("checksums")
        report.failures += check_padded_files(store, padding, workers)
    if source is not None and "bytes" in chosen:
        repo, commit = padding.source.get("id"), padding.source.get("commit")
        model = read_model(open_recorded_source(source, revision, repo, commit))
        model.require_experts()
        if (model.store.path or model.store.label) == (store.path or store.label):
            raise Refusal.of(ITSELF)
        scalars = {p: read_scalars(model.store, layer) for p, layer in model.layers.items()}
        damage = examine_weights(model, scalars, set(model.weights.headers), workers)
        let_through(damage, allow | set(padding.allowed), CheckFailed)
        report.methods.append("bytes")
        failures = check_padded_bytes(store, model, scalars, workers, is_filled(padding.repairs))
        if failures and report.ok:
            require_same_history(inherited_steps(store), model.store, store.label)
        report.failures += failures
    report.raise_if_failed()
    return report


def check_padded_files(store: FileStore, record: PadRecord, workers: int | None) -> list[Failure]:
    failures = as_failures(check_files(store, record.files, workers))
    failures += check_unlisted(store, record.files)
    if not failures:
        sizes = [layer.intermediate for layer in read_model(store).layers.values()]
        if sizes[:1] != [record.padded_intermediate]:
            failures.append(Failure("checksums", f"{PAD_RECORD} gives another intermediate size."))
    return failures


def check_padded_bytes(
    store: FileStore, source: Model, scalars: dict[str, Scalars], workers: int | None, filled: bool
) -> list[Failure]:
    """`filled`: whether the source's unusable input scales were replaced."""
    try:
        padded = read_model(store)
    except Refusal as error:
        return [Failure("bytes", str(error))]
    added = fills(source, scalars) if filled else {}
    if _outline(padded, {}) != _outline(source, added):
        raise Refusal(
            f"{source.store.label} is not the source of {store.label}: their tensors differ.",
            code="other_source",
        )
    sizes = {prefix: layer.intermediate for prefix, layer in padded.layers.items()}
    config = with_stored_size(source.config, padded.config, padded.weights.tensors)
    copies = widen_whole(source, sizes, config)
    kept = {e.name: copies[e.name] for e in (*source.common, *source.entries(*WHOLE_MATRIX_KINDS))}
    plain = [*(kept | added).values()]
    units = [Unit(partial(_check_copies, source, padded, plain), sum(c.nbytes for c in plain))]
    for prefix, layer in padded.layers.items():
        nbytes = sum(entry.nbytes for entry in layer.entries(*layer.format.parts, "bias"))
        units.append(Unit(partial(_check_layer, source, scalars[prefix], padded, prefix), nbytes))
    common = [entry.name for entry in source.common]
    problems = config_differences(padded.config, config, set(sizes.values()), common)
    if other := _other_small_files(source, padded):
        problems.append(f"These files are not the source's: {abbreviate(other)}.")
    found = [
        failure for failures in run_on_threads("Bytes", units, workers) for failure in failures
    ]
    return [Failure("bytes", problem) for problem in problems] + found


def _outline(model: Model, added: dict[str, Copy]) -> tuple[object, ...]:
    layers = [(p, x.format.name, x.experts, x.hidden) for p, x in model.layers.items()]
    entries = (*model.weights.tensors.values(), *(copy.entry for copy in added.values()))
    return layers, {entry.name: entry.dtype for entry in entries}


def _other_small_files(source: Model, padded: Model) -> list[str]:
    def contents(model: Model) -> dict[str, FileRecord]:
        names = filter(is_read_by_engines, model.small_files)
        kept = (name for name in names if name.lower() not in source.config.files)
        return {name: Carried(model.store, name).record() for name in kept}

    theirs, ours = contents(source), contents(padded)
    return sorted(name for name in theirs | ours if theirs.get(name) != ours.get(name))


def _check_copies(
    source: Model, padded: Model, copies: list[Copy], advance: Advance
) -> list[Failure]:
    wrong = differing_copies(source.store, copies, padded.store, padded.weights.tensors, advance)
    return [Failure("bytes", f"{name} differs from the source.") for name in sorted(wrong)]


def _check_layer(
    source: Model, scalars: Scalars, padded: Model, prefix: str, advance: Advance
) -> list[Failure]:
    """Each expert reads as the source's does when it is read into padded arrays."""
    old, new = source.layers[prefix], padded.layers[prefix]
    try:
        own_scalars = read_scalars(padded.store, new)
        for gemm in old.gemms:
            parts = partial(padded_parts, old, gemm, 1, old.hidden, new.intermediate)
            theirs = MatrixReader(source.store, old, scalars, gemm, parts())
            ours = MatrixReader(padded.store, new, own_scalars, gemm, parts())
            for expert in range(old.experts):
                one = [expert]
                wanted = theirs.read(one, range(old.intermediate)).parts
                for part, array in ours.read(one, range(new.intermediate)).parts.items():
                    if not np.array_equal(array, wanted[part]):
                        message = f"the {part} of {gemm.name} differ from what the source gives."
                        return [Failure("bytes", message, prefix, expert=expert)]
                    advance(array.nbytes)
    except Refusal as error:  # a value that no checkpoint may hold
        return [Failure("bytes", str(error), prefix)]
    return []
