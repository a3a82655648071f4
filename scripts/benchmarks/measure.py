"""Timing whole processes, in turns, each ending with a sync."""

import mmap
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import Pool
from pathlib import Path

Command = Sequence[object]

MOECONV = (sys.executable, "-m", "moeconv")
CORES = len(os.sched_getaffinity(0))
_ZEROS = bytes(2**19)


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int  # resident, mapped pages included
    disk_read_bytes: int
    written_bytes: int
    lines: list[str]  # of its output
    cpu_seconds: float


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder: Path) -> None:
    buffer = bytearray(2**20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


@contextmanager
def backed_memory(folder: Path, nbytes: int) -> Iterator[None]:
    """This much free memory, which a virtual machine's host does not take back meanwhile.

    The host takes each whole 2 MiB that is free for two seconds, and the next writer pays threefold
    for it. That would slow whichever program runs longer. So a few pages of each stay in use.
    """
    folder.mkdir()
    try:
        files = [folder / str(number) for number in range(CORES)]
        with Pool(CORES) as pool:
            pool.map(partial(_fill, nbytes // CORES), files)
            pool.map(_thin, files)
        yield
    finally:
        remove(folder)


def _fill(nbytes: int, path: Path) -> None:
    with open(path, "wb") as file:
        for _ in range(0, nbytes, len(_ZEROS)):
            file.write(_ZEROS)


def _thin(path: Path) -> None:
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
        for start in range(0, len(pages), len(_ZEROS)):
            pages.madvise(mmap.MADV_REMOVE, start, len(_ZEROS) - mmap.PAGESIZE)


def remove(folder: Path) -> None:
    """On threads, as freeing memory-backed storage takes a second for each few GB."""
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(Path.unlink, [path for path in folder.rglob("*") if path.is_file()]))
    shutil.rmtree(folder, ignore_errors=True)


def measure(command: Command, out: Path) -> Measured:
    """Run a command that may write `out`, which is removed afterwards."""
    os.sync()
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        os.sync()
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        lines = log.read().splitlines() or [""]
    if process.returncode:
        sys.exit("\n".join([f"Failed: {process.args!r}", *lines[-20:]]))
    written = folder_bytes(out)
    remove(out)
    peak, read, cpu = (
        usage.ru_maxrss * 1024,
        usage.ru_inblock * 512,
        usage.ru_utime + usage.ru_stime,
    )
    return Measured(seconds, peak, read, written, lines, cpu)


def compare(
    commands: Mapping[str, Command], out: Path, runs: int, before: Callable[[], None] = lambda: None
) -> dict[str, Measured]:
    """Each command's run of median time, with the largest memory and disk reads of any run."""
    results: dict[str, list[Measured]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            before()
            results[name].append(measure(command, out))
    summary = {}
    for name, each in results.items():
        seconds = statistics.median_low(run.seconds for run in each)
        median = next(run for run in each if run.seconds == seconds)
        peak, read = max(r.peak_bytes for r in each), max(r.disk_read_bytes for r in each)
        summary[name] = replace(median, peak_bytes=peak, disk_read_bytes=read)
    return summary
