"""An engine's `load_model` on a GPU: shards beside its other loaders. Prints Markdown tables.

It runs in the active environment, which needs moeconv and the engine. Each load has a process of
its own, and the loaders take turns.
"""

import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from multiprocessing import forkserver
from pathlib import Path

from scripts.benchmarks import options
from scripts.benchmarks.load_ranks import PROCESSES, Loaded, Ranks
from scripts.benchmarks.measure import evict, folder_bytes, heading, remove, row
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
DUMP = "presharded, first start"  # which writes the files that the later ones read
UNASKED = "shards, no known answer"


@dataclass(frozen=True)
class Shards:
    model: str
    tp: int
    source: Path
    path: Path
    command: str
    stock: str

    @property
    def rank_folders(self) -> list[Path]:
        return [self.path / "common", self.path / "rank-0"]

    @property
    def dump(self) -> Path:
        return self.path.with_name("presharded")

    def command_for(self, loader: str) -> str:
        if loader in ("presharded", DUMP):
            # It gathers each file in host memory, and they have 20 GiB by default.
            extra = json.dumps({"presharded_path": str(self.dump), "max_file_bytes": 2**32})
            loader = f"presharded --model-loader-extra-config {shlex.quote(extra)}"
        commands = {"shards": self.command, "stock": self.stock}
        commands[UNASKED] = f"MOECONV_KNOWN_ANSWER=0 {self.command}"
        return commands.get(loader, f"{self.stock} --load-format {loader}")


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
    launch: str
    layers: int | None
    without: list[str]

    def source(self, model: str) -> Path:
        write = sys.executable, "-m", "scripts.benchmarks.load_models", model
        return options.kept(
            self.models / f"{model} {self.gigabytes:g}".replace(" ", "-"),
            lambda folder: subprocess.run([*write, folder, str(self.gigabytes)], check=True),
        )

    @contextmanager
    def shards(self, model: str, tp: int = 1, source: Path | None = None) -> Iterator[Shards]:
        source = source or self.source(model)
        out, arch = source.with_name("shards"), launch.arch()
        flags = f"--tp={tp} --backend={BACKENDS[model][arch != 'sm90']} --arch={arch}"
        flags += f" --engine={self.engine} --no-verify"
        try:
            printed = launch.convert("shard", source, "-o", out, *flags.split())
            yield Shards(
                model, tp, source, out, printed, launch.stock_command(printed, out, source)
            )
        finally:
            remove(out)

    @contextmanager
    def launched(self, model: str, layers: int, flags: str = "") -> Iterator[Shards]:
        """Of a whole model, with the command that `shard --launch` prints."""
        source = options.whole_model(self.models, model, self.layers or layers)
        stock = f"{options.stock_command(self.launch, source)} {flags}"
        with options.sharded(stock, self.models) as (out, command):
            yield Shards(model, 1, source, out, command, stock)

    def run(
        self, shards: Shards, loaders: Sequence[str], before: Callable[[], None] = lambda: None
    ) -> tuple[dict[str, list[Loaded]], dict[str, str]]:
        """Each loader's loads, and what became of those that failed."""
        loads: dict[str, list[Loaded]] = {
            name: [] for name in loaders if name.partition(",")[0] not in self.without
        }
        failures: dict[str, str] = {}
        turns = [*loads] + [loader for loader in loads if loader != DUMP] * (self.runs - 1)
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
                            loads[loader].append(load := ranks.load(self.limit))
                            print(f"{loader}: {load.seconds:.2f} s", file=sys.stderr)
                    ranks.stop()
            del turns[:batch]
        if "shards" in failures:
            sys.exit(f"The shards: {failures['shards']}")
        return loads, failures

    def compare(
        self, shards: Shards, loaders: Sequence[str], before: Callable[[], None] = lambda: None
    ) -> float:
        """Prints a row for each loader, and returns the median time of the shards."""
        loads, failures = self.run(shards, loaders, before)
        ours = statistics.median(load.seconds for load in loads["shards"])
        for loader, each in loads.items():
            folders = {"shards": shards.rank_folders, "presharded": [shards.dump], "dummy": []}
            opened = folders.get(loader, [shards.source])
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

    def log(self, shards: Shards, loader: str) -> Path:
        name = f"{self.engine} {shards.model} tp{shards.tp} {loader}.log"
        return self.logs / name.replace(" ", "-")

    def _start(self, shards: Shards, loader: str, stack: ExitStack) -> Ranks:
        ranks = Ranks(shards.command_for(loader), shards.tp, self.log(shards, loader))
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


def whole(bench: Bench) -> None:
    """All 31 GB of Qwen3-30B-A3B in FP8, with the command that `shard --launch` prints."""
    heading(*COLUMNS, *MEMORY_COLUMNS)
    others = {"vllm": LIBRARIES, "sglang": (DUMP, "presharded")}[bench.engine]
    with bench.launched("qwen3_30b", layers=48) as shards:
        bench.compare(shards, ("shards", "stock", *others))


def memory(bench: Bench) -> None:
    """Kernel-ready shards of three formats, at TP 1, from memory-backed storage."""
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


def fallback(bench: Bench) -> None:
    """Kernel-ready shards on Triton, for which the loader undoes their layout."""
    heading(*COLUMNS, *MEMORY_COLUMNS)
    with bench.shards("block FP8") as shards:
        # The last of a flag counts.
        stock = f"{shards.stock} {options.on_backend(bench.engine, 'triton')}"
        command = launch.with_shards(stock, shards.path)
        bench.compare(replace(shards, command=command, stock=stock), ("shards", "stock"))


def answer(bench: Bench) -> None:
    """The known answer on DeepGEMM, at a large rank's widths. A first run fills its cache."""
    columns = "Known answer", "In the kernel", "Extra GPU memory", "Without it", "Left behind"
    heading("Model", *columns, "`load_model`", "Without it")
    for model in "deepseek_v3_1of8", "deepseek_v3_ep8", "glm5_1of8":
        if bench.only not in model:
            continue
        with bench.launched(model, 1, options.on_backend(bench.engine, "deep_gemm")) as shards:
            (log := bench.log(shards, "shards")).unlink(missing_ok=True)
            loads, failures = bench.run(shards, ("shards", UNASKED))
        logged = [seconds for _, *seconds in options.KNOWN_ANSWER.findall(log.read_text())]
        if failures or len(logged) != bench.runs:
            sys.exit(f"Not every load has the known answer: {failures or log}")
        sides = loads["shards"], loads[UNASKED]
        row(
            model,
            *(f"{statistics.median(map(float, each)):.2f} s" for each in zip(*logged, strict=True)),
            *(_gigabytes(max(load.gpu_bytes for load in side)) for side in sides),
            f"{sides[0][0].kept_bytes - sides[1][0].kept_bytes:,} bytes",
            *(f"{statistics.median(load.seconds for load in side):.2f} s" for side in sides),
        )


def cold(bench: Bench) -> None:
    """TP 1, with nothing in the page cache, beside only reading the rank's files."""
    heading(*COLUMNS, *MEMORY_COLUMNS)
    model = "block FP8"
    with ExitStack() as stack:
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix=options.PREFIX, dir=bench.disk)
        )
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


PARTS = {part.__name__: part for part in (whole, memory, tp, fallback, answer, cold, rank)}


def main() -> None:
    parser = options.parser("load", __doc__, PARTS)
    add = parser.add_argument
    add("--gigabytes", type=float, default=10, help="of experts, but for `whole` (10)")
    add("--limit", type=float, default=300, help="seconds after which a load is stopped (300)")
    add("--without", nargs="+", default=[], metavar="LOADER", help="leave these out")
    add(
        "--disk", type=Path, default=tempfile.gettempdir(), help="for `cold` (the temporary folder)"
    )
    with options.parse(parser, PARTS) as given:
        # What can be imported without starting CUDA, which a fork would not survive.
        PROCESSES.set_forkserver_preload(
            ["vllm.v1.engine.async_llm" if given.engine == "vllm" else "torch"]
        )
        forkserver.ensure_running()  # it imports while the first model is written
        bench = Bench(**{key: value for key, value in vars(given).items() if key != "parts"})
        for name in given.parts:
            PARTS[name](bench)


if __name__ == "__main__":
    main()
