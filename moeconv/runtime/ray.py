"""Running units of work as Ray tasks. Ray schedules and retries."""

import functools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from moeconv.errors import MoeconvError, Unavailable
from moeconv.runtime.progress import ignore, stage
from moeconv.runtime.workers import T, Unit

_SAME_MOECONV = "Install the same moeconv on every node"


@functools.cache
def _code_digest() -> str:
    """Of the package's source, since many commits have one version."""
    files = sorted(Path(__file__).parents[1].rglob("[!.]*.py"))
    return xxhash.xxh3_64_hexdigest(b"\0".join(path.read_bytes() for path in files))


def _run(unit: Unit[T], code_digest: str) -> MoeconvError | OSError | T:
    """Errors are returned, so that they arrive as they are, without Ray's traceback."""
    if code_digest != _code_digest():  # a unit is sent as the names of its functions
        return Unavailable(
            f"The Ray worker on {os.uname().nodename} has another moeconv than this command, in "
            f"{Path(__file__).parents[1]}.",
            f"{_SAME_MOECONV}.",
            code="worker_failed",
        )
    try:
        return unit.run(ignore)
    except (MoeconvError, OSError) as error:
        return error


def run_on_ray(description: str, units: Sequence[Unit[T]], address: str) -> list[T]:
    """The units' results, in the order in which they end."""
    if not os.environ.get("RAY_USAGE_STATS_ENABLED", "").strip():
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise Unavailable(
            "--ray needs Ray.", "Install moeconv with its `ray` extra.", code="missing_dependency"
        ) from None
    connect = not ray.is_initialized()
    if connect:
        try:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise Unavailable(
                f"No Ray cluster answers at {address}: {error}",
                "Check the address, and that the cluster has this Python and Ray.",
                code="worker_failed",
            ) from None
    pending: dict[Any, int] = {}
    results: list[T] = []
    try:
        task = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_run)
        pending = {task.remote(unit, _code_digest()): unit.nbytes for unit in units}
        with stage(description, sum(pending.values())) as advance:
            while pending:
                (done,), _ = ray.wait(list(pending))
                if isinstance(result := ray.get(done), MoeconvError | OSError):
                    raise result
                results.append(result)
                advance(pending.pop(done))
    except ray.exceptions.RayError as error:
        raise Unavailable(
            f"Ray could not finish a task: {str(error).strip().splitlines()[-1]}",
            f"{_SAME_MOECONV}, and give each the same folders and bucket settings.",
            code="worker_failed",
        ) from None
    finally:
        for waiting in pending:
            ray.cancel(waiting, force=True)
        if connect:
            ray.shutdown()
    return results
