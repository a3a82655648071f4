"""`merge`: the source checkpoint again, from the shards."""

from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from moeconv.checks.checksums import check_checksums, check_inventory
from moeconv.checks.report import Failure, Report
from moeconv.convert.shard_store import ShardStore, require_every_rank
from moeconv.convert.write import write_checkpoint
from moeconv.errors import CheckFailed, Refusal, abbreviate, system_errors
from moeconv.io.space import require_space
from moeconv.runtime.progress import warn
from moeconv.shards.changes import LossyStep
from moeconv.shards.manifest import ORIGIN_HEADERS
from moeconv.shards.new_checkpoint import clear_unfinished, new_checkpoint, require_plain_names
from moeconv.shards.output_dir import OutputDir
from moeconv.shards.reading import Shards
from moeconv.shards.records import describe_inherited
from moeconv.stores.paths import Location, real_path, user_path
from moeconv.stores.store import FileDiffers, Folder, file_holds


@dataclass(frozen=True)
class Merged:
    path: Path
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
        out: The shards, with every rank.
        destination: The folder to write. If it already holds these files, they are only compared.
        workers: How many files are written at once; by default, one for each core.
    """
    output, folder = Shards.open(out), user_path(destination)
    require_every_rank(output)
    if real_path(folder).is_relative_to(real_path(output.path)):
        raise Refusal(
            f"{folder} is inside {output.path}, which is only read.",
            "Give another -o.",
            code="bad_option",
        )
    require_plain_names(list(output.source_headers()))
    _require_whole(output, workers)
    source = ShardStore(output, workers)
    sizes = {name: source.size(name) or 0 for name in (*source.small_files, *source.headers)}
    require_plain_names(list(sizes))
    clear_unfinished(folder)
    if _is_begun(folder, source.headers):
        written = 0
        _compare(source, sizes, folder, workers)
    else:
        with new_checkpoint(folder, list(sizes)) as output_dir:
            require_space(folder, written := sum(sizes.values()))
            write_checkpoint(source, output_dir, "Merging", workers)
    if differing := dict(sorted(source.changed_tensors().items())):
        steps, names = abbreviate(sorted(set(differing.values()))), abbreviate(list(differing))
        warn([f"{len(differing):,} tensors differ from the source's, after {steps}: {names}."])
    warn(describe_inherited(inherited := output.manifest.inherited))
    return Merged(folder, len(source.tensors), written, differing, inherited)


def _is_begun(folder: Path, headers: dict[str, bytes]) -> bool:
    """Whether the folder holds any of these weight files, by its header."""
    return any(
        Folder(folder).size(file) and file_holds(folder / file, 0, np.frombuffer(header, np.uint8))
        for file, header in headers.items()
    )


def _compare(source: ShardStore, sizes: dict[str, int], folder: Path, workers: int | None) -> None:
    try:
        if others := [name for name, size in sizes.items() if Folder(folder).size(name) != size]:
            raise FileDiffers(folder / others[0])
        with TemporaryDirectory() as work:  # the folder may be read-only
            comparer = OutputDir(folder, Path(work), comparing=True)
            write_checkpoint(source, comparer, "Comparing", workers)
    except FileDiffers as error:
        raise CheckFailed(
            f"{error.path} is not what these shards give: it is missing, damaged, or another "
            "model's.",
            "Give -o a new or empty folder.",
            code="other_conversion",
        ) from None


def _require_whole(output: Shards, workers: int | None) -> None:
    """Only what `merge` reads need be right: files that were added for an engine do no harm."""
    manifest = output.manifest
    report = Report("all", manifest.present_ranks, [], methods=["checksums"])
    report.failures += check_checksums(output.store, manifest.files, workers)
    report.failures += check_inventory(output)
    if ORIGIN_HEADERS not in manifest.files:
        report.failures.append(Failure("checksums", f"The manifest lists no {ORIGIN_HEADERS}."))
    report.raise_if_failed()
