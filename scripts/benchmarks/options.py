"""The options that the benchmarks of an engine share."""

import argparse
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from scripts.benchmarks.measure import CORES, remove
from tests.server import launch

PREFIX = "moeconv-benchmark-"
# In a rank's log: the kernel, the check's seconds, and those of them in the kernel.
KNOWN_ANSWER = re.compile(r"has the known answer: \S+, (.+) on .*, (\S+) s \((\S+) s in")


def parser(name: str, description: str, parts: Mapping[str, Callable]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"scripts/benchmark {name}",
        description=description,
        epilog="parts:\n" + "\n".join(f"  {n:13}{part.__doc__}" for n, part in parts.items()),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="by default, all")
    add("--engine", choices=launch.SERVE, default=launch.installed_engine())
    add("--launch", help="the stock command for whole models, with the word MODEL (no flags)")
    add("--runs", type=int, default=3, help="of each side, in turns (3)")
    add("--layers", type=int, help="of a whole model (each part has its own)")
    add("--only", default="", help="the models or cases whose name has this")
    add("--models", type=Path, help="keep them here, in memory-backed storage, for another run")
    add("--logs", type=Path, default=".cache/benchmark", help="the engine's (.cache/benchmark)")
    return parser


@contextmanager
def parse(
    parser: argparse.ArgumentParser, parts: Mapping[str, Callable]
) -> Iterator[argparse.Namespace]:
    given = parser.parse_args()
    given.parts = given.parts or list(parts)
    if unknown := set(given.parts) - set(parts):
        sys.exit(f"There is no part {min(unknown)}. Choose from {', '.join(parts)}.")
    if not given.engine or not launch.gpus():
        sys.exit("This needs an NVIDIA GPU, and vLLM or SGLang in the active environment.")
    given.launch = given.launch or f"{launch.SERVE[given.engine]} MODEL"
    given.logs.mkdir(parents=True, exist_ok=True)
    os.environ.update(launch.LOOPBACK)
    print(f"{given.launch}: {len(launch.gpus())} x {launch.gpus()[0][0]}, {CORES} cores")
    with tempfile.TemporaryDirectory(prefix=PREFIX, dir="/dev/shm") as folder:
        given.models = given.models or Path(folder)
        given.models.mkdir(parents=True, exist_ok=True)
        yield given


def stock_command(template: str, source: Path) -> str:
    return template.replace(" MODEL", f" {shlex.quote(str(source))}")


def on_backend(engine: str, backend: str) -> str:
    # Not at the top: a timed rank imports this module, and moeconv's imports are part of its load.
    from moeconv.engines.serving import ENGINES

    return f"{ENGINES[engine].backend_flag} {backend}"


@contextmanager
def sharded(stock: str, models: Path) -> Iterator[tuple[Path, str]]:
    """The shards for a stock command, and the command that `shard --launch` prints for them."""
    with tempfile.TemporaryDirectory(prefix=PREFIX, dir=models) as folder:
        out = Path(folder, "shards")
        print(printed := launch.shard_for(stock, out), file=sys.stderr)
        yield out, printed


def kept(folder: Path, write: Callable[[Path], object]) -> Path:
    """Written once, and whole."""
    if not folder.exists():
        remove(unfinished := folder.with_name(f"{folder.name}-unfinished"))
        write(unfinished)
        unfinished.rename(folder)
    return folder


def whole_model(models: Path, name: str, layers: int) -> Path:
    return kept(models / f"{name}-{layers}", lambda to: launch.write_whole_model(name, to, layers))
