"""Converting and loading through a slow link to MinIO on loopback. Prints a Markdown table."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil

from moeconv.checkpoint.files.index import INDEX
from moeconv.formats.dtypes import from_float32
from moeconv.io.header import build_header
from moeconv.shards.manifest import rank_of
from moeconv.shards.reading import Shards
from moeconv.shards.shared_files import shared_files
from moeconv.testing.synthetic import Synthetic
from scripts.benchmarks.measure import CORES, MOECONV, folder_bytes, heading, remove, row
from tests.bucket import objects, servers
from tests.bucket.relay import Relay

MODEL = Synthetic("nvfp4", experts=16, hidden=2048, intermediate=1024, layers=40)
# Even its tenth has more layers than are ever on their way at once.
DEEP = Synthetic("nvfp4", experts=8, hidden=2048, intermediate=512, layers=120)
RANKS, NODE = 8, (0, 1)  # one node of four
VOCABULARY = 22_116  # its embedding is 4% of MODEL's experts
CLIENT = (sys.executable, "-m", "scripts.benchmarks.bucket_clients")


@dataclass(frozen=True)
class Measured:
    seconds: float
    fetched: int
    memory: tuple[int, ...] = ()  # of all its processes, over time
    scratch: int = 0


def write_source(folder: Path, model: Synthetic, vocabulary: int) -> Path:
    """With an embedding, so that there is a common/ to speak of."""
    model.write(folder)
    shape = (vocabulary, model.hidden)
    values = from_float32(np.random.default_rng(0).standard_normal(shape, np.float32), "BF16")
    name, file = "model.embed_tokens.weight", "model-embedding.safetensors"
    (folder / file).write_bytes(build_header({name: ("BF16", shape)}) + values.tobytes())
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][name] = file
    (folder / INDEX).write_text(json.dumps(index))
    return folder


@dataclass(frozen=True)
class Link:
    server: servers.Server
    relay: Relay
    folder: Path
    workers: int

    def upload(self, model: Synthetic, vocabulary: int = 1024) -> tuple[str, int]:
        size = folder_bytes(folder := write_source(self.folder / "source", model, vocabulary))
        url = objects.upload(folder, self.server.new_prefix())
        remove(folder)
        return url, size

    def shard(self, source: str, out: str) -> Measured:
        flags = f"--ep={RANKS}", "--no-verify", f"--workers={self.workers}"
        return self.run(*MOECONV, "shard", source, "-o", out, *flags)

    def start(self, *command: object, **pipes: object) -> subprocess.Popen:
        env = os.environ | self.server.environment(self.relay) | {"TMPDIR": str(self.folder)}
        env["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
        return subprocess.Popen(list(map(str, command)), env=env, text=True, **pipes)

    def run(self, *command: object) -> Measured:
        """A whole process."""
        self.relay.requests.clear()
        start, memory, scratch = time.perf_counter(), [], 0
        process = self.start(*command, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):  # one has just ended, or deleted a file
                tree = [root := psutil.Process(process.pid), *root.children(recursive=True)]
                memory.append(sum(each.memory_info().rss for each in tree))
                blocks = sum(path.stat().st_blocks for path in self.folder.rglob("*"))
                scratch = max(scratch, 512 * blocks)
            time.sleep(0.1)
        if process.returncode:
            sys.exit(f"Failed: {process.args!r}")
        return Measured(time.perf_counter() - start, self.relay.fetched(), (*memory,), scratch)

    def load(self, *commands: tuple) -> Measured:
        """A node's processes, from when all have made their imports until all have loaded."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes = [self.start(*CLIENT, *command, **pipes) for command in commands]

        def wait_for(word: str) -> None:
            if not all(f"{word}\n" in iter(each.stdout.readline, "") for each in processes):
                sys.exit(f"Failed: {commands!r}")

        wait_for("ready")
        self.relay.requests.clear()
        start = time.perf_counter()
        for process in processes:
            process.stdin.close()
        wait_for("loaded")
        measured = Measured(time.perf_counter() - start, self.relay.fetched())
        for process in processes:
            process.wait()
        return measured


def compare(figure: str, a: float, b: float, beside: str, unit: str, must: str) -> None:
    scale = 1e6 if unit == "MB" else 1
    ratio = f"{b / a:.2f}x faster" if must.endswith("faster") else f"{a / b:.2f}x"
    row(figure, f"{a / scale:.1f} {unit}", f"{b / scale:.1f} {unit}, {beside}", ratio, must)


def speed(link: Link) -> None:
    source, size = link.upload(MODEL, VOCABULARY)
    ours = link.shard(source, out := link.server.new_prefix())
    copy = link.run(*CLIENT, "copy", source, link.server.new_prefix())
    node = link.load(*(("rank", out, rank) for rank in NODE))
    streamer = link.load(("streamer", source))

    manifest = Shards.open(out).manifest
    names = [*shared_files(manifest), *(n for n in manifest.files if rank_of(n) in NODE)]
    own = sum(manifest.files[name].bytes for name in names)
    least = own / link.relay.rate
    compare("Bytes that a node fetches", node.fetched, own, "its files", "MB", "1.05x")
    compare("A node's load", node.seconds, least, "the link's own time", "s", "1.2x")
    compare("One node of four", node.seconds, streamer.seconds, "Run:ai", "s", "2.5x faster")
    compare("Bucket to bucket", ours.seconds, copy.seconds, "a parallel copy", "s", "1.3x")
    compare("Bytes that `shard` fetches", ours.fetched, size, "the source", "MB", "once")


def growth(link: Link) -> None:
    models = replace(DEEP, layers=DEEP.layers // 10), DEEP
    few, many = (link.shard(link.upload(m)[0], link.server.new_prefix()) for m in models)
    compare("Memory", max(many.memory), max(few.memory), "a tenth of the layers", "MB", "flat")
    # The short run ends before the allocator has settled, and has fewer headers to hold.
    _, second, _, last = map(max, np.array_split(many.memory, 4))
    compare("Memory in the last quarter", last, second, "the second", "MB", "flat")
    compare("Scratch", many.scratch, few.scratch, "a tenth of the layers", "MB", "flat")


PARTS = {"speed": speed, "growth": growth}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark bucket", description=__doc__)
    add = parser.add_argument
    add("--only", choices=PARTS, help="one half of the table")
    add("--rate", type=float, default=20, help="MB/s each way, which the cores must outrun (20)")
    add("--delay", type=float, default=30, help="ms added to each request (30)")
    add("--workers", type=int, default=2, help="of `shard` (2)")
    add("--folder", type=Path, help="where to write, with 11 GB free (the temporary folder)")
    given = parser.parse_args()
    servers.close_environment()
    with (
        tempfile.TemporaryDirectory(prefix="moeconv-benchmark-", dir=given.folder) as folder,
        servers.minio(given.folder) as server,
        Relay(server.port) as relay,
    ):
        os.environ.update(server.environment())
        relay.rate, relay.delay = given.rate * 1e6, given.delay / 1e3
        print(f"{given.rate:g} MB/s, {given.delay:g} ms a request, {CORES} cores, no real cloud")
        heading("Figure", "moeconv", "Beside", "Ratio", "Must")
        for name in [given.only] if given.only else PARTS:
            PARTS[name](Link(server, relay, Path(folder), given.workers))


if __name__ == "__main__":
    main()
