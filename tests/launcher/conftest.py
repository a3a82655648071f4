import os

import pytest

from tests.launcher.launcher import Launcher


@pytest.fixture(scope="session")
def launcher():
    with pytest.MonkeyPatch.context() as patch:
        yield Launcher(os.environ.get("MOECONV_TEST_ARCH", "sm100"), patch)


@pytest.fixture(autouse=True)
def counted(launcher, record_property):
    before = launcher.calls
    yield
    record_property("calls", launcher.calls - before)


def pytest_terminal_summary(terminalreporter):
    teardowns = [r for r in terminalreporter.getreports("") if r.when == "teardown"]
    calls = sum(dict(report.user_properties).get("calls", 0) for report in teardowns)
    terminalreporter.write_line(f"{calls:,} calls reached both GEMM launches. No kernel ran.")
