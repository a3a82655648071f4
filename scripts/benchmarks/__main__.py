"""Speed and memory beside `cp -r`, as whole processes. Prints Markdown tables."""

import argparse
import dataclasses
import subprocess
import sys
import tempfile
from pathlib import Path

from moeconv.checkpoint.files.index import INDEX
from moeconv.formats import FORMATS
from moeconv.runtime.workers import worker_count
from moeconv.targets import TARGETS
from moeconv.testing.synthetic import Synthetic
from scripts.benchmarks.bench import SHAPES, WIDE, Bench, gigabytes, peak, seconds
from scripts.benchmarks.measure import (
    MOECONV,
    compare,
    folder_bytes,
    heading,
    row,
    warm,
)
from scripts.benchmarks.scaling import checks, gpu, kernel, workers
from scripts.benchmarks.sources import guards, reshard

DEEPSEEK_R1 = Synthetic("nvfp4", 256, 7168, 2048, layers=58, model_type="deepseek_v3")
KIMI_K3 = Synthetic(
    "nvfp4",
    896,
    3584,
    3072,
    layers=92,
    model_type="kimi_k3",
    block="language_model.model.layers.{}.block_sparse_moe",
)
GPT_OSS = Synthetic("mxfp4", 16, 2880, 2880, model_type="gpt_oss")
LLAMA4 = Synthetic("nvfp4", 2, 5120, 8192, model_type="llama4")
ENGINE_PYTHON = ".venv-engines/bin/python"


def main_job(bench: Bench) -> None:
    """NVFP4 to trtllm at TP 4."""
    heading("Experts", "Source", "Written", "`cp`", "`shard`", "Ratio", "Peak memory")
    for name, model in SHAPES.items():
        with bench.source(bench.sized(model)) as source:
            copy, ours = bench.beside_copy(source, {"shard": bench.shard(source)}).values()
        sizes = gigabytes(copy.written_bytes), gigabytes(ours.written_bytes)
        row(
            name,
            *sizes,
            seconds(copy),
            seconds(ours),
            f"{ours.seconds / copy.seconds:.2f}x",
            peak(ours),
        )


def targets(bench: Bench) -> None:
    """Every other target and dialect, at TP 4."""
    heading(
        "Source", "Target", "Written", "`cp`", "`shard`", "Ratio per byte written", "Peak memory"
    )
    models = {format: dataclasses.replace(WIDE, format=format, experts=8) for format in FORMATS}
    models |= {
        "gpt-oss mxfp4": GPT_OSS,
        "Llama 4 nvfp4": LLAMA4,
        "Llama 4 fp8_tensor": dataclasses.replace(LLAMA4, format="fp8_tensor"),
        "Nemotron-H nvfp4": Synthetic("nvfp4", 32, 2688, 1856, model_type="nemotron_h"),
        "nvfp4, untied": dataclasses.replace(models["nvfp4"], up_gain=1.5),
        "fp8_tensor, untied": dataclasses.replace(models["fp8_tensor"], up_gain=1.5),
    }
    for name, model in models.items():
        chosen = [target for target in TARGETS if target.format.name == model.format]
        if name not in FORMATS:  # a dialect needs one target; untied scales, the one that merges
            chosen = [
                t for t in chosen if t.backend == ("trtllm" if model.up_gain == 1 else "cutlass")
            ]
        if bench.only not in name:
            continue
        with bench.source(bench.sized(model)) as source:
            commands = {
                t.name: bench.shard(
                    source,
                    "--tp=4",
                    "--allow-lossy",
                    f"--backend={t.backend}",
                    f"--arch={t.archs[0]}",
                    *(f"--engine={engine}" for engine in t.engines[:1]),
                )
                for t in chosen
            }
            results = bench.beside_copy(source, commands)
        copy = results.pop("cp")
        for target, ours in results.items():
            ratio = ours.seconds / ours.written_bytes / (copy.seconds / copy.written_bytes)
            row(
                name,
                target,
                gigabytes(ours.written_bytes),
                seconds(copy),
                seconds(ours),
                f"{ratio:.2f}x",
                peak(ours),
            )


def cold(bench: Bench) -> None:
    """The main job with nothing in the page cache. Give it --gigabytes 30."""
    heading("Source", "`cp`", "`shard`", "Ratio", "Peak memory", "Read from disk")
    with bench.source(bench.sized(WIDE)) as source:
        copy, ours = bench.beside_copy(source, {"shard": bench.shard(source)}, cold=True).values()
    read = f"{ours.disk_read_bytes / copy.written_bytes:.3f}x the source"
    row(
        gigabytes(copy.written_bytes),
        seconds(copy),
        seconds(ours),
        f"{ours.seconds / copy.seconds:.2f}x",
        peak(ours),
        read,
    )


def plan(bench: Bench) -> None:
    """`plan` on DeepSeek-R1 and Kimi-K3 in NVFP4, in sparse files."""
    heading("Model", "Expert tensors", "Index", "Command", "Time", "CPU time", "Peak memory")
    for name, model in (("DeepSeek-R1", DEEPSEEK_R1), ("Kimi-K3", KIMI_K3)):
        with bench.source(model, sparse=True) as source:
            commands = {
                "plan": (*MOECONV, "plan", source),
                "plan --tp 8": (*MOECONV, "plan", source, "--tp=8"),
            }
            tensors = f"{12 * model.experts * model.layers:,}"
            index = f"{(source / INDEX).stat().st_size / 1e6:.0f} MB"
            for command, run in compare(commands, bench.out, bench.runs).items():
                cpu = f"{run.cpu_seconds:.2f} s"
                row(name, tensors, index, f"`{command}`", seconds(run), cpu, peak(run))


def vllm(bench: Bench) -> None:
    """The main job beside vLLM's own load, shuffle and save. Run scripts/test-engines first."""
    heading("Experts", "Source", "`shard`", "vLLM", "Of which after imports", "vLLM's peak memory")
    stock = (ENGINE_PYTHON, "-m", "tests.engines.stock_conversion")
    for name, model in SHAPES.items():
        with bench.source(bench.sized(model)) as source:
            subprocess.run([*stock, "complete", source], check=True)
            commands = {
                "shard": bench.shard(source),
                "vllm": (*stock, "convert", source, bench.out, 4),
            }
            ours, theirs = compare(
                commands, bench.out, bench.runs, lambda: warm(bench.folder)
            ).values()
            size, after_imports = (
                gigabytes(folder_bytes(source)),
                f"{float(theirs.lines[-1]):.2f} s",
            )
        row(name, size, seconds(ours), seconds(theirs), after_imports, peak(theirs))


_NAMED = targets, cold, guards, reshard, plan, vllm, workers, checks, gpu, kernel
SUITES = {"main": main_job} | {suite.__name__: suite for suite in _NAMED}


def main() -> None:
    epilog = "suites:\n" + "\n".join(f"  {name:9}{suite.__doc__}" for name, suite in SUITES.items())
    epilog += "\n  load     An engine's load on a GPU. It runs alone, and has its own --help."
    epilog += "\n  bucket   Converting and loading through a slow link. Likewise."
    parser = argparse.ArgumentParser(
        "scripts/benchmark",
        description=__doc__,
        epilog=epilog,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="by default, main and plan")
    parser.add_argument("--gigabytes", type=float, default=3, help="the least size of a source (3)")
    parser.add_argument("--runs", type=int, default=7, help="of each command, for the median (7)")
    parser.add_argument("--folder", type=Path, help="where to write (the temporary folder)")
    parser.add_argument(
        "--only",
        default="",
        help="the sources whose name has this, in `targets` and from `workers` to `kernel`",
    )
    parser.add_argument(
        "--workers",
        type=lambda text: [int(count) for count in text.split(",")],
        default=[count for count in (1, 2, 4, 8, 16) if count <= worker_count()],
        help="the counts to try in `workers` and `checks` (1,2,4,8,16, up to the cores)",
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        sys.exit(f"There is no suite {min(unknown)}. Choose from {', '.join(SUITES)}.")
    with tempfile.TemporaryDirectory(prefix="moeconv-benchmark-", dir=options.folder) as folder:
        for name in options.suites or ("main", "plan"):
            settings = options.gigabytes, options.runs, options.only, options.workers
            SUITES[name](Bench(Path(folder), *settings))


if __name__ == "__main__":
    main()
