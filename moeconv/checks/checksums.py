"""The files are as they were written, and hold the tensors that the kernel takes."""

from collections.abc import Mapping

from moeconv.checks.report import Failure
from moeconv.errors import CheckFailed
from moeconv.io.writer import FileRecord
from moeconv.shards.manifest import ORIGIN_HEADERS, rank_folder, rank_of
from moeconv.shards.reading import Shards
from moeconv.shards.shared_files import stray, unlisted_files
from moeconv.stores.store import Store


def as_failures(damage: Mapping[str, str]) -> list[Failure]:
    return [Failure("checksums", found, rank=rank_of(name)) for name, found in damage.items()]


def check_unlisted(store: Store, files: Mapping[str, FileRecord]) -> list[Failure]:
    names = unlisted_files(store, files)
    return [Failure("checksums", f"{stray(name)} Move it away.") for name in names]


def check_checksums(output: Shards, workers: int | None) -> list[Failure]:
    files = output.manifest.files
    unlisted = [name for name in (output.config_name, ORIGIN_HEADERS) if name not in files]
    return [
        *as_failures(output.check(files, workers)),
        *(Failure("checksums", f"The manifest lists no {name}.") for name in unlisted),
        *check_unlisted(output.store, files),
    ]


def check_inventory(output: Shards) -> list[Failure]:
    """From headers alone. The other methods need this to pass."""
    failures = []
    for rank in output.manifest.present_ranks:
        try:
            extra = set(output.entries(rank_folder(rank)))
            for prefix in output.manifest.layers:
                extra -= {entry.name for entry in output.layer_entries(rank, prefix).values()}
            if extra:
                raise CheckFailed(
                    f"{min(extra)} is no tensor of this target.", code="damaged_output"
                )
        except CheckFailed as error:
            failures.append(Failure("checksums", str(error), rank=rank))
    return failures
