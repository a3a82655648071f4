"""`verify`, and the sampled check that ends `shard`."""

import dataclasses
from collections.abc import Sequence

from moeconv.checkpoint.model import Location, Model, is_hub_id, read_model
from moeconv.checks.bytes import copied_units, expert_units, other_small_files
from moeconv.checks.checksums import check_checksums, check_inventory, check_top_folder
from moeconv.checks.report import Failure, Report
from moeconv.checks.subject import Group, cuts_for, every_expert, sample
from moeconv.cutting import LayerCut
from moeconv.errors import Refusal, Unavailable, some, system_errors
from moeconv.processes import run_in_parallel
from moeconv.progress import warn
from moeconv.shards.output import Output
from moeconv.shards.workspace import claim
from moeconv.sources import open_store

METHODS = ("checksums", "bytes", "reference", "kernel")


@system_errors()
def verify(
    out: Location,
    source: Location | None = None,
    *,
    revision: str | None = None,
    kernel: bool = False,
    device: str | None = None,
    methods: Sequence[str] | None = None,
    workers: int | None = None,
    record: bool = False,
) -> Report:
    """Check every layer, rank and expert of an output.

    With no `source`, only the checksums are checked. `record` notes a pass in the manifest.
    A failure raises `CheckFailed`, whose `report` has the details.
    """
    output = Output.open(out)
    manifest = output.manifest
    chosen = {
        *(methods or (METHODS[:3] if source is not None else METHODS[:1])),
        *(["kernel"] * kernel),
    }
    if unknown := sorted(chosen - set(METHODS)):
        raise Refusal(f"{unknown[0]!r} is no method. Choose from {', '.join(METHODS)}.")
    if "kernel" in chosen:
        from moeconv.checks.kernel import obstacle

        if lack := obstacle(manifest, device, may_compile=True):
            raise Unavailable(lack)
    if source is None and (chosen != {"checksums"} or device):
        raise Refusal("That check compares the shards with their source. Add --source.")
    if "reference" in chosen:
        from moeconv.values import open_device

        open_device(device or "cpu")

    report = Report("all", manifest.present_ranks, manifest.absent_ranks)
    if "checksums" in chosen:
        report.methods.append("checksums")
        report.failures += check_checksums(output, workers) + check_top_folder(output)
    if misshapen := check_inventory(output):
        report.failures += misshapen
    elif source is not None and chosen != {"checksums"}:
        if revision is None and is_hub_id(source) and source == manifest.source.id:
            revision = manifest.source.commit
        model = read_model(open_store(source, revision))
        groups = every_expert(cuts_for(output, model), report.ranks)
        model.store.fetch(files_needed(model, groups))
        if "bytes" in chosen:
            report.methods.append("bytes")
            report.failures += compare_bytes(output, groups, model, workers)
            if other := other_small_files(output, model):
                warn(
                    [f"These files of the source are not those that were converted: {some(other)}."]
                )
        _run(output, groups, chosen, device, workers, report)
    report.raise_if_failed()
    if record:
        _record(output, report)
    return report


def check_sample(
    output: Output, cuts: dict[str, LayerCut], ranks: list[int], workers: int | None
) -> Report:
    """A few experts on each rank, by the real kernel too if it can run without a long compile."""
    from moeconv.checks.kernel import obstacle

    report = Report("sample", ranks, output.manifest.absent_ranks, methods=["bytes"])
    groups = sample(output, cuts, ranks)
    report.failures += compare_bytes(output, groups, None, workers)
    ready = obstacle(output.manifest, None, may_compile=False) is None
    _run(output, groups, {"reference", *(["kernel"] * ready)}, None, workers, report)
    return report


def compare_bytes(
    output: Output, groups: list[Group], model: Model | None, workers: int | None
) -> list[Failure]:
    """These experts; and, given the model, every tensor that was only copied."""
    units = (copied_units(output, model) if model else []) + expert_units(output, groups)
    return [failure for found in run_in_parallel("Bytes", units, workers) for failure in found]


def files_needed(model: Model, groups: list[Group]) -> set[str]:
    """The source's files that hold these experts, or anything that every rank has."""
    files = {entry.file for entry in model.common}
    for group in groups:
        for series in group.cut.source.series:
            if series.kind in ("codes", "scales", "bias"):
                files |= {series.locate(expert)[0].file for expert in group.experts}
    return files


def _run(
    output: Output,
    groups: list[Group],
    chosen: set[str],
    device: str | None,
    workers: int | None,
    report: Report,
) -> None:
    """The methods that compute, and so import torch."""
    if "reference" in chosen:
        from moeconv.checks.reference import check_reference
        from moeconv.values import open_device

        report.methods.append("reference")
        check_reference(output, groups, open_device(device or "cpu"), workers, report)
    if "kernel" in chosen:
        from moeconv.checks.kernel import check_kernel

        report.methods.append("kernel")
        check_kernel(output, groups, device, report)


def _record(output: Output, report: Report) -> None:
    with claim(output.path) as workspace:
        if Output.open(output.path).manifest != output.manifest:
            raise Refusal(f"{output.path} changed while it was being verified. Verify it again.")
        kept = [v for v in output.manifest.verification if v.method not in report.methods]
        manifest = dataclasses.replace(output.manifest, verification=kept + report.records())
        workspace.write_manifest(manifest)
