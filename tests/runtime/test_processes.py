import os
import signal
from functools import partial

import psutil
import pytest
import torch

import moeconv
from moeconv.runtime import processes
from moeconv.runtime.workers import Unit
from moeconv.targets import TARGETS
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests, edit_tensors, flip_last_bit


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """Small models get processes too. None may outlive its run."""
    children, start = [], processes._start
    monkeypatch.setattr(processes, "_LEAST_BYTES", 0)
    monkeypatch.setattr(processes, "_start", lambda: children.append(start()) or children[-1])
    yield
    assert children
    assert not any(psutil.pid_exists(child.pid) for child in children)


def test_processes_write_and_check_the_same_bytes_as_threads(tmp_path):
    source = Synthetic("fp8_block", 4, 256, 256, layers=4).write(tmp_path / "source")
    options = {"tp": 2, "backend": "deepgemm", "allow_lossy": True, "verify": False}
    for workers in (1, 3):
        moeconv.shard(source, tmp_path / str(workers), workers=workers, **options)
    assert digests(tmp_path / "1") == digests(tmp_path / "3")
    flip_last_bit(tmp_path / "3/rank-1/layer-002.safetensors")
    with pytest.raises(moeconv.CheckFailed, match="layers.2.mlp.experts, rank 1, expert 3"):
        moeconv.verify(tmp_path / "3", source, methods=["bytes"], workers=3)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_the_checks_of_every_target_reach_a_child(tmp_path, target):
    model_type = "gpt_oss" if target.bias and target.format.name != "fp8_block" else "qwen3_moe"
    source = Synthetic(target.format.name, 2, 256, 128, 1, model_type).write(tmp_path / "source")
    flags = {
        "backend": target.backend,
        "arch": target.archs[0],
        "engine": (target.engines or ("vllm",))[0],
    }
    out = moeconv.shard(
        source, tmp_path / "out", allow_lossy=True, verify=False, workers=1, **flags
    ).path
    assert moeconv.verify(out, source, methods=["bytes"], workers=3).ok


def test_a_childs_refusal_arrives_as_it_is_and_the_checkpoints_code_is_not_run(
    source, out, monkeypatch
):
    name = "model.layers.2.mlp.experts.9.up_proj.weight_scale"
    edit_tensors(
        source / "model-00003-of-00003.safetensors", lambda t: t[name].view(torch.uint8).fill_(0x7F)
    )
    (source / "xxhash.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(source)
    with pytest.raises(moeconv.Refusal, match=f"^{name} .* NaN"):
        moeconv.shard(source, out, workers=3)
    assert not out.exists()


def die(number, advance):
    os.kill(os.getpid(), number)


def test_a_killed_child_is_reported():
    with pytest.raises(moeconv.Unavailable, match="status -9"):
        processes.run_in_parallel("", [Unit(partial(die, signal.SIGKILL), 1)] * 3, 3)
