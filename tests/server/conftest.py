"""A server takes a minute to start, so those of all selected tests are queued at once."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

# It needs an engine and a GPU. scripts/test-server names it, which overrides this.
collect_ignore = ["test_servers.py"]


@pytest.fixture(scope="session")
def served(request, tmp_path_factory):
    """What the server of a `Case` answered and logged."""
    from tests.server.checkpoints import Checkpoints
    from tests.server.servers import serve

    checkpoints, stopping = Checkpoints(tmp_path_factory.mktemp("models")), threading.Event()
    logs = Path(os.environ.get("MOECONV_TEST_LOGS", ".cache/servers"))
    logs.mkdir(parents=True, exist_ok=True)

    def run(case):
        return serve(case, checkpoints.command(case), logs / f"{case.engine}-{case}.log", stopping)

    at_once = int(os.environ.get("MOECONV_TEST_SERVERS") or min(12, len(os.sched_getaffinity(0))))
    tests = [item for item in request.session.items if "served" in item.fixturenames]
    cases = dict.fromkeys(case for test in tests for case in test.callspec.params.values())
    pool = ThreadPoolExecutor(at_once)
    futures = {case: pool.submit(run, case) for case in cases if case.mode != "sleep"}

    def result(case):
        if case not in futures:  # vLLM asserts that the GPU has more free memory after a sleep
            wait(futures.values())
            futures[case] = pool.submit(run, case)
        return futures[case].result()

    yield result
    stopping.set()
    pool.shutdown(cancel_futures=True)
