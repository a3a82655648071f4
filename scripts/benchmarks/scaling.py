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
    backed_memory,
    compare,
    folder_bytes,
    heading,
    remove,
    row,
)
from tests.server import launch

_COPY = 'mkdir "$2" && find "$1" -type f -print0 | xargs -0 -n1 -P"$3" cp --reflink=never -t "$2"'
_COLUMNS = "Experts", "Source", "Workers", "Command", "`cp`", "Time", "Ratio", "Rate", "Peak memory"
_PROCESS = 2**27  # bytes of its own, beside what it writes
_STAGE = re.compile(r"(\w+): [\d.]+ .?B in ([\d.]+ s)")


def workers(bench: Bench) -> None:
    """`shard` on 1 worker and up to 16, beside as many `cp` processes."""
    for name, source in _sources(bench):
        for count in bench.workers:
            _rows(bench, name, source, count, {"shard": bench.shard(source, workers=count)})


def checks(bench: Bench) -> None:
    """`verify` likewise; and on the most workers its methods, and `shard` with its sample."""
    shards, most = bench.folder / "shards", max(bench.workers)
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
    for name, source in _sources(bench, format):
        shard = (*MOECONV, "shard", source, *flags, "-o", shards)
        subprocess.run(shard, check=True, capture_output=True)
        options = f"--method {method} --device cuda"
        verify = (*MOECONV, "verify", shards, "--source", source, "--workers", most)
        _rows(bench, name, source, most, {f"verify {options}": (*verify, *options.split())})
        remove(shards)


def _sources(bench: Bench, format: str = "nvfp4") -> Iterator[tuple[str, Path]]:
    heading(*_COLUMNS, "Stages")
    for name, model in SHAPES.items():
        if bench.only in name:
            with bench.source(bench.sized(replace(model, format=format))) as source:
                yield name, source


def _rows(bench: Bench, name: str, source: Path, count: int, commands: dict[str, Command]) -> None:
    copying = {"cp": ("sh", "-c", _COPY, "sh", source, bench.out, count)}
    with backed_memory(bench.folder / "held", folder_bytes(source) * 5 // 4 + count * _PROCESS):
        results = compare(copying | commands, bench.out, bench.runs, lambda: None)
    cp = results.pop("cp")
    for command, run in results.items():
        ratio, rate = run.seconds / cp.seconds, cp.written_bytes / run.seconds / 1e9
        size, times = gigabytes(cp.written_bytes), (seconds(cp), seconds(run))
        row(
            name,
            size,
            count,
            f"`{command}`",
            *times,
            f"{ratio:.2f}x",
            f"{rate:.2f} GB/s",
            peak(run),
            ", ".join(" ".join(m.groups()) for m in map(_STAGE.match, run.lines) if m),
        )
