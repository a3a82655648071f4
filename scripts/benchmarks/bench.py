"""The sources and the commands that the conversion suites share."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import Pool
from pathlib import Path

from numpy.random import default_rng

from moeconv.formats import FORMATS
from moeconv.testing.synthetic import Synthetic
from scripts.benchmarks.measure import (
    MOECONV,
    Command,
    Measured,
    compare,
    evict,
    remove,
    warm,
)

WIDE = Synthetic("nvfp4", experts=16, hidden=7168, intermediate=2048)
NARROW = Synthetic("nvfp4", experts=128, hidden=2816, intermediate=704)
SHAPES = {"wide": WIDE, "narrow": NARROW}


@dataclass(frozen=True)
class Bench:
    folder: Path
    gigabytes: float
    runs: int
    only: str
    workers: list[int]

    @property
    def out(self) -> Path:
        return self.folder / "out"

    def sized(self, model: Synthetic) -> Synthetic:
        """With an even number of layers, enough to reach the size."""
        elements = FORMATS[model.format].part_formats(biased=False).values()
        per_weight = sum(e.dtype.itemsize / math.prod(e.block) for e in elements)
        matrices = 2 if model.model_type == "nemotron_h" else 3
        layer = matrices * model.experts * model.hidden * model.intermediate * per_weight
        return dataclasses.replace(model, layers=2 * math.ceil(self.gigabytes * 1e9 / layer / 2))

    @contextmanager
    def source(self, model: Synthetic, sparse: bool = False) -> Iterator[Path]:
        # Written by other processes: a child's peak memory starts from its parent's.
        path = self.folder / "source"
        with Pool() as pool:
            pool.apply(model.write, (path,), {"sparse": True})
            layers = [(path, n, default_rng(n)) for n in range(0 if sparse else model.layers)]
            pool.starmap(model.write_layer, layers, chunksize=1)
        try:
            yield path
        finally:
            remove(path)

    def shard(self, source: Path, *flags: object, workers: int = 2) -> Command:
        fixed = ("--no-verify", "--workers", workers, "-o", self.out)
        return (*MOECONV, "shard", source, *fixed, *(flags or ("--tp", 4)))

    def beside_copy(
        self, source: Path, commands: dict[str, Command], cold: bool = False
    ) -> dict[str, Measured]:
        copy = ("cp", "-r", "--reflink=never", source, self.out)
        prepare = evict if cold else warm
        return compare({"cp": copy, **commands}, self.out, self.runs, lambda: prepare(self.folder))


def seconds(run: Measured) -> str:
    return f"{run.seconds:.2f} s"


def gigabytes(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f} GB"


def peak(run: Measured) -> str:
    return f"{run.peak_bytes / 1e6:.0f} MB"
