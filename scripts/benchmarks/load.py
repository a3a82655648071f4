"""An engine's `load_model` on a GPU: shards beside its other loaders. Prints Markdown tables.

It runs in the active environment, which needs moeconv and the engine. Each load has a process of
its own, and the loaders take turns.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path

from scripts.benchmarks.load_ranks import PROCESSES, Loaded, Ranks
from scripts.benchmarks.measure import CORES, MOECONV, evict, folder_bytes, heading, remove, row
from tests.server import launch

LIBRARIES = ("fastsafetensors", "instanttensor")
# By model. The first is for sm90 and the second for sm100.
BACKENDS = {
    "block FP8": ("deepgemm", "trtllm"),
    "per-tensor FP8": ("cutlass", "trtllm"),
    "gpt-oss": ("cutlass", "trtllm"),
    "wide block FP8": ("deepgemm", "trtllm"),
}
COLUMNS = "Model", "TP", "Loader", "`load_model`", "Range", "Against shards"
MEMORY_COLUMNS = "Files that a rank opens", "Extra GPU memory", "Extra host memory"
_PREFIX = "moeconv-benchmark-"


@dataclass(frozen=True)
class Shards:
    model: str
    tp: int
    source: Path
    path: Path
    command: str

    @property
    def rank_folders(self) -> list[Path]:
        return [self.path / "common", self.path / "rank-0"]

    def command_for(self, loader: str) -> str:
        stock = launch.stock_command(self.command, self.path, self.source)
        commands = {"shards": self.command, "stock": stock}
        return commands.get(loader, f"{stock} --load-format {loader}")


@dataclass(frozen=True)
class Bench:
    engine: str
    models: Path
    disk: Path
    logs: Path
    gigabytes: float
    runs: int
    limit: float
    only: str

    def source(self, model: str) -> Path:
        if not (source := self.models / f"{model} {self.gigabytes:g}".replace(" ", "-")).exists():
            write = sys.executable, "-m", "scripts.benchmarks.load_models"
            remove(unfinished := source.with_name(f"{source.name}-unfinished"))
            subprocess.run([*write, model, unfinished, str(self.gigabytes)], check=True)
            unfinished.rename(source)
        return source

    @contextmanager
    def shards(
        self, model: str, tp: int = 1, backend: str = "", source: Path | None = None
    ) -> Iterator[Shards]:
        source = source or self.source(model)
        out, arch = source.with_name("shards"), launch.arch()
        flags = f"--tp={tp} --backend={backend or BACKENDS[model][arch != 'sm90']} --arch={arch}"
        flags += f" --engine={self.engine} --no-verify --json"
        done = subprocess.run(
            [*MOECONV, "shard", source, "-o", out, *flags.split()], capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        try:
            yield Shards(model, tp, source, out, json.loads(done.stdout)["serve_command"])
        finally:
            remove(out)

    def compare(
        self, shards: Shards, loaders: Sequence[str], before: Callable[[], None] = lambda: None
    ) -> float:
        """Prints a row for each loader, and returns the median time of the shards."""
        loads: dict[str, list[Loaded]] = {loader: [] for loader in loaders}
        failures: dict[str, str] = {}
        turns = [*loaders] * self.runs
        # Starting takes longer than loading, so many start together. None does during a load.
        batch = max(1, 16 // shards.tp)
        while turns := [loader for loader in turns if loader not in failures]:
            with ExitStack() as stack:
                started = [(loader, self._start(shards, loader, stack)) for loader in turns[:batch]]
                for loader, ranks in started:
                    with _noting(failures, loader, ranks, "did not start"):
                        ranks.wait_until_ready()
                for loader, ranks in started:
                    if loader not in failures:
                        before()
                        with _noting(failures, loader, ranks, f"over {self.limit:g} s"):
                            loads[loader].append(ranks.load(self.limit))
                    ranks.stop()
            del turns[:batch]
        if "shards" in failures:
            sys.exit(f"The shards: {failures['shards']}")
        ours = statistics.median(load.seconds for load in loads["shards"])
        for loader, each in loads.items():
            opened = {"shards": shards.rank_folders, "dummy": []}.get(loader, [shards.source])
            if loader in failures:
                row(shards.model, shards.tp, loader, failures[loader], *[""] * 5)
                continue
            row(
                shards.model,
                shards.tp,
                loader,
                *_times([load.seconds for load in each], ours),
                _gigabytes(sum(map(folder_bytes, opened))),
                _gigabytes(max(load.gpu_bytes for load in each)),
                _gigabytes(max(load.host_bytes for load in each)),
            )
        return ours

    def _start(self, shards: Shards, loader: str, stack: ExitStack) -> Ranks:
        name = f"{self.engine} {shards.model} tp{shards.tp} {loader}.log".replace(" ", "-")
        ranks = Ranks(shards.command_for(loader), shards.tp, self.logs / name)
        stack.callback(ranks.stop)
        return ranks


@contextmanager
def _noting(failures: dict[str, str], loader: str, ranks: Ranks, late: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        failures[loader] = late
    except (EOFError, ConnectionError):
        failures[loader] = f"failed: see {ranks.log}"


def _times(seconds: Sequence[float], ours: float) -> tuple[str, str, str]:
    median = statistics.median(seconds)
    return f"{median:.2f} s", f"{min(seconds):.2f} to {max(seconds):.2f}", f"{median / ours:.2f}x"


def _gigabytes(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB"


def memory(bench: Bench) -> None:
    """TP 1, from memory-backed storage."""
    heading(*COLUMNS, *MEMORY_COLUMNS)
    for model in ("block FP8", "per-tensor FP8", "gpt-oss")[: 3 if bench.engine == "vllm" else 1]:
        if bench.only in model:
            # It reads no file, and so shows the engine's own time.
            floor = ["dummy"] if model == "gpt-oss" else []
            with bench.shards(model) as shards:
                bench.compare(shards, ("shards", "stock", *LIBRARIES, *floor))


def tp(bench: Bench) -> None:
    """TP 2 and TP 4. With too few GPUs, the ranks share the first."""
    heading(*COLUMNS, *MEMORY_COLUMNS)
    for size in (2, 4):
        with bench.shards("wide block FP8", size) as shards:
            bench.compare(shards, ("shards", "stock", *LIBRARIES))


def portable(bench: Bench) -> None:
    """Portable shards on Triton, at TP 1, from memory-backed storage."""
    heading(*COLUMNS, *MEMORY_COLUMNS)
    with bench.shards("block FP8", backend="triton") as shards:
        bench.compare(shards, ("shards", "stock"))


def cold(bench: Bench) -> None:
    """TP 1, with nothing in the page cache, beside only reading the rank's files."""
    heading(*COLUMNS, *MEMORY_COLUMNS)
    model = "block FP8"
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX, dir=bench.disk))
        source = shutil.copytree(bench.source(model), Path(folder, "source"))
        shards = stack.enter_context(bench.shards(model, source=source))
        os.sync()
        ours = bench.compare(shards, ("shards", "stock"), lambda: evict(source.parent))
        files = [file for folder in shards.rank_folders for file in folder.iterdir()]
        seconds = []
        for _ in range(bench.runs):
            evict(shards.path)
            start = time.perf_counter()
            with ThreadPoolExecutor(len(files)) as pool:
                list(pool.map(_read, files))
            seconds.append(time.perf_counter() - start)
        row(model, 1, "reading alone", *_times(seconds, ours), *[""] * 3)


def _read(path: Path) -> None:
    buffer = bytearray(2**22)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def rank(bench: Bench) -> None:
    """`moeconv.load_rank` to the GPU, with checksums, from memory-backed storage."""
    heading("Call", "Experts", "Time", "Range", "Rate")
    with bench.shards("block FP8") as shards:
        size = folder_bytes(shards.path / "rank-0")
        for call, at_once in ("`load_rank(...).load()`", True), ("`dict(load_rank(...))`", False):
            seconds = []
            for _ in range(bench.runs):
                with PROCESSES.Pool(1) as pool:
                    seconds.append(pool.apply(_time_load_rank, (shards.path, at_once)))
            rate = f"{size / statistics.median(seconds) / 1e9:.1f} GB/s"
            row(call, _gigabytes(size), *_times(seconds, 1)[:2], rate)


def _time_load_rank(out: Path, at_once: bool) -> float:
    import torch

    from moeconv import load_rank

    torch.zeros(1, device="cuda").item()
    start = time.perf_counter()
    layers = load_rank(out, 0, "cuda")
    loaded = layers.load() if at_once else dict(layers)
    torch.cuda.synchronize()
    assert len(loaded) == len(layers)
    return time.perf_counter() - start


PARTS = {part.__name__: part for part in (memory, tp, portable, cold, rank)}


def main() -> None:
    parser = argparse.ArgumentParser(
        "scripts/benchmark load",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:10}{part.__doc__}" for name, part in PARTS.items()),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="by default, all")
    add("--engine", choices=launch.SMALL, default=launch.installed_engine())
    add("--gigabytes", type=float, default=10, help="of experts, to the nearest layer (10)")
    add("--runs", type=int, default=3, help="of each loader, for the median (3)")
    add("--limit", type=float, default=120, help="seconds after which a load is stopped (120)")
    add("--models", type=Path, help="keep them here, in memory-backed storage, for another run")
    add(
        "--disk", type=Path, default=tempfile.gettempdir(), help="for `cold` (the temporary folder)"
    )
    add("--logs", type=Path, default=".cache/benchmark", help="the engine's (.cache/benchmark)")
    add("--only", default="", help="the models whose name has this, in `memory`")
    options = vars(parser.parse_args())
    parts = options.pop("parts") or PARTS
    if unknown := set(parts) - set(PARTS):
        sys.exit(f"There is no part {min(unknown)}. Choose from {', '.join(PARTS)}.")
    if not options["engine"] or not launch.gpus():
        sys.exit("This needs an NVIDIA GPU, and vLLM or SGLang in the active environment.")
    options["logs"].mkdir(parents=True, exist_ok=True)
    os.environ.update(launch.LOOPBACK)
    # What can be imported without starting CUDA, which a fork would not survive.
    PROCESSES.set_forkserver_preload(
        ["vllm.v1.engine.async_llm" if options["engine"] == "vllm" else "torch"]
    )
    forkserver.ensure_running()  # it imports while the first model is written
    print(f"{options['engine']}, {len(launch.gpus())} x {launch.gpus()[0][0]}, {CORES} cores")
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir="/dev/shm") as folder:
        bench = Bench(**options | {"models": options["models"] or Path(folder)})
        bench.models.mkdir(parents=True, exist_ok=True)
        for name in parts:
            PARTS[name](bench)


if __name__ == "__main__":
    main()
