"""The entry points cost nothing until an engine imports its loaders, and never break it."""

import subprocess
import sys

import pytest

from tests.engines.harness import offline


def run(code, *path):
    code = f"import sys; sys.path[:0] = {[str(folder) for folder in path]}\n{code}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_registering_imports_no_engine_and_no_library():
    loaded = run(
        "before = set(sys.modules)\n"
        "from moeconv.engines import plugins\n"
        "plugins.register_vllm(), plugins.register_sglang()\n"
        "print(*set(sys.modules) - before)"
    ).stdout.split()
    others = {name for name in loaded if name.split(".")[0] not in sys.stdlib_module_names}
    assert others == {"moeconv", "moeconv.errors", "moeconv.engines", "moeconv.engines.plugins"}


@pytest.mark.parametrize("imported_first", [False, True])
def test_an_engine_that_the_loader_does_not_fit_still_imports(tmp_path, imported_first):
    (tmp_path / "vllm/model_executor/model_loader").mkdir(parents=True)
    for folder in list(tmp_path.rglob("*")):
        (folder / "__init__.py").touch()
    (tmp_path / "vllm-9.9.0.dist-info").mkdir()
    (tmp_path / "vllm-9.9.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 9.9.0+cu130\n")
    steps = ["register_vllm()", "import vllm.model_executor.model_loader"]
    result = run(
        "from moeconv.engines.plugins import register_vllm\n"
        + "\n".join(reversed(steps) if imported_first else steps),
        tmp_path,
    )
    assert "loader does not work with vLLM 9.9.0. Install vLLM 0." in result.stderr


def test_the_harness_refuses_any_host_but_this_one():
    """By the audit hook alone: no socket is opened."""
    for host in "127.0.0.1", "::1", "localhost":
        offline.refuse_other_hosts("socket.connect", (None, (host, 80)))
    with pytest.raises(offline.LeftLoopback):
        offline.refuse_other_hosts("socket.connect", (None, ("192.0.2.1", 80)))
    with pytest.raises(offline.LeftLoopback):
        offline.refuse_other_hosts("socket.getaddrinfo", ("example.invalid", 80))
