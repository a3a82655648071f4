"""The entry points cost nothing until an engine imports its loaders, and never break it."""

import subprocess
import sys

import pytest

from moeconv.serve.sglang.patches import PATCHES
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
    assert all(name.split(".")[0] == "moeconv" for name in others) and len(others) < 15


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


def write_package(root, modules):
    for name, text in modules.items():
        (path := root / f"{name.replace('.', '/')}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def echoing(*names, indent=""):
    return "".join(f"{indent}def {name}(*a, **k): return a[-1:], k\n" for name in names)


@pytest.mark.parametrize("has_names", [False, True], ids=["other names", "other signatures"])
def test_vllms_hooks_leave_another_model_alone_in_any_release(tmp_path, has_names):
    hooked = {
        "transformers_utils.config": (
            "", "_read_safetensors_metadata_in_dir", "_read_safetensors_metadata_in_repo"
        ),
        "engine.arg_utils": ("EngineArgs", "create_engine_config"),
    }  # fmt: skip
    code = "from moeconv.engines.plugins import register_vllm\nregister_vllm()\n"
    for module, (owner, *names) in hooked.items():
        names = names if has_names else ["other"]
        text = f"class {owner}:\n{echoing(*names, indent=' ')}" if owner else echoing(*names)
        write_package(tmp_path, {f"vllm.{module}": text})
        holder = f"vllm.{module}.{owner}()" if owner else f"vllm.{module}"
        code += f"import vllm.{module}\n"
        code += "".join(f"assert {holder}.{n}(2, new=3) == ((2,), dict(new=3))\n" for n in names)
    assert not run(code, tmp_path).stderr


def test_sglangs_hooks_are_not_registered_for_names_that_a_release_lacks(tmp_path):
    modules = {patch.module: "" for patch in PATCHES}
    write_package(tmp_path, modules)
    code = "from moeconv.engines.plugins import register_sglang\nregister_sglang()\n"
    assert not run(f"{code}import {', '.join(modules)}", tmp_path).stderr


def test_with_the_variable_sglang_starts_no_daemon_to_load_the_source(tmp_path, monkeypatch):
    engine = f"class Engine:\n @classmethod\n{echoing('_launch_weight_cache_daemons', indent=' ')}"
    write_package(tmp_path, {"sglang.srt.entrypoints.engine": engine})
    code = (
        "from sglang.srt.entrypoints.engine import Engine\n"
        "from moeconv.engines.plugins import register_sglang\nregister_sglang()\n"
        "assert Engine._launch_weight_cache_daemons(2) == ((2,), {})"
    )
    run(code, tmp_path)
    monkeypatch.setenv("MOECONV_SHARDS", "shards")
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run(code, tmp_path)
    assert "with --weight-cache-mode" in failure.value.stderr


def test_the_harness_refuses_any_host_but_this_one():
    """By the audit hook alone: no socket is opened."""
    for host in "127.0.0.1", "::1", "localhost":
        offline.refuse_other_hosts("socket.connect", (None, (host, 80)))
    with pytest.raises(offline.LeftLoopback):
        offline.refuse_other_hosts("socket.connect", (None, ("192.0.2.1", 80)))
    with pytest.raises(offline.LeftLoopback):
        offline.refuse_other_hosts("socket.getaddrinfo", ("example.invalid", 80))
