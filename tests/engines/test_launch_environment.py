"""Which variables reach the engine. Where it can run them, bash says."""

import os
import subprocess

import pytest

from tests.engines.harness.pasted import parse_launch

NAME = "MOECONV_SHARDS"


@pytest.mark.parametrize("inherited", [None, "mine"])
@pytest.mark.parametrize(
    "script",
    [
        "%",
        "@=a %",
        "@=a\n%",
        "@=a true; %",
        "@=a; export @; %",
        "export @; @=a; %",
        "O=a; declare -x @=$O; %",
        "export @=a; unset @; %",
        "export @=a; unset @; @=b; %",
        "export @=a; export -n @; %",
        "set -ea; @=a; set +a; %",
        "set -o allexport; set +o allexport; @=a; %",
        "set -euo pipefail; @=a; %",
        "N=1; if [ $N = 2 ]; then export @=a; fi; %",
        "%; export @=a",
        "@=a env -i %",
        "env -i @=a %",
        "export @=a; env -u @ %",
        "O=a; env @=$O bash -c '%'",
        "export @=a; bash -c 'unset @; %'",
        "export @=a; env -i /bin/sh -c '%'",
    ],
)
def test_the_variable_is_read_and_set_as_bash_passes_it(tmp_path, script, inherited):
    (program := tmp_path / "vllm").write_text(f'#!/bin/sh\nprintf %s "${NAME}"')
    program.chmod(0o755)

    def seen(text):
        environment = {"PATH": os.environ["PATH"]} | ({NAME: inherited} if inherited else {})
        return subprocess.check_output(["bash", "-c", text], env=environment, text=True) or None

    script = script.replace("@", NAME).replace("%", f"{program} serve m")
    launch = parse_launch(script)
    assert launch.named_shards(inherited) == seen(script)
    assert seen(launch.host.printed([launch.with_shards("/out")[0]])[0]) == "/out"


@pytest.mark.parametrize(
    ("start", "reaches"),
    [
        ("srun --export=ALL,@=a,B=c", True),
        ("srun --export @=a", True),
        ("@=a srun -N 2", True),
        ("@=a srun --export=B,@", True),
        ("@=a srun --export=NONE", False),
        ("docker run --env=@=a image", True),
        ("docker run -e@=a image", True),
        ("sudo docker run --env @=a --name ray -v /etc/ssh:/etc/ssh image", True),
        ("@=a docker run -e @ image", True),
        ("docker run image env @=a", True),
        ("@=a docker run image", False),
        ("@=a sudo docker run -e @ image", False),
        ("docker run --label @=a image", False),
        ("@=a sudo", False),
        ("@=a sudo -E", True),
        ("@=a sudo --preserve-env=B,@", True),
        ("sudo @=a", True),
        ("export @=a; ssh node", False),
        ("@=a mpirun -x @", True),
        ("@=a apptainer exec a.sif", True),
        ("@=a apptainer exec --cleanenv a.sif", False),
        ("APPTAINERENV_@=a apptainer exec -e a.sif", True),
        ("apptainer exec --env B=c,@=a a.sif", True),
    ],
)
@pytest.mark.parametrize("command", ["vllm serve m", "bash -c 'vllm serve m'"])
def test_a_launcher_passes_on_only_some(start, reaches, command):
    for name in ("VLLM_USE_DEEP_GEMM", NAME):
        launch = parse_launch(f"{start.replace('@', name)} {command}")
        assert launch.engine_args.environment.get(name) == ("a" if reaches else None)
    printed, _ = launch.host.printed([launch.with_shards("/out")[0]])
    assert parse_launch(printed).named_shards(None) == "/out"


@pytest.mark.parametrize(("start", "value"), [("", "a"), ("@=b;", "b"), ("unset @;", None)])
def test_a_containers_script_starts_with_its_env(start, value):
    manifest = f"command: [sh, -c, '{start} vllm serve m']\nenv: [{{name: @, value: a}}]"
    launch = parse_launch(manifest.replace("@", NAME))
    assert launch.named_shards("mine") == value
    printed, _ = launch.host.printed([launch.with_shards("/out")[0]])
    assert parse_launch(printed).named_shards(None) == "/out"


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("% --async-scheduling $EXTRA", "$EXTRA. It is taken as the value of --async-scheduling"),
        ("TP=4; source ./site.env; % -tp $TP", "`source ./site.env`"),
        ("TP=4; . ./site.env; % -tp $TP", "`. ./site.env`"),
        ('TP=4; eval "$(settings)"; % -tp $TP', "`eval`"),
        ("TP=4; export $(cat .env); % -tp $TP", "`export $(cat .env)`"),
        ("docker run --env-file a image %", "`--env-file`"),
        (f"{NAME}=a sudo %", f"sets {NAME} where it does not reach"),
        ("VLLM_USE_DEEP_GEMM=0\n%", "sets VLLM_USE_DEEP_GEMM where it does not reach"),
        ("VLLM_PORT=1; % --port $VLLM_PORT --host $H --max-model-len $N; . ./later", None),
    ],
)
def test_what_is_assumed_is_said(script, said):
    notes = parse_launch(script.replace("%", "vllm serve m")).assumptions
    assert [said in note for note in notes] == ([True] if said else [])
