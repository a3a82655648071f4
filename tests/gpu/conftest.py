import pytest
import torch

from moeconv.kernels.libraries import gpu_problem
from moeconv.targets.gpus import ARCHS


@pytest.fixture(autouse=True)
def matching_gpu(request):
    """Skips without a GPU, or without that of the test's `case`. A missing library is a failure."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    case = getattr(request.node, "callspec", None) and request.node.callspec.params.get("case")
    if case:
        alike = [name for name, arch in ARCHS.items() if case.arch in (name, arch.runs_like)]
        if needed := gpu_problem(case.arch, torch.device("cuda"), alike.__contains__):
            pytest.skip(f"needs {needed}")


def pytest_terminal_summary(terminalreporter):
    reports = [r for outcome in ("passed", "failed") for r in terminalreporter.getreports(outcome)]
    for report in sorted(reports, key=lambda report: report.nodeid):
        if errors := [f"{k[6:]} {v:.4f}" for k, v in report.user_properties if k[:6] == "error:"]:
            terminalreporter.write_line(f"{report.head_line}: {'; '.join(errors)}")
