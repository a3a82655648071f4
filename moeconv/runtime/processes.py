"""Running units of work in child processes, where threads would queue for Python's lock.

Each thread of the pool hands its units to a child of its own, and relays the progress. This is
not `multiprocessing`, which would import the caller's script again, or fork its threads.
"""

import os
import pickle
import queue
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from moeconv.errors import Unavailable
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads, worker_count

T = TypeVar("T")

# Up to here threads scale as well, and starting a process would be felt.
_MOST_THREADS = 2
_LEAST_BYTES = 2**29
_REPORT_EVERY = 0.1  # seconds


def run_in_parallel(description: str, units: Sequence[Unit[T]], workers: int | None) -> list[T]:
    """As `run_on_threads`, for units that can be pickled and that spend their time in Python."""
    count = min(worker_count(workers), len(units))
    if count <= _MOST_THREADS or sum(unit.nbytes for unit in units) < _LEAST_BYTES:
        return run_on_threads(description, units, workers)
    children: list[subprocess.Popen[bytes]] = []
    idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    def delegate(unit: Unit[T], advance: Advance) -> T:
        try:
            child = idle.get_nowait()
        except queue.Empty:
            children.append(child := _start())
        result = _converse(child, unit, advance)
        idle.put(child)  # not after an error, when it may be in the middle of its unit
        return result

    try:
        relayed = [Unit(partial(delegate, unit), unit.nbytes) for unit in units]
        return run_on_threads(description, relayed, count)
    finally:
        for child in children:
            child.kill()
        for child in children:
            with suppress(BrokenPipeError), child:  # closes its pipes, and waits
                pass


def _start() -> "subprocess.Popen[bytes]":
    path = os.pathsep.join(filter(None, sys.path))
    return subprocess.Popen(
        # -P: the current folder may be a checkpoint, whose code must not be imported.
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
        process_group=0,  # Ctrl-C is for the parent
    )


def _converse(child: "subprocess.Popen[bytes]", unit: Unit[T], advance: Advance) -> T:
    assert child.stdin and child.stdout
    try:
        pickle.dump(unit.run, child.stdin)
        child.stdin.flush()
        while (message := pickle.load(child.stdout))[0] == "progress":
            advance(message[1])
    except (EOFError, BrokenPipeError):
        raise Unavailable(
            f"A worker ended with status {child.wait()}, perhaps for lack of memory. Run the same "
            "command again, with fewer --workers."
        ) from None
    if message[0] == "error":
        raise message[1]
    return message[1]


def _serve() -> None:
    """The child. If its parent is killed, its next message fails, and it ends."""
    done, reported = 0, time.monotonic()

    def send(kind: str, value: Any) -> None:
        try:
            sys.stdout.buffer.write(pickle.dumps((kind, value)))
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            os._exit(1)

    def advance(nbytes: int, now: bool = False) -> None:
        nonlocal done, reported
        done += nbytes
        if now or time.monotonic() - reported >= _REPORT_EVERY:
            send("progress", done)
            done, reported = 0, time.monotonic()

    while True:
        try:
            result = pickle.load(sys.stdin.buffer)(advance)
            advance(0, now=True)
            send("result", result)
        except Exception as error:
            error.add_note(traceback.format_exc())
            send("error", error)


if __name__ == "__main__":
    _serve()
