"""The files are as they were written, and hold the tensors that the kernel takes."""

from functools import partial

from moeconv.checkpoint.config import CONFIG, QUANT_CONFIG
from moeconv.checks.report import Failure
from moeconv.errors import CheckFailed
from moeconv.shards.manifest import ORIGIN_HEADERS, rank_folder, rank_of
from moeconv.shards.output import Output
from moeconv.workers import Unit, run_on_threads


def check_checksums(output: Output, workers: int | None = None) -> list[Failure]:
    files = output.manifest.files
    found = {name: output.damage(name, hashed=False) for name in files}
    whole = [name for name, damage in found.items() if not damage]
    units = [Unit(partial(output.damage, name), files[name].bytes) for name in whole]
    found |= zip(whole, run_on_threads("Checksums", units, workers), strict=True)
    return [
        Failure("checksums", damage, rank=rank_of(name)) for name, damage in found.items() if damage
    ]


def check_top_folder(output: Output) -> list[Failure]:
    """An engine reads whatever lies there, listed or not."""
    files = output.manifest.files
    unlisted = [name for name in output.store.names() if name not in files]
    problems = [f"The manifest lists no {n}." for n in (CONFIG, ORIGIN_HEADERS) if n not in files]
    problems += [
        f"{name} is no part of this output, but an engine would read it."
        for name in unlisted
        if name == QUANT_CONFIG or name.endswith(".safetensors")
    ]
    return [Failure("checksums", problem) for problem in problems]


def check_inventory(output: Output) -> list[Failure]:
    """From headers alone. The other methods need this to pass."""
    failures = []
    for rank in output.manifest.present_ranks:
        try:
            extra = set(output.entries(rank_folder(rank)))
            for prefix in output.manifest.layers:
                extra -= {entry.name for entry in output.layer_entries(rank, prefix).values()}
            if extra:
                raise CheckFailed(f"{min(extra)} is no tensor of this target.")
        except CheckFailed as error:
            failures.append(Failure("checksums", str(error), rank=rank))
    return failures
