import json
import os
import pty
import re
import shlex
import subprocess

import pytest
from safetensors.torch import load_file

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.outputs import COMMAND, edit_tensors, flip_last_bit, run

COMMANDS = ["check", "shard", "verify", "plan", "inspect", "pad", "merge", "push", "pull", "demo"]


@pytest.fixture
def source(tmp_path):
    return Synthetic(experts=4, hidden=256).write(tmp_path / "model")


def on_a_terminal(*arguments, **environment):
    controller, terminal = pty.openpty()
    plain = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    environment = {**plain, "TERM": "xterm-256color", "COLUMNS": "100", **environment}
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=terminal, stderr=terminal, env=environment
    ):
        os.close(terminal)
        seen = b""
        try:
            while data := os.read(controller, 65536):
                seen += data
        except OSError:  # the other end has closed
            pass
    os.close(controller)
    return seen.decode()


def test_the_demo_shards_704_at_tp_4_and_verifies_it(tmp_path):
    result = run("demo", cwd=tmp_path)
    assert result.returncode == 0
    assert re.findall(r"(\d+) \+ \d+", result.stdout) == ["192", "192", "192", "128"]
    assert "Passed: checksums, bytes, on all of ranks 0-3; reference, on a sample" in result.stdout
    assert "\x1b" not in result.stdout + result.stderr


def test_sizes_may_be_spelled_as_in_vllm(source):
    short, long = (run("plan", source, f"{d}tp", 2, f"{d}dp", 2) for d in ("-", "--"))
    assert short.returncode == 0 and short.stdout == long.stdout


def test_ep_is_the_switch_that_it_is_in_vllm(source):
    switch, size = (run("plan", source, "--tp", 2, *ep) for ep in (["-ep"], ["--ep", 2]))
    assert switch.returncode == 0 and switch.stdout == size.stdout


def test_a_short_flag_takes_its_value_after_an_equals_sign(source, tmp_path):
    assert run("shard", source, "-o=out", "--no-verify", cwd=tmp_path).returncode == 0
    assert (tmp_path / "out/moeconv.json").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan --gpu B200 --launch vllm serve m -tp 8", "after --launch in quotes"),
        ("--json plan m", "Put --json after `plan`"),
        ("plan m -tp 2 -tp4", "No such option.*-tp4"),
        ("plan m --bakend=cutlass", "--bakend.*Did you mean.*--backend"),
        ("plan m --tp", "See `moeconv plan --help`"),
        ("plna m", r"No such command 'plna'. Did you mean 'plan'.* See `moeconv --help`"),
        ("merge shards", "Missing option '--output'"),
    ],
)
def test_a_usage_error_names_what_was_typed(arguments, message):
    result = run(*arguments.split())
    assert result.returncode == 2 and re.search(message, result.stderr)


def test_a_size_may_be_a_whole_float(source):
    assert run("plan", source, "--tp", 2.0).stdout == run("plan", source, "--tp", 2).stdout != ""
    assert "'2.5' is not a whole number" in run("plan", source, "--tp", 2.5).stderr


def test_every_local_command_prints_one_json_document_or_text(source, tmp_path):
    for number, flag in enumerate((["--json"], [])):
        out = tmp_path / f"out{number}"
        for arguments in (
            ("plan", source),
            ("plan", source, "--tp", 8),
            ("inspect", source),
            ("shard", source, "--tp", 8, "-o", out, "--no-verify"),
            ("inspect", out),
            ("verify", out),
            ("merge", out, "-o", f"{out}-merged"),
            ("pad", source, "--tp", 8, "-o", f"{out}-padded"),
        ):
            result = run(*arguments, *flag)
            assert result.returncode == 0, result.stderr
            assert json.loads(result.stdout)["ok"] if flag else result.stdout.count("\n") > 0
            assert ("warning: Padding adds 45%" in result.stderr) == (8 in arguments)


def test_each_kind_of_failure_has_its_exit_status(source, tmp_path):
    out = moeconv.shard(source, tmp_path / "out", verify=False).path
    flip_last_bit(out / "rank-0/layer-000.safetensors")
    for status, arguments in (
        (1, ("verify", out)),
        (2, ("shard", source, "--tp", "many")),
        (2, ("shard", source, "--no-such-flag")),
        (2, ("shard", source, "--tp", 4, "--ep", 3)),
        (2, ("verify", source)),
        (3, ("verify", out, "--source", source, "--kernel")),
    ):
        result = run(*arguments, "--json", env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
        document = json.loads(result.stdout)
        assert (result.returncode, document["exit_code"], document["ok"]) == (status, status, False)
        assert "error: " in result.stderr
        assert "Traceback" not in result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(command):
    assert f"\n    moeconv {command}" in run(command, "--help").stdout


def test_version():
    assert run("--version").stdout == f"moeconv {moeconv.__version__}\n"


def test_a_terminal_gets_a_bar_and_colour_unless_no_color_is_set(source, tmp_path):
    colour = r"\x1b\[(\d+;)*(3[0-8]|9[0-7])(;\d+)*m"
    shown = on_a_terminal("shard", source, "--no-verify", "-o", tmp_path / "a")
    assert re.search(r"Converting.*MB.*/s|Converting.*\?", shown)
    assert re.search(colour, shown)
    plain = on_a_terminal("shard", source, "--no-verify", "-o", tmp_path / "b", NO_COLOR="1")
    assert "Converting" in plain
    assert not re.search(colour, plain)


def test_names_from_a_checkpoint_stay_text(tmp_path):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "[red]\x1b]0;x\x07\n.")] = tensors.pop(name)

    source = Synthetic(experts=2, hidden=256, layers=1).write(tmp_path / "a $(model); 'b'")
    (source / "model.safetensors.index.json").unlink()
    (weights,) = source.glob("*.safetensors")
    edit_tensors(weights, rename)
    assert any("\x1b" in name for name in load_file(weights))
    assert r"[red]\x1b]0;x\x07\n.layers.0" in on_a_terminal("inspect", source)
    command = run("shard", source, "--no-verify", cwd=tmp_path).stdout.splitlines()[-1]
    assert "a $(model); 'b'-trtllm-tp1" in [
        word.removeprefix("./") for word in shlex.split(command)
    ]


@pytest.mark.parametrize(
    "arguments", [["--help"], ["shard", "{source}", "--no-verify", "-o", "{source}-out"]]
)
def test_help_and_conversion_import_no_heavy_library(source, arguments):
    arguments = [argument.format(source=source) for argument in arguments]
    result = run(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +([\w.]+)$", result.stderr, re.MULTILINE))
    assert (result.returncode, "typer" in imported) == (0, True)
    assert not imported & {"torch", "flashinfer", "numba", "ray", "huggingface_hub"}
    assert ("numpy" in imported) == ("shard" in arguments)
