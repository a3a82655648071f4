from dataclasses import replace

import pytest

import moeconv
from moeconv import Unavailable
from moeconv.engines import serving
from moeconv.engines.serving import ENGINES
from moeconv.serve import releases
from tests.checkpoint.folders import Source

VLLM = ENGINES["vllm"]


def test_a_tested_release_gets_no_warning_and_no_blame(monkeypatch, caplog):
    monkeypatch.setattr(releases, "installed_release", lambda _: f"{VLLM.release}+cu130")
    with pytest.raises(AttributeError), releases.release_checked("vllm"):
        raise AttributeError
    assert not caplog.text


def test_a_new_release_is_the_one_before_with_what_changed(monkeypatch, tmp_path, caplog):
    source = Source.make(tmp_path / "source", experts=4, hidden=256, intermediate=256).path
    launch = {"launch": "vllm serve m -tp 2", "gpu": "B200"}
    assert moeconv.plan(source, **launch).manifest.backend == "trtllm"

    new = replace(
        VLLM,
        release="9.9.0",
        kernels=lambda context: ("flashinfer_cutlass",),
        bindings={key: binding for key, binding in VLLM.bindings.items() if key[0] != "trtllm"},
        shard_arguments=("--load-format", "plugin"),
    )
    monkeypatch.setattr(serving, "RELEASES", (*serving.RELEASES, new))
    planned = moeconv.plan(source, **launch)
    assert (planned.manifest.backend, planned.launch.kernel) == ("cutlass", "flashinfer_cutlass")
    planned = moeconv.plan(source, tp=2, gpu="B200")
    assert planned.manifest.backend == "cutlass" and "-format plugin" in planned.serve_command
    for release in (VLLM.release, new.release):
        monkeypatch.setattr(releases, "installed_release", lambda _, release=release: release)
        with releases.release_checked("vllm"):
            assert "is tested with" not in caplog.text


def test_another_release_is_named(monkeypatch, caplog):
    monkeypatch.setattr(releases, "installed_release", lambda _: "9.9.0")
    with releases.release_checked("vllm"):
        assert "and this is 9.9.0" in caplog.text
    message = "does not work with vLLM 9.9.0. Install vLLM 0.*moeconv pad.*no moe_config"
    with pytest.raises(Unavailable, match=message), releases.release_checked("vllm"):
        raise AttributeError("no moe_config")
