"""The checks that need the source: of every expert, or of the sample that ends `shard`."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module

from moeconv.checkpoint.model import Model
from moeconv.checks.bytes import compare_bytes, compare_small_files
from moeconv.checks.configs import require_same_maths
from moeconv.checks.report import Report
from moeconv.checks.scope import (
    ExpertGroup,
    every_expert,
    files_needed,
    one_of_each_layer,
    sample,
    sharders_for,
)
from moeconv.checks.source import examine_weights
from moeconv.checks.source_files import edited_files
from moeconv.convert.slicing import LayerSharder
from moeconv.errors import CheckFailed, Refusal, let_through
from moeconv.runtime.processes import Runner, Workers
from moeconv.runtime.workers import worker_count
from moeconv.shards.origin import stacking_of
from moeconv.shards.reading import Shards
from moeconv.shards.records import require_same_history


def reference_workers(
    output: Shards, device: str | None, workers: int | None
) -> AbstractContextManager[Runner]:
    """For the reference on every expert. They take seconds to start, so they start first.

    A sample has threads, which are done before processes would have imported torch.
    """
    count, nbytes = worker_count(workers), sum(f.bytes for f in output.manifest.files.values())
    return Workers([nbytes // count] * count, workers, warm_up=partial(_warm_up, device))


def _warm_up(device: str | None) -> None:
    from moeconv.formats.decode import open_device

    import_module("moeconv.checks.reference")
    open_device(device or "cpu")


def check_values(
    output: Shards,
    model: Model,
    chosen: set[str],
    device: str | None,
    workers: int | None,
    report: Report,
    full_reference: Runner | None,
    allow: Collection[str],
) -> None:
    """With no workers for a `full_reference`, it samples the layers that lost nothing."""
    require_same_maths(output, model.config, model.store.label)
    sharders = sharders_for(output, model)
    groups = every_expert(sharders, report.ranks)
    scalars = {prefix: sharder.scalars for prefix, sharder in sharders.items()}
    damage = examine_weights(model, scalars, files_needed(model, groups), workers)
    let_through([*edited_files(model), *damage], allow, CheckFailed)
    whole_layers = set(sharders)
    if "bytes" in chosen:
        report.methods.append("bytes")
        compared = compare_bytes(output, groups, model, workers)
        report.failures += compared.failures
        if not full_reference:  # only decoded weights show what a lossy transform cost
            whole_layers = compared.lossy_layers
        report.failures += compare_small_files(output, model)
    _run(output, groups, whole_layers, chosen, device, workers, report, full_reference)
    if report.failures and all(failure.method != "checksums" for failure in report.failures):
        require_same_history(output.manifest.inherited, model.store, output.label)


def check_sample(
    output: Shards, sharders: dict[str, LayerSharder], ranks: list[int], workers: int | None
) -> Report:
    """A few experts on each rank, by the real kernel too if it can run without a long compile."""
    from moeconv.checks.kernel import unavailable_reason

    report = Report("sample", ranks, output.manifest.absent_ranks, methods=["bytes"])
    groups = sample(output, sharders, ranks)
    report.failures += compare_bytes(output, groups, None, workers).failures
    ready = unavailable_reason(output.manifest, None, may_compile=False) is None
    methods = {"reference", "kernel"} if ready else {"reference"}
    _run(output, groups, set(), methods, None, workers, report)
    return report


def _run(
    output: Shards,
    groups: list[ExpertGroup],
    whole_layers: set[str],
    chosen: set[str],
    device: str | None,
    workers: int | None,
    report: Report,
    run: Runner | None = None,
) -> None:
    """The methods that compute, and so import torch. The reference samples the other layers."""
    report.bytes_only = [p for p, s in output.manifest.layers.items() if not s.activation.known]
    if report.bytes_only and "bytes" not in report.methods:
        raise Refusal(
            f"The activation of {report.bytes_only[0]} is unknown, so there is no reference to "
            "run.",
            "Give --method bytes.",
            code="unknown_activation",
        )
    if "reference" in chosen:
        from moeconv.checks.by_name import check_by_name
        from moeconv.checks.reference import check_reference
        from moeconv.formats.decode import open_device

        few = sample(output, {g.prefix: g.sharder for g in groups}, report.ranks)
        seen = whole_layers | {group.prefix for group in few}
        rest = one_of_each_layer([group for group in groups if group.prefix not in seen])
        whole = [group for group in groups if group.prefix in whole_layers]
        sampled = [group for group in (*few, *rest) if group.prefix not in whole_layers]
        if computable := [g for g in whole + sampled if g.sharder.spec.activation.known]:
            report.methods.append("reference")
            if sampled and report.scope == "all":
                report.sampled.append("reference")
            opened = open_device(device or "cpu")
            check_reference(output, computable, opened, workers, report, whole_layers, run)
        for group in few:
            sharder, stacking = group.sharder, stacking_of(output)
            report.failures += check_by_name(
                sharder.store, sharder.source, sharder.scalars, stacking, group.experts
            )
    if "kernel" in chosen:
        from moeconv.checks.kernel import check_kernel

        report.methods.append("kernel")
        check_kernel(output, groups, device, report)
