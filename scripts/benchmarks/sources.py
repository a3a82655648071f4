"""The suites about a conversion's source: what its guards cost, and shards in its place."""

import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from multiprocessing import Pool
from pathlib import Path

import moeconv
from moeconv.checkpoint.experts.scalars import read_scalars
from moeconv.checkpoint.guards.warnings import source_warnings
from moeconv.checkpoint.model import read_model
from moeconv.checks.source import examine_weights
from moeconv.checks.source_files import edited_files
from moeconv.convert.resume.file_versions import source_versions
from moeconv.stores.digests import file_digests
from moeconv.stores.store import Folder
from scripts.benchmarks.bench import SHAPES, Bench, peak, seconds
from scripts.benchmarks.measure import MOECONV, Command, folder_bytes, heading, row, warm


def guards(bench: Bench) -> None:
    """The guards on a source, timed apart inside one process, beside the conversion."""
    heading("Experts", "Conversion", "Of which guards", "Share", "Digests, one core")
    for name, model in SHAPES.items():
        with bench.source(bench.sized(model)) as source:
            with Pool(1) as pool:  # not here: a child's peak memory starts from its parent's
                runs = [pool.apply(_time_guards, (source, bench.out)) for _ in range(bench.runs)]
            whole, guarding, digests = map(statistics.median, zip(*runs, strict=True))
            rate = f"{folder_bytes(source) / digests / 1e9:.2f} GB/s"
        row(name, f"{whole:.2f} s", f"{guarding:.3f} s", f"{guarding / whole:.1%}", rate)


def _time_guards(source: Path, out: Path) -> tuple[float, float, float]:
    warm(source)
    model = read_model(Folder(source))
    scalars = {prefix: read_scalars(model.store, layer) for prefix, layer in model.layers.items()}

    def guard() -> None:
        source_versions(model), edited_files(model), source_warnings(model)
        examine_weights(model, scalars, set(model.weights.headers), workers=2)
        source_versions(model)

    times = (
        _timed(lambda: moeconv.shard(source, out, tp=4, workers=2, verify=False)),
        _timed(guard),
        _timed(lambda: [file_digests(file) for file in source.glob("*.safetensors")]),
    )
    shutil.rmtree(out)
    return times


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def reshard(bench: Bench) -> None:
    """TP 2 from TP 4's shards, beside TP 2 from the source; and `merge` and `pad`."""
    heading("Experts", "Command", "Time", "Against `cp`", "Peak memory")
    shards, written = bench.folder / "shards", ("--workers=2", "-o", bench.out)
    for name, model in SHAPES.items():
        with bench.source(bench.sized(model)) as source:
            first = (*MOECONV, "shard", source, "--tp=4", "--no-verify", "-o", shards)
            subprocess.run(first, check=True, capture_output=True)
            commands: dict[str, Command] = {
                "shard SRC --tp 2": bench.shard(source, "--tp=2"),
                "shard OUT --tp 2": bench.shard(shards, "--tp=2"),
                "merge": (*MOECONV, "merge", shards, *written),
                "pad --tp 4": (*MOECONV, "pad", source, "--tp=4", *written),
            }
            results = bench.beside_copy(source, commands)
            shutil.rmtree(shards)
        copy = results.pop("cp")
        for command, run in results.items():
            row(name, f"`{command}`", seconds(run), f"{run.seconds / copy.seconds:.2f}x", peak(run))
