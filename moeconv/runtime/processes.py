"""Running units of work in worker processes, where threads would contend for the GIL.

The pool is loky's, which unlike `multiprocessing` does not import the caller's script again. One
connection carries the workers' progress, and ends them if the parent dies.
"""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, Future, wait
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from moeconv.errors import Unavailable
from moeconv.runtime.progress import Advance, log, stage
from moeconv.runtime.workers import Unit, run_on_threads, worker_count

T = TypeVar("T")
Runner = Callable[[str, Sequence[Unit[Any]]], list[Any]]

_LEAST_BYTES = 2**29  # for less, processes would take longer to start than they save
_REPORT_EVERY = 0.1  # seconds

# The current folder may be a checkpoint, whose code must not be imported.
_SAFE_PATH = {"PYTHONSAFEPATH": "1"}
_NO_RESTARTS = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}  # it would take CUDA's start for a leak
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

_parent: Connection  # set in each worker


def run_in_parallel(
    description: str, units: Sequence[Unit[T]], workers: int | None, most_threads: int = 2
) -> list[T]:
    """As `run_on_threads`, for units that can be pickled and that spend their time in Python."""
    with Workers([unit.nbytes for unit in units], workers, most_threads) as run:
        return run(description, units)


class Workers:
    """A `Runner` for units of about these sizes. Processes start now, and warm up meanwhile.

    They end with the first `with` block to be left.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        workers: int | None,
        most_threads: int = 2,
        warm_up: Callable[[], object] | None = None,
    ) -> None:
        self._workers = workers
        self._pool: Any = None
        count = min(worker_count(workers), len(sizes))
        worthwhile = count > most_threads and sum(sizes) >= _LEAST_BYTES
        if not worthwhile or multiprocessing.current_process().daemon:  # which may have no child
            return
        self._progress, self._workers_end = multiprocessing.Pipe()
        try:
            self._pool = _make_pool(count, self._workers_end, warm_up)
            _submit(self._pool, [Unit(_nothing, 0)])  # loky starts them all at the first
        except (ImportError, NotImplementedError, OSError) as error:  # as with no /dev/shm
            log.warning(
                "Worker processes cannot start (%s). Using threads, which is slower.", error
            )
            self.__exit__()

    def __call__(self, description: str, units: Sequence[Unit[T]]) -> list[T]:
        if not self._pool:
            return run_on_threads(description, units, self._workers)
        try:
            with stage(description, sum(unit.nbytes for unit in units)) as advance:
                return _collect(_submit(self._pool, units), self._progress, advance)
        except BrokenExecutor as error:
            raise Unavailable(
                "A worker process died, perhaps because memory ran out.",
                "Run the same command again, with fewer --workers.",
                code="worker_failed",
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if pool := self._pool:
            self._pool = None
            self._progress.close()  # they all end at once, where loky would wait for each in turn
            pool.shutdown(kill_workers=True)
            self._workers_end.close()


def _make_pool(count: int, workers_end: Connection, warm_up: Callable[[], object] | None) -> Any:
    with environment(**_NO_RESTARTS):  # read on import
        import loky

    # Two helper processes start here. They remove the pool's semaphores if the run is killed, and
    # would warn of it. loky's `env` does not reach them.
    with environment(**_SAFE_PATH, PYTHONWARNINGS="ignore"):
        resource_tracker.ensure_running()
        return loky.ProcessPoolExecutor(
            count,
            initializer=_start_worker,
            initargs=(workers_end, warm_up),
            env=_SAFE_PATH | _NO_RESTARTS | _ONE_THREAD,
        )


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)


def _submit(pool: Any, units: Sequence[Unit[T]]) -> list[Future[T]]:
    """The workers start here and inherit the signal mask, so Ctrl-C reaches only the parent."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        return [pool.submit(_run, unit.run) for unit in units]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _collect(futures: list[Future[T]], progress: Connection, advance: Advance) -> list[T]:
    pending = set(futures)
    while pending:
        done, pending = wait(pending, _REPORT_EVERY, FIRST_EXCEPTION)
        while progress.poll():
            advance(progress.recv())
        for future in done:
            future.result()
    return [future.result() for future in futures]


def _start_worker(parent: Connection, warm_up: Callable[[], object] | None) -> None:
    global _parent
    _parent = parent
    gc.set_threshold(500_000)  # as in the command's own process
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if warm_up:
        with suppress(Exception):  # the work will meet the same error, and report it
            warm_up()


def _nothing(advance: Advance) -> None:
    pass


def _exit_with_parent() -> None:
    with suppress(EOFError, OSError):
        _parent.recv()  # nothing is ever sent
    os._exit(1)


def _run(run: Callable[[Advance], T]) -> T:
    unreported, reported_at = 0, time.monotonic()

    def advance(nbytes: int) -> None:
        nonlocal unreported, reported_at
        unreported += nbytes
        if time.monotonic() - reported_at >= _REPORT_EVERY:
            _parent.send(unreported)
            unreported, reported_at = 0, time.monotonic()

    result = run(advance)
    _parent.send(unreported)
    return result
