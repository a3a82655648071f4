"""A server takes a minute to start, so those of all selected tests are queued at once."""

import os
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

import pytest

# It needs an engine and a GPU. scripts/test-server names it, which overrides this.
collect_ignore = ["test_servers.py"]


@pytest.fixture(scope="session")
def served(request, tmp_path_factory):
    """What the server of a `Case` answered and logged."""
    from tests.server.checkpoints import Checkpoints
    from tests.server.servers import STOPPING
    from tests.server.serving import serve

    deadline = time.monotonic() + float(os.environ.get("MOECONV_TEST_SECONDS", 86400))
    checkpoints = Checkpoints(tmp_path_factory.mktemp("models"), stack := ExitStack())
    logs = Path(os.environ.get("MOECONV_TEST_LOGS", ".cache/servers"))
    logs.mkdir(parents=True, exist_ok=True)

    def run(case):
        return serve(case, checkpoints.command(case), logs / f"{case.engine}-{case}.log")

    at_once = int(os.environ.get("MOECONV_TEST_SERVERS") or min(12, len(os.sched_getaffinity(0))))
    tests = [item for item in request.session.items if "served" in item.fixturenames]
    cases = dict.fromkeys(case for test in tests for case in test.callspec.params.values())
    pool = ThreadPoolExecutor(at_once)
    futures = {case: pool.submit(run, case) for case in cases}

    def result(case):
        if not wait([futures[case]], max(0, deadline - time.monotonic())).done:
            pytest.fail(f"Out of time before {case} had answered.", pytrace=False)
        return futures[case].result()

    yield result
    STOPPING.set()
    pool.shutdown(cancel_futures=True)
    stack.close()
