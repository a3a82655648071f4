"""`verify`, and the sampled check that ends `shard`."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext

from moeconv.checks.checksums import check_checksums, check_inventory
from moeconv.checks.configs import check_configs
from moeconv.checks.padded import verify_padded
from moeconv.checks.report import Failure, Report
from moeconv.checks.source import ITSELF, NEEDS_SOURCE, open_recorded_source
from moeconv.checks.values import check_values, reference_workers
from moeconv.convert.shard_store import source_shards
from moeconv.errors import (
    CheckFailed,
    Refusal,
    Unavailable,
    allowed_codes,
    system_errors,
)
from moeconv.shards.bucket_output import BucketOutput, identity_of
from moeconv.shards.manifest import EDITED, MANIFEST, Manifest
from moeconv.shards.origin import read_source
from moeconv.shards.partial import with_records
from moeconv.shards.reading import Shards
from moeconv.shards.records import PAD_RECORD
from moeconv.shards.workspace import claim
from moeconv.stores.open import open_store
from moeconv.stores.paths import Location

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
    ranks: str | int | Iterable[int] | None = None,
    allow: Iterable[str] = (),
) -> Report:
    """Check every layer, rank and expert. A failure raises `CheckFailed`, with a `report`.

    Args:
        out: Shards, in any store; or the checkpoint that `pad` wrote.
        source: What it was made of. Without it, only checksums are checked.
        revision: Of a Hub id; by default, the commit that was converted.
        kernel: Also run the real kernel, which needs a GPU of the shards' architecture.
        device: Where to compute: "cpu", "cuda" or "cuda:N".
        methods: Only these of "checksums", "bytes", "reference" and "kernel". By default the
            reference runs on a sample, as "bytes" covers the rest; named here, it runs on all.
        workers: How many layers are checked at once; by default, one for each core.
        record: Note a pass in the manifest.
        ranks: Only these, as a node's share. By default, all that the output holds.
        allow: As for `shard`. What the output records as allowed is let through again.
    """
    asked = {*(methods or ()), "kernel"} if kernel else set(methods or ())
    allow = allowed_codes(allow)
    if unknown := sorted(asked - set(METHODS)):
        raise Refusal(
            f"{unknown[0]!r} is no method.", f"Choose from {', '.join(METHODS)}.", code="bad_option"
        )
    chosen = asked | set(() if methods else METHODS[:3] if source is not None else METHODS[:1])
    store = open_store(out)
    if (
        (store.path or store.streamed)
        and store.size(PAD_RECORD) is not None
        and store.size(MANIFEST) is None
    ):
        if asked - set(METHODS[:2]) or device or record or ranks is not None:
            raise Refusal(
                f"{store.label} is a padded checkpoint: only `checksums` and `bytes` apply.",
                "Give no other --method, and no --kernel, --device, --ranks or --record.",
                code="bad_option",
            )
        return verify_padded(store, source, revision, chosen, workers, allow)

    if record and not (store.path or store.streamed):
        raise Refusal(
            f"--record is for a folder or a bucket, and {store.label} is neither.",
            "Leave it out.",
            code="bad_option",
        )
    whole = Shards.read(store, even_if_edited=True)
    if ranks is None:
        whole.require_no_other_ranks()
    output = whole if ranks is None else whole.share(ranks, CheckFailed)
    manifest = output.manifest
    report = Report("all", manifest.present_ranks, whole.manifest.absent_ranks)
    if manifest.edited:
        report.methods, report.failures = ["checksums"], [Failure("checksums", str(EDITED))]
        report.raise_if_failed()
    if "kernel" in chosen:
        from moeconv.checks.kernel import unavailable_reason

        if reason := unavailable_reason(manifest, device, may_compile=True):
            raise Unavailable(reason, code="missing_dependency")
    if source is None and (chosen != {"checksums"} or device):
        raise Refusal(NEEDS_SOURCE, code="bad_option")
    on_all = "reference" in asked
    with reference_workers(output, device, workers) if on_all else nullcontext() as full_reference:
        if "reference" in chosen and (device or on_all):  # refused, or opened, before a long wait
            from moeconv.formats.decode import open_device

            open_device(device or "cpu")

        if "checksums" in chosen:
            report.methods.append("checksums")
            report.failures += check_checksums(output, workers) or check_configs(output)
        elif "bytes" in chosen:
            report.failures += check_configs(output)
        if misshapen := check_inventory(output):
            damaged = {failure.rank for failure in report.failures}  # their headers say no more
            report.failures += [failure for failure in misshapen if failure.rank not in damaged]
        elif source is not None and chosen != {"checksums"}:
            origin = open_recorded_source(
                source, revision, manifest.source.id, manifest.source.commit
            )
            if (shards := source_shards(origin)) and shards.manifest.files == whole.manifest.files:
                raise Refusal.of(ITSELF)
            output.fetch(manifest.files)
            model, allow = read_source(origin, output), allow | set(manifest.allowed)
            check_values(output, model, chosen, device, workers, report, full_reference, allow)
    report.raise_if_failed()
    if record:
        _record(whole, report)
    return report


def _record(output: Shards, report: Report) -> None:
    recorded = with_records(output.manifest, report.records())
    if output.store.streamed:
        bucket = BucketOutput(output.label, identity_of(recorded))
        _require_unchanged(output, bucket.held)
        bucket.begin(recorded.files)
        bucket.finish(recorded, memo=None, earlier=output.manifest)
        return
    with claim(output.path) as workspace:
        _require_unchanged(output, Shards.open(output.path).manifest)
        workspace.write_manifest(recorded)


def _require_unchanged(output: Shards, now: Manifest | None) -> None:
    if now != output.manifest:
        raise Refusal(
            f"{output.label} changed while it was being verified.",
            "Verify it again.",
            code="output_locked",
        )
