"""Launches that are whole scripts. bash says what they would give the engine."""

import io
import json
import os
import re
import shlex
import subprocess
import sys

import pytest

import moeconv
from moeconv import Refusal
from moeconv.launch.manifest_text import LONGEST
from moeconv.launch.reading import read_workers
from tests.engines.harness.models import Recipe

WHOLE = Recipe("nvfp4", intermediate=256, quantized=())
NOT_SET = 'if [ -n "$SOME" ]; then'

SCRIPTS = [
    "TP=2\nexec vllm serve m -tp $TP --port ${PORT:-80}",
    'A=1; B=$(( (A + 3) * 3 / 6 )); export TP="${B}"; vllm serve m "-tp=$TP"',
    'vllm serve m -tp "${TP:-${OTHER:-$((1 + 1))}}" 2>&1 | cat',
    ': "${TP:=2}"; TP=4 vllm serve m -tp $TP',
    "cd / && TP=2 && vllm serve m -tp $TP",
    "MORE=; SIZES='-tp 2'; SIZES+=' -ep'; vllm serve m $SIZES $MORE",
    'SIZES=(\n  -tp 4  # it\'s too many\n)\nSIZES+=(-tp "2")\nvllm serve m "${SIZES[@]}"',
    'M=m; CMD=(\n vllm serve "$M"\n -tp 2\n)\nprintf %s "${CMD[@]}" >&2\n'
    'true "${CMD[@]}"\n"${CMD[@]}" &',
    'N=8; if [ $N -gt 8 ]; then TP=8; elif [[ $N == 1 || "$N" = 8 ]]; then TP=2; else TP=1; fi\n'
    "vllm serve m -tp $TP",
    "TP=2; [ $TP = 4 ] && TP=8; (( TP > 1 )) || { TP=1; X=1; }; vllm serve m -tp $TP",
    "TP=2; [ $TP = 2 ] || TP=8 && EP=-ep; vllm serve m -tp $TP $EP",
    f'A=(); {NOT_SET} A+=(--seed "$X"); B="--seed 1"; fi; vllm serve m -tp 2 "${{A[@]}}" $B',
    f"{NOT_SET} TP=2; else TP=2; fi; vllm serve m -tp $TP",
    "cat > /dev/null <<'END'\nit's not vllm serve other\nEND\nvllm serve m -tp 2",
    'D="$(dirname "$(pwd)")"; vllm serve m -tp 2 --seed $((${X:-0} * (Y + 1))) --port 1\n'
    'if [[ -z $D || -n $D ]]; then echo vllm serve done >&2; fi',
    "TP=2; EP=1; if [[ ! -z $EP && $TP ]]; then A=-ep; fi; vllm serve m -tp $TP $A",
    'TP=4; TP=2; start() { local N=$TP; vllm serve m -tp $N; }\nN=1; start',
    "export TP=2; bash -c 'vllm serve m -tp $TP'",
    "TP=4; N=2; env MORE=-ep DP=$N bash -c 'vllm serve m -tp ${TP:-1} -dp ${DP:-1} $MORE'",
    "N=2; if [ $N = 4 ]; then bash -c 'vllm serve m -tp 4'; else sh -c 'vllm serve m -tp 2'; fi",
    """bash -c 'TP=2; exec vllm serve m -tp $TP'""",
    '''bash -ec "TP=2; vllm serve m -tp \\$TP --x '{\\"a\\": 1}'"''',
]  # fmt: skip


@pytest.fixture
def planned(model):
    return lambda launch: moeconv.plan(model(WHOLE).folder, "/out", launch=launch, gpu="B200")


@pytest.fixture
def started(tmp_path):
    """The variable and the arguments that a script gives the engine."""
    (program := tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$MOECONV_SHARDS" "$@"')
    program.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def run(script):
        done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True)
        return done.stdout.decode().splitlines()

    return run


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_is_read_and_rewritten_as_bash_runs_it(planned, started, script):
    _, *words = started(script)
    made, plain = planned(script), planned(["vllm", *words])
    assert made.manifest.parallel == plain.manifest.parallel
    assert made.manifest.parallel.ranks == 2
    assert started(made.serve_command) == ["/out", *words]
    assert started(made.standalone_command) == started(plain.standalone_command)


@pytest.mark.parametrize(
    "script",
    [
        "IMAGE=vllm/vllm-openai:v0.31.0\ndocker run $IMAGE m -tp 2",
        'export IMAGE=vllm/vllm-openai:v0.31.0; docker pull $IMAGE; docker run "$IMAGE" m -tp 2',
        "srun --container-image=vllm/vllm-openai:v0.31.0 ray start &\nvllm serve m -tp 2",
        "vllm serve --help | grep -q moe; vllm serve --help=all; vllm serve m -tp 2",
    ],
)
def test_what_starts_no_server_is_no_worker(planned, script):
    assert planned(script).manifest.parallel.ranks == 2


def test_every_worker_in_quotes_is_read_and_rewritten(planned, started):
    script = (
        "bash -c 'vllm serve m -ep -dp 2'\nvllm serve m -ep -dp 4\nsh -c 'vllm serve m -ep -dp 8'"
    )
    made = planned(script)
    assert [each.engine_args.parallel.ep for each in read_workers(script)] == [2, 4, 8]
    assert started(made.serve_command) == [word or "/out" for word in started(script)]
    assert started(made.standalone_command).count("/out") == 3


def test_a_worker_that_cannot_be_read_is_said_to_be_left_out(planned):
    script = 'pkill -f "vllm serve"\nvllm serve m &\nssh node "vllm serve m -tp $TP"'
    assert re.findall(r"[Ll]ine (\d+)", str(planned(script).launch.notes)) == ["3"]


def test_an_images_own_command_is_a_worker_beside_another():
    workers = read_workers("docker run -d vllm/vllm-openai m -tp 2\nvllm serve m -tp 4")
    assert [each.engine_args.parallel.tp for each in workers] == [2, 4]


@pytest.mark.parametrize(
    ("script", "variable", "value"),
    [
        ("vllm serve m -tp $TP", "TP", "2"),
        ("vllm serve m -ep -dp $((NODES * 2)) --port 1", "NODES", "1"),
        ('N=$GPUS; A=(-tp "$N"); vllm serve m "${A[@]}"', "GPUS", "2"),
        (
            "cat > a.yaml <<END\ntensor-parallel-size: $N\nEND\nvllm serve m --config a.yaml",
            "N",
            "2",
        ),
        ("docker run -e TP=$N image bash -c 'vllm serve m -tp ${TP:-1}'", "N", "2"),
        ("[ $WIDE ] && export A=-tp=2; bash -c 'vllm serve m $A'", "WIDE", "1"),
        ("vllm serve m -tp 2 --trust-remote-code $MORE", "MORE", ""),
        ('A=; if [ "$WIDE" = 1 ]; then A="-dp 2 -ep"; fi; vllm serve m $A', "WIDE", "1"),
        ('[ "${WIDE:-0}" = 1 ] && A=(-tp 2); vllm serve m "${A[@]}"', "WIDE", "1"),
        ('if [ "$WIDE" ]; then TP=2; else TP=1; fi; vllm serve m -tp $TP', "WIDE", "1"),
    ],
)
def test_a_variable_that_bears_on_the_experts_is_named(
    planned, monkeypatch, script, variable, value
):
    monkeypatch.setenv(variable, "4")  # the server's environment is another
    with pytest.raises(Refusal, match=f"`{variable}=VALUE` on a line before"):
        planned(script)
    assert planned(f"{variable}={value}\n{script}").manifest.parallel.ranks == 2


@pytest.mark.parametrize(
    "script",
    [
        f"TP=2; {NOT_SET} TP=4; fi",
        "TP=2; case $X in a) TP=4 ;; *) TP=1 ;; esac",
        "TP=2; grep -q a b && { X=1; TP=4; }",
        "TP=2; for TP in 1 4; do :; done",
        "TP=2; read TP",
        "TP=2; printf -v TP 4",
        'TP=2; eval "TP=4"',
        "TP=2; ((TP += 2))",
        "TP=2; (TP=4)",
        "TP=$(nproc)",
        "TP=2; function more {\n TP=4\n}",
    ],
)
def test_a_size_that_the_script_may_change_is_not_guessed(planned, script):
    with pytest.raises(Refusal, match=r"--tensor-parallel-size as \$TP"):
        planned(f"{script}\nvllm serve m -tp $TP")


@pytest.mark.parametrize("head", ["start() {", "start ()\n{", "function start {"])
def test_a_size_that_changes_before_its_function_is_called_is_not_guessed(planned, head):
    with pytest.raises(Refusal, match=r"--tensor-parallel-size as \$TP"):
        planned(f"TP=2\n{head}\n {{ :; }}\n vllm serve m -tp $TP\n}}\nTP=4; start")


def test_an_array_that_is_not_known_stays_so_when_it_grows(planned):
    with pytest.raises(Refusal, match="may hold flags"):
        planned('read -ra A <<< "$MORE"; A+=(--port 1); vllm serve m "${A[@]}"')


def test_a_default_is_said_to_be_assumed(planned):
    made = planned('vllm serve m -tp ${TP:-2} --port ${PORT:-1} ${MORE:-} "$@"')
    assert re.findall(r"does not set (\S+),", str(made.launch.notes)) == ["TP", "MORE", "$@"]


def test_a_config_that_the_script_writes_twice_is_not_guessed(planned):
    writes = (f"cat <<END > a.yaml\ntensor-parallel-size: {size}\nEND\n" for size in (2, 4))
    with pytest.raises(Refusal, match="in more ways than one"):
        planned(f"{NOT_SET} {'else '.join(writes)}fi; vllm serve m --config ./a.yaml")


def test_an_array_is_taken_without_its_call(planned, started):
    printed = planned("CMD=(\n  vllm serve m\n  -tp 2\n)").serve_command
    assert started(f'{printed}\n"${{CMD[@]}}"') == ["/out", "serve", "m", "-tp", "2"]


@pytest.mark.parametrize(
    ("command", "model_flag"),
    [
        ("python3 -m dynamo.vllm --model m -tp 2 --dyn-tool-call-parser x --headless", "--model"),
        (
            "python -m dynamo.sglang --model-path m --tp 2 --dp 2 --enable-dp-attention",
            "--model-path",
        ),
    ],
)
def test_dynamo_gets_its_own_command_back(planned, command, model_flag):
    made = planned(command)
    assert (made.manifest.moe_tp, made.serve_command) == (2, f"MOECONV_SHARDS=/out {command}")
    assert made.standalone_command.startswith(command.replace(" m ", " /out "))
    assert f"{model_flag} /out" in made.standalone_command


def test_dynamos_own_config_files_are_read(planned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text("prefill: {tp-size: 4}\ndecode: {tp-size: 2}")
    (tmp_path / "a.json").write_text('{"tensor_parallel_size": 2}')
    for flags in (
        "sglang --model m --disagg-config a.yaml --disagg-config-key=decode",
        "vllm --model m --engine-config-json a.json",
    ):
        assert planned(f"python -m dynamo.{flags}").manifest.moe_tp == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_way_to_give_a_command_is_the_same(planned, tmp_path, monkeypatch, encoding):
    words = ["vllm", "serve", "m", "-tp", "2", "--x", '{"a": "b c"}', "--y", ""]
    data = f"{shlex.join(words)}\r\n".encode(encoding)
    (file := tmp_path / "a #1").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    for given in (f"@{file}", file, "-", words, json.dumps(words), json.dumps(words, indent=1)):
        assert shlex.split(planned(given).serve_command) == ["MOECONV_SHARDS=/out", *words]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("@nowhere", "cannot be read: No such file"),
        ("@/", "cannot be read"),
        ("@/dev/null", "is empty"),
        ("@/dev/zero", "the limit is"),
        ([], "no command"),
        (5, "neither text nor a list"),
        pytest.param("a: " + "b" * LONGEST, "the limit is", id="long"),
        pytest.param("A=x;" + "A=$A$A;" * 60 + "vllm serve m", "written out", id="doubled"),
        pytest.param("A=(x);" + 'A+=("${A[@]}");' * 60, "written out", id="doubled array"),
        pytest.param("if a; then " * 60, "inside each other", id="deep"),
        pytest.param("vllm serve m -tp " + "${A:-" * 2000 + "}" * 2000, "not expand", id="nested"),
        ("vllm serve m -tp $((9 ** 9 ** 9))", "not expand"),
        ("vllm serve m -tp $((1 / 0))", "not expand"),
        ("A=(vllm serve m", "not closed"),
        ('command: [vllm, serve, m, "-tp 2"]', "-tp and its value in one word"),
        ('sglang serve m "--tp-size 2 --port 1"', "--tp-size and its value in one word"),
        pytest.param("vllm serve m &\n" * 40, "40 workers", id="workers"),
    ],
)
def test_what_cannot_be_read_is_refused(given, message):
    with pytest.raises(Refusal, match=message):
        read_workers(given)


def test_the_package_lists_its_functions():
    assert {"shard", "plan", "verify"} <= set(dir(moeconv))
