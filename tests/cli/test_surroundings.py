"""The command among dead pipes, full logs, odd locales, low limits and containers."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import moeconv
from moeconv import Refusal
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests, flip_last_bit, run

BROKEN = ["dead pipe", "full", "closed"]


@pytest.fixture
def source(tmp_path):
    return Synthetic(experts=4, hidden=512, intermediate=256).write(tmp_path / "model")


@pytest.fixture
def out(source, tmp_path):
    return moeconv.shard(source, tmp_path / "out", tp=2, verify=False).path


def run_with(broken, descriptors, *arguments):
    def break_streams():
        if broken == "dead pipe":
            reader, target = os.pipe()
            os.close(reader)
        else:
            target = os.open("/dev/full", os.O_WRONLY)
        for descriptor in descriptors:
            os.close(descriptor) if broken == "closed" else os.dup2(target, descriptor)

    return run(*arguments, preexec_fn=break_streams)


@pytest.mark.parametrize("broken", BROKEN)
def test_a_broken_log_changes_no_output_and_no_exit_status(source, out, tmp_path, broken):
    def status(*arguments):
        return run_with(broken, (1, 2), *arguments).returncode

    assert status("shard", source, "--tp", 2, "--no-verify", "-o", tmp_path / "again") == 0
    assert digests(tmp_path / "again") == digests(out)
    assert (status("verify", out), status("--help"), status("verify", "--no-such")) == (0, 0, 2)
    flip_last_bit(out / "rank-0/layer-000.safetensors")
    assert (status("verify", out), status("verify", out, "--json")) == (1, 1)


@pytest.mark.parametrize("broken", BROKEN)
def test_a_lost_result_is_an_error_only_as_json(out, broken):
    as_json, as_text = (run_with(broken, (1,), "verify", out, *flag) for flag in (["--json"], []))
    assert (as_json.returncode, as_text.returncode) == (3, 0)
    assert "error: The command is done, but its result could not be printed" in as_json.stderr
    assert ("could not be printed" in as_text.stderr) == (broken != "dead pipe")
    assert "Traceback" not in as_json.stderr + as_text.stderr
    only_log = run_with(broken, (2,), "verify", out, "--json")
    assert only_log.returncode == 0 and json.loads(only_log.stdout)["ok"]


def test_sigterm_ends_a_containers_first_process(tmp_path):
    if subprocess.run("unshare -rpf true", shell=True, check=False).returncode:
        pytest.skip("needs user namespaces")
    started = tmp_path / "started"
    script = (
        "import time, moeconv; from moeconv.cli import main\n"
        f"moeconv.demo = lambda: (open({str(started)!r}, 'w'), time.sleep(60))\n"
        "main()"
    )
    with subprocess.Popen(["unshare", "-rpf", sys.executable, "-c", script, "demo"]) as process:
        while not started.exists() and process.poll() is None:
            time.sleep(0.02)
        first = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
        os.kill(int(first), signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM


def test_a_name_that_the_locale_cannot_spell_has_a_remedy_that_works(source, tmp_path):
    (source / "许可证.txt").write_text("A licence.")
    out = moeconv.shard(source, tmp_path / "out", verify=False).path
    ascii_only = {**os.environ, "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "LC_ALL": "C"}
    result = run("verify", out, env=ascii_only)
    assert result.returncode == 3 and "Traceback" not in result.stderr
    assert r"\u8bb8\u53ef\u8bc1.txt" in result.stderr and "Set PYTHONUTF8=1" in result.stderr
    assert run("verify", out, env={**ascii_only, "PYTHONUTF8": "1"}).returncode == 0


@pytest.mark.parametrize("name", ["a\0b", "a\ud800b"])
def test_what_can_be_no_path_is_refused(source, out, tmp_path, name):
    path = str(tmp_path / name)
    for command in (
        lambda: moeconv.shard(source, path),
        lambda: moeconv.shard(path, tmp_path / "new"),
        lambda: moeconv.pad(source, path, tp=8),
        lambda: moeconv.merge(out, path),
        lambda: moeconv.verify(path),
        lambda: moeconv.inspect(path),
        lambda: moeconv.demo(path),
    ):
        with pytest.raises(Refusal):
            command()
    assert sorted(os.listdir(tmp_path)) == ["model", "out"]


def test_too_many_open_files_has_a_remedy_that_works(source, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))

    arguments = ("shard", source, "--tp", 32, "--no-verify", "-o", tmp_path / "out")
    result = run(*arguments, preexec_fn=limit)
    assert result.returncode == 3 and "`ulimit -n`" in result.stderr
    assert run(*arguments).returncode == 0
