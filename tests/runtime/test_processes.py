import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial

import psutil
import pytest
import torch

import moeconv
from moeconv.runtime import processes
from moeconv.runtime.progress import shown_on
from moeconv.runtime.workers import Unit
from moeconv.targets import TARGETS
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests, edit_tensors, flip_last_bit, tamper


@pytest.fixture
def pooled(monkeypatch):
    """Small models get processes too. None may outlive its run."""
    started, submit = [], processes._submit

    def noting(pool, units):
        futures = submit(pool, units)
        started.extend(pool._processes)
        return futures

    monkeypatch.setattr(processes, "_LEAST_BYTES", 0)
    monkeypatch.setattr(processes, "_submit", noting)
    yield
    assert started
    assert not any(map(psutil.pid_exists, started))


def test_processes_write_and_check_the_same_bytes_as_threads(pooled, tmp_path):
    source = Synthetic("fp8_block", 4, 256, 256, layers=4).write(tmp_path / "source")
    options = {"tp": 2, "backend": "deepgemm", "allow_lossy": True, "verify": False}
    for workers in (1, 3):
        moeconv.shard(source, tmp_path / str(workers), workers=workers, **options)
    assert digests(tmp_path / "1") == digests(tmp_path / "3")
    flip_last_bit(tmp_path / "3/rank-1/layer-002.safetensors")
    with pytest.raises(moeconv.CheckFailed, match="layers.2.mlp.experts, rank 1, expert 3"):
        moeconv.verify(tmp_path / "3", source, methods=["bytes"], workers=3)


def test_processes_find_a_hole_in_the_source_and_end_with_the_refusal(pooled, tmp_path):
    source = Synthetic("fp8_block", 4, 256, 256, layers=4).write(tmp_path / "source")
    file = sorted(source.glob("*.safetensors"))[2]
    size = file.stat().st_size
    os.truncate(file, size // 2)
    os.truncate(file, size)
    with pytest.raises(moeconv.Refusal, match=f"{file.name} has [0-9,]+ zero bytes"):
        moeconv.shard(source, tmp_path / "out", workers=3, strict=True)


def test_the_reference_in_processes_measures_a_loss_and_names_a_fault(pooled, tmp_path):
    source = Synthetic("nvfp4", 6, 256, 256, layers=1, up_gain=1.5).write(tmp_path / "source")
    options = {"tp": 2, "backend": "cutlass", "allow_lossy": True, "verify": False, "workers": 1}
    out = moeconv.shard(source, tmp_path / "out", **options).path
    check = partial(moeconv.verify, out, source, methods=["reference"])
    on_threads, in_processes = ([m.error for m in check(workers=n).measurements] for n in (1, 3))
    assert in_processes == pytest.approx(on_threads, abs=1e-6) and max(in_processes) > 0.01

    def swap(tensors):
        codes = tensors["model.layers.0.mlp.experts.gemm2_weights"]
        codes[[1, 4]] = codes[[4, 1]]

    tamper(out, "rank-1/layer-000.safetensors", swap)
    with pytest.raises(moeconv.CheckFailed) as raised:
        check(workers=3)
    assert [(f.rank, f.expert) for f in raised.value.report.failures] == [(1, 1), (1, 4)]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_the_checks_of_every_target_reach_a_worker(pooled, tmp_path, target):
    stackable = not target.format.name.startswith(("fp8_block", "int4"))
    model_type = "gpt_oss" if target.bias and stackable else "qwen3_moe"
    source = Synthetic(target.format.name, 4, 256, 128, 1, model_type).write(tmp_path / "source")
    flags = {
        "backend": target.backend,
        "arch": target.archs[0],
        "engine": (target.engines or ("vllm",))[0],
    }
    out = moeconv.shard(
        source, tmp_path / "out", allow_lossy=True, verify=False, workers=1, **flags
    ).path
    assert moeconv.verify(out, source, methods=["bytes"], workers=3).ok


def test_a_workers_refusal_arrives_as_it_is_and_the_checkpoints_code_is_not_run(
    pooled, source, out, monkeypatch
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


def test_a_killed_worker_exits_3(pooled):
    with pytest.raises(moeconv.Unavailable, match="worker process died") as caught:
        processes.run_in_parallel("", [Unit(partial(die, signal.SIGKILL), 1)] * 3, 3)
    assert caught.value.exit_code == 3


def count_to(number, advance):
    for _ in range(number):
        advance(1)
        time.sleep(0.01)
    return number


def test_progress_arrives_during_a_unit_and_results_in_order(pooled):
    shown, numbers = [], [60, 1, 30, 2]
    with shown_on(lambda description, nbytes: nullcontext(shown.append)):
        units = [Unit(partial(count_to, number), number) for number in numbers]
        assert processes.run_in_parallel("", units, 3) == numbers
    assert sum(shown) == sum(numbers) and len(shown) > len(units)


def pid(advance):
    return os.getpid()


@pytest.mark.parametrize("cause", ["no semaphores", "a daemon"])
def test_threads_do_the_work_where_processes_cannot_start(monkeypatch, caplog, cause):
    def no_semaphore(*arguments):
        raise OSError(38, "Function not implemented")

    if cause == "a daemon":
        monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    else:
        monkeypatch.setattr("loky.backend.synchronize._SemLock", no_semaphore)
    environment = dict(os.environ)
    assert processes.run_in_parallel("", [Unit(pid, 2**30)] * 3, 3) == [os.getpid()] * 3
    assert ("Using threads" in caplog.text) == (cause == "no semaphores")
    assert os.environ == environment


# A script with no main guard, whose three units run for as many seconds as it is told.
SCRIPT = """
import os, signal, sys, time
from moeconv.cli.running import run
from moeconv.runtime.processes import run_in_parallel
from moeconv.runtime.workers import Unit

def work(advance):
    os.write(1, b"worker\\n")
    time.sleep(float(sys.argv[1]))

def convert():
    return run_in_parallel("", [Unit(work, 2**30)] * 3, 3)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
print("script", flush=True)
convert() if sys.argv[2] == "a program" else run(convert, lambda results: None, False)
"""


def start_script(tmp_path, seconds, caller):
    """In a folder whose code must not be imported, as a checkpoint's."""
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "checkpoint").mkdir()
    for module in ("loky", "multiprocessing", "signal", "xxhash"):
        (tmp_path / f"checkpoint/{module}.py").write_text(f"print('imported {module}')")
    return subprocess.Popen(
        [sys.executable, tmp_path / "script.py", str(seconds), caller],
        cwd=tmp_path / "checkpoint",
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )


@pytest.mark.parametrize("caller", ["a command", "a program"])
def test_neither_the_script_nor_the_current_folder_is_imported(tmp_path, caller):
    script = start_script(tmp_path, 0, caller)
    output, progress = script.communicate(timeout=100)
    assert (output, script.returncode) == ("script\n" + "worker\n" * 3, 0)
    assert all("GB" in line for line in progress.splitlines())  # and no warning


@pytest.mark.parametrize(
    ("kill", "number", "status", "said"),
    [
        (os.killpg, signal.SIGINT, 130, ["error: Interrupted"]),  # as a terminal sends Ctrl-C
        (os.kill, signal.SIGKILL, -signal.SIGKILL, []),
    ],
)
def test_a_stopped_run_leaves_no_process(tmp_path, kill, number, status, said):
    script = start_script(tmp_path, 100, "a command")
    assert [script.stdout.readline() for _ in range(4)][-1] == "worker\n"
    kill(script.pid, number)
    _, errors = script.communicate(timeout=30)  # every child holds these pipes until it ends
    assert script.returncode == status
    assert [line.partition(".")[0] for line in errors.splitlines()] == said


def test_a_refusal_of_the_plan_leaves_no_process(pooled, tmp_path):
    source = Synthetic("fp8_block", 4, 256, 256, layers=4).write(tmp_path / "source")
    with pytest.raises(moeconv.Refusal, match="--allow-lossy"):
        moeconv.shard(source, tmp_path / "out", backend="deepgemm", workers=3)
