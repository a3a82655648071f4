"""Running units of work as Ray tasks, over a shared file system. Ray schedules and retries."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from moeconv.errors import MoeconvError, Unavailable
from moeconv.runtime.progress import ignore, stage
from moeconv.runtime.workers import Unit


def _run(unit: Unit[None]) -> MoeconvError | OSError | None:
    """Errors are returned, so that they arrive as they are, without Ray's traceback."""
    try:
        unit.run(ignore)
    except (MoeconvError, OSError) as error:
        return error
    return None


def run_on_ray(description: str, units: Sequence[Unit[None]], address: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise Unavailable(
            "--ray needs Ray: install moeconv with its `ray` extra.", code="missing_dependency"
        ) from None
    connect = not ray.is_initialized()
    if connect:
        try:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise Unavailable(
                f"No Ray cluster answers at {address}: {error}", code="missing_dependency"
            ) from None
    pending: dict[Any, int] = {}
    try:
        task = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_run)
        pending = {task.remote(unit): unit.nbytes for unit in units}
        with stage(description, sum(pending.values())) as advance:
            while pending:
                (done,), _ = ray.wait(list(pending))
                if failure := ray.get(done):
                    raise failure
                advance(pending.pop(done))
    except ray.exceptions.RayError as error:
        raise Unavailable(
            f"Ray could not finish a task: {str(error).strip().splitlines()[-1]} Every node needs "
            "moeconv, and the source and the output at the same paths.",
            code="worker_failed",
        ) from None
    finally:
        for waiting in pending:
            ray.cancel(waiting, force=True)
        if connect:
            ray.shutdown()
