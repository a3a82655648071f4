"""`merge`: the source checkpoint again, from the shards."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from moeconv.checks.checksums import as_failures, check_inventory
from moeconv.checks.report import Failure, Report
from moeconv.convert.merging import write_merged
from moeconv.convert.shard_store import ShardStore, require_every_rank
from moeconv.errors import Refusal, abbreviate, system_errors
from moeconv.runtime.progress import warn
from moeconv.shards.changes import LossyStep
from moeconv.shards.manifest import ORIGIN_HEADERS
from moeconv.shards.new_checkpoint import require_plain_names
from moeconv.shards.reading import Shards
from moeconv.shards.records import describe_inherited
from moeconv.stores.paths import Location, real_path, user_place


@dataclass(frozen=True)
class Merged:
    path: Path | str  # or a URL in a bucket
    tensors: int
    bytes_written: int
    differing: dict[str, str]  # each tensor that is not the source's, with its transform
    inherited: list[LossyStep]  # what had already changed that source

    def to_json(self) -> dict[str, Any]:
        return {
            "output": str(self.path),
            "tensors": self.tensors,
            "bytes_written": self.bytes_written,
            "exact": not (self.differing or self.inherited),
            "differing": self.differing,
            "inherited": [asdict(step) for step in self.inherited],
        }


@system_errors()
def merge(out: Location, destination: Location, *, workers: int | None = None) -> Merged:
    """Rebuild the source's files, byte for byte wherever no transform changed a value.

    Args:
        out: The shards, with every rank: a folder, a bucket's URL or a Hub id.
        destination: The folder or the bucket's URL to write. If these files are already there,
            they are only compared.
        workers: How many files are written at once; by default, one for each core.
    """
    output, folder = Shards.open(out), user_place(destination)
    require_every_rank(output)
    if isinstance(folder, Path) and real_path(folder).is_relative_to(real_path(output.path)):
        raise Refusal(
            f"{folder} is inside {output.label}, which is only read.",
            "Give another -o.",
            code="bad_option",
        )
    require_plain_names(list(output.source_headers()))
    _require_whole(output, workers)
    source = ShardStore(output, workers)
    written = write_merged(source, folder, workers)
    if differing := dict(sorted(source.changed_tensors().items())):
        steps, names = abbreviate(sorted(set(differing.values()))), abbreviate(list(differing))
        warn([f"{len(differing):,} tensors differ from the source's, after {steps}: {names}."])
    warn(describe_inherited(inherited := output.manifest.inherited))
    return Merged(folder, len(source.tensors), written, differing, inherited)


def _require_whole(output: Shards, workers: int | None) -> None:
    """Only what `merge` reads need be right: files that were added for an engine do no harm."""
    manifest = output.manifest
    report = Report("all", manifest.present_ranks, [], methods=["checksums"])
    report.failures += as_failures(output.check(manifest.files, workers))
    report.failures += check_inventory(output)
    if ORIGIN_HEADERS not in manifest.files:
        report.failures.append(Failure("checksums", f"The manifest lists no {ORIGIN_HEADERS}."))
    report.raise_if_failed()
