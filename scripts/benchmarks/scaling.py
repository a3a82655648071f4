"""The suites for memory-backed storage, where the processor is the limit: --folder /dev/shm."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from scripts.benchmarks.bench import SHAPES, Bench, gigabytes, peak, seconds
from scripts.benchmarks.measure import (
    MOECONV,
    Command,
    Measured,
    backed_memory,
    compare,
    folder_bytes,
    heading,
    remove,
    row,
)
from tests.server import launch

_COPY = 'mkdir "$2" && find "$1" -type f -print0 | xargs -0 -n1 -P"$3" cp --reflink=never -t "$2"'
_COLUMNS = (
    *("Experts", "Source", "Workers", "Command", "`cp`", "Time", "Ratio"),
    *("Rate", "Peak memory", "Stages"),
)
_PROCESS = 2**27  # bytes of its own, beside what it writes
_STAGE = re.compile(r"(\w+): [\d.]+ .?B in ([\d.]+ s)")


def workers(bench: Bench) -> None:
    """`shard` on 1 worker and up to 16, beside as many `cp` processes."""
    heading(*_COLUMNS)
    for name, source in _sources(bench):
        for count in bench.workers:
            _rows(bench, name, source, count, {"shard": bench.shard(source, workers=count)})


def checks(bench: Bench) -> None:
    """`verify` likewise; and on the most workers its methods, and `shard` with its sample."""
    shards, most = bench.folder / "shards", max(bench.workers)
    heading(*_COLUMNS)
    for name, source in _sources(bench):
        shard = (*MOECONV, "shard", source, "--tp=4", "-o")
        subprocess.run([*shard, shards, "--no-verify"], check=True, capture_output=True)
        for count in bench.workers:
            verify = (*MOECONV, "verify", shards, "--source", source, "--workers", count)
            commands: dict[str, Command] = {"verify": verify}
            if count == most:
                commands["shard"] = (*shard, bench.out)
                for method in ("checksums", "bytes", "reference"):
                    commands[f"verify --method {method}"] = (*verify, "--method", method)
            _rows(bench, name, source, count, commands)
        remove(shards)


def gpu(bench: Bench) -> None:
    """`verify` with the reference on every expert, on a GPU. Needs --here."""
    _on_gpu(bench, "nvfp4", "trtllm", "reference")


def kernel(bench: Bench) -> None:
    """`verify` with the real kernel: CUTLASS, on per-tensor FP8. Needs --here."""
    _on_gpu(bench, "fp8_tensor", "cutlass", "kernel")


def _on_gpu(bench: Bench, format: str, backend: str, method: str) -> None:
    if not launch.gpus():
        sys.exit("This suite needs an NVIDIA GPU, and nvidia-smi lists none.")
    os.environ["FLASHINFER_DISABLE_JIT"] = "1"  # a missing module must not start an hour's build
    shards, most = bench.folder / "shards", max(bench.workers)
    arch = launch.arch() if method == "kernel" else "sm100"
    flags = "--tp=4", f"--backend={backend}", f"--arch={arch}", "--no-verify"
    heading("Experts", "Source", "Workers", "Command", "Time", "Rate", "Peak memory", "Stages")
    for name, source in _sources(bench, format):
        shard = (*MOECONV, "shard", source, *flags, "-o", shards)
        subprocess.run(shard, check=True, capture_output=True)
        options = f"--method {method} --device cuda"
        verify = (*MOECONV, "verify", shards, "--source", source, "--workers", most)
        (run,) = compare({"": (*verify, *options.split())}, bench.out, bench.runs).values()
        size = folder_bytes(source)
        row(name, gigabytes(size), most, f"`verify {options}`", seconds(run), *_details(run, size))
        remove(shards)


def _sources(bench: Bench, format: str = "nvfp4") -> Iterator[tuple[str, Path]]:
    for name, model in SHAPES.items():
        if bench.only in name:
            with bench.source(bench.sized(replace(model, format=format))) as source:
                yield name, source


def _rows(bench: Bench, name: str, source: Path, count: int, commands: dict[str, Command]) -> None:
    copying = {"cp": ("sh", "-c", _COPY, "sh", source, bench.out, count)}
    with backed_memory(bench.folder / "held", folder_bytes(source) * 5 // 4 + count * _PROCESS):
        results = compare(copying | commands, bench.out, bench.runs)
    cp, size = results.pop("cp"), folder_bytes(source)
    for command, run in results.items():
        times = seconds(cp), seconds(run), f"{run.seconds / cp.seconds:.2f}x"
        row(name, gigabytes(size), count, f"`{command}`", *times, *_details(run, size))


def _details(run: Measured, nbytes: int) -> tuple[str, str, str]:
    stages = (" ".join(match.groups()) for match in map(_STAGE.match, run.lines) if match)
    return f"{nbytes / run.seconds / 1e9:.2f} GB/s", peak(run), ", ".join(stages)
