"""Independent units of work, and running them on threads."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from moeconv.errors import Refusal
from moeconv.runtime.progress import Advance, stage
from moeconv.runtime.spans import whole_number

T = TypeVar("T")

_MOST_BY_DEFAULT = 16  # more workers add memory, and no disk is faster than these


@dataclass(frozen=True)
class Unit(Generic[T]):
    """`run` reports progress often: that is also where it is stopped."""

    run: Callable[[Advance], T]
    nbytes: int


class _Stopped(Exception):
    pass


def worker_count(workers: int | None = None) -> int:
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return max(1, math.ceil(min(cores or 1, cpu_quota(), _MOST_BY_DEFAULT)))
    if (workers := whole_number(workers, "workers")) < 1:
        raise Refusal(f"--workers is {workers}; it must be 1 or more.", code="bad_option")
    return workers


def cpu_quota(root: Path = Path("/")) -> float:
    """The cores that this process's control groups allow, as a container's limit does."""

    def words(path: Path) -> list[str]:
        try:
            return path.read_text().split()
        except OSError:
            return []

    mount, quota = root / "sys/fs/cgroup", math.inf
    own = [Path(line.split(":", 2)[-1].lstrip("/")) for line in words(root / "proc/self/cgroup")]
    for group in {Path(), *own, *(parent for path in own for parent in path.parents)}:
        v1 = [mount / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        limit = words(mount / group / "cpu.max") or words(v1[0]) + words(v1[1])
        if len(limit) == 2 and limit[0].isdigit():  # "max" and -1 mean no limit
            quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def run_on_threads(description: str, units: Sequence[Unit[T]], workers: int | None) -> list[T]:
    """The units' results, in order. The first error, or Ctrl-C, stops all of them."""
    stop = threading.Event()
    with stage(description, sum(unit.nbytes for unit in units)) as show:

        def advance(nbytes: int) -> None:
            if stop.is_set():
                raise _Stopped
            show(nbytes)

        pool = ThreadPoolExecutor(worker_count(workers), thread_name_prefix="moeconv")
        futures: list[Future[T]] = []
        patience = None
        try:
            futures += (pool.submit(unit.run, advance) for unit in units)
            for future in as_completed(futures):
                future.result()
            return [future.result() for future in futures]
        except KeyboardInterrupt:
            patience = 1  # second: a unit in the middle of an upload or a sync cannot be stopped
            raise
        finally:
            stop.set()
            pool.shutdown(wait=patience is None, cancel_futures=True)
            wait([future for future in futures if not future.cancelled()], patience)
