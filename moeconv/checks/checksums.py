"""The files are as they were written, and hold the tensors that the kernel takes."""

from collections.abc import Mapping
from functools import partial

from moeconv.checks.report import Failure
from moeconv.errors import CheckFailed
from moeconv.io.writer import FileRecord, damage
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.shards.manifest import ORIGIN_HEADERS, rank_folder, rank_of
from moeconv.shards.reading import Shards
from moeconv.shards.shared_files import unlisted_files
from moeconv.stores.store import Folder


def check_checksums(
    store: Folder, files: Mapping[str, FileRecord], workers: int | None
) -> list[Failure]:
    found = {name: damage(store, name, record, hashed=False) for name, record in files.items()}
    whole = [name for name, problem in found.items() if not problem]
    units = [Unit(partial(damage, store, name, files[name]), files[name].bytes) for name in whole]
    found |= zip(whole, run_on_threads("Checksums", units, workers), strict=True)
    return [
        Failure("checksums", problem, rank=rank_of(name))
        for name, problem in found.items()
        if problem
    ]


def check_unlisted(store: Folder, files: Mapping[str, FileRecord]) -> list[Failure]:
    return [
        Failure(
            "checksums",
            f"{name} is no part of this output, but an engine would read it. Move it away.",
        )
        for name in unlisted_files(store, files)
    ]


def check_files(output: Shards, workers: int | None) -> list[Failure]:
    files = output.manifest.files
    unlisted = [name for name in (output.config_name, ORIGIN_HEADERS) if name not in files]
    return [
        *check_checksums(output.store, files, workers),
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
