"""Where the stock engine is right, the command stays its user's, behind MOECONV_SHARDS."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest

import moeconv
from moeconv import Refusal
from moeconv.engines.kv_identity import identity_problem
from moeconv.engines.serving import same_configs
from moeconv.shards.reading import Shards
from tests.engines.harness.models import Recipe

WHOLE = Recipe("nvfp4", intermediate=256, quantized=())
PADDED = Recipe("nvfp4", intermediate=176, quantized=())  # TP 2 splits a scale block
UNEQUAL = Recipe("nvfp4", intermediate=256, up_to_gate=1 / 1.5, quantized=())
OUT = "/it's $out"
SET = f"MOECONV_SHARDS={shlex.quote(OUT)}"


@pytest.fixture
def planned(model):
    def plan(command, recipe=WHOLE, out=OUT, **options):
        return moeconv.plan(model(recipe).folder, out, launch=command, gpu="B200", **options)

    return plan


@pytest.mark.parametrize(
    "printed",
    [
        "@ vllm serve m -tp 2 --load-format fastsafetensors --tokenizer m",
        "@ A=1 nohup srun -N 2 vllm serve m \\\n  --revision v2 > log &",
        "@ python -u -m sglang.launch_server --model m --enforce-shared-experts-fusion",
        "cd /srv && @ vllm serve $MODEL",
        "export A=1\ntime @ vllm serve m",
        "docker run -e @ --gpus all vllm/vllm-openai --model m",
        "sudo /bin/podman container run -e @ image sglang serve m",
        "apptainer exec --env @ --cleanenv image.sif vllm serve m",
        "sudo -u me env @ vllm serve m",
        "srun --export=NONE env @ python3 -u -m sglang.launch_server --model m",
    ],
)
def test_the_variable_goes_where_it_reaches_the_engine(planned, printed):
    command = re.sub(r"(-e |--env |env )?@ ", "", printed)
    assert planned(command).serve_command == printed.replace("@", SET)
    again = planned(printed.replace("@", "MOECONV_SHARDS=org/old@v1"))
    assert again.serve_command == printed.replace("@", SET)
    assert "MOECONV_SHARDS" not in again.standalone_command


@pytest.mark.parametrize(
    "start",
    [
        "",
        "MOECONV_SHARDS=old",
        "export MOECONV_SHARDS=old;",
        "MOECONV_SHARDS=old;",
        "MOECONV_SHARDS=old env -i",
        "env -i MOECONV_SHARDS=old",
    ],
)
def test_a_shell_gives_the_engine_these_shards_or_none(planned, tmp_path, start):
    (program := tmp_path / "vllm").write_text('#!/bin/sh\nprintf %s "$MOECONV_SHARDS|$2"')
    program.chmod(0o755)

    def seen(command):
        environment = {"PATH": os.environ["PATH"]}
        return subprocess.check_output(["bash", "-c", command], env=environment, text=True)

    made = planned(f"{start} {shlex.quote(str(program))} serve m".replace("-i", "-i PATH=/usr/bin"))
    assert (seen(made.serve_command), seen(made.standalone_command)) == (f"{OUT}|m", f"|{OUT}")


@pytest.mark.parametrize(
    ("recipe", "align", "stock", "kept"),
    [(WHOLE, 1, "right", True), (WHOLE, 256, "right", False), (UNEQUAL, 1, "wrong", True)],
    ids=["whole", "padded", "unequal"],
)
def test_the_output_replaces_the_model_unless_nothing_changes(
    model, tmp_path, monkeypatch, recipe, align, stock, kept
):
    monkeypatch.chdir(tmp_path)
    command = f"vllm serve {shlex.quote(str(model(recipe).folder))} -tp 2"
    made = moeconv.shard(out="out", launch=command, gpu="B200", align=align, verify=False).to_json()
    assert made["launch"]["stock"] == stock
    output = Shards.open("out")
    assert same_configs(output.served_config(), output.source_config()) == kept
    assert made["standalone_command"].startswith("vllm serve out -tp 2 --served-model-name")
    own = f"MOECONV_SHARDS={shlex.quote(str(tmp_path / 'out'))} {command}"
    assert made["serve_command"] == (
        own if kept and stock == "right" else made["standalone_command"]
    )


def test_a_command_for_another_model_gets_the_output_in_its_place(model, planned, out):
    other = shlex.quote(str(model(PADDED).folder))
    assert planned(f"vllm serve {other}").serve_command.startswith("vllm serve '/it")
    assert planned("vllm serve --port 1").serve_command.startswith("vllm serve '/it")
    moeconv.shard(model(WHOLE).folder, out, tp=1, verify=False)
    again = moeconv.plan(launch=f"vllm serve {shlex.quote(str(out))} -tp 2", gpu="B200")
    assert again.serve_command == again.standalone_command


def test_the_commands_model_may_be_a_copy_of_the_source_or_of_its_shards(model, planned, tmp_path):
    copy = shutil.copytree(model(WHOLE).folder, tmp_path / "copy")
    command = f"vllm serve {shlex.quote(str(copy))} -tp 2"
    shards = moeconv.shard(model(WHOLE).folder, tmp_path / "tp1", tp=1, verify=False).path
    resharded = moeconv.plan(shards, OUT, launch=command, gpu="B200")
    assert planned(command).serve_command == resharded.serve_command == f"{SET} {command}"


def test_sglang_is_given_no_flag_for_a_shared_expert(planned):
    made = planned("sglang serve m --tp 2", Recipe("nvfp4", "deepseek_v3", intermediate=256))
    assert made.serve_command == f"{SET} sglang serve m --tp 2"
    assert "fus" not in f"{made.standalone_command} {made.launch.notes}"


def connector(name, **more):
    return f"--kv-transfer-config '{json.dumps({'kv_connector': name, **more})}'"


@pytest.mark.parametrize(
    "command",
    [
        f"vllm serve m -tp 2 {connector('NixlConnector')}",
        f"vllm serve m {connector('MooncakeStoreConnector')}",
        "vllm serve m "
        + connector("MultiConnector", extra={"connectors": [{"kv_connector": "LMCacheV1"}]}),
        "vllm serve m --kv-transfer-config.kv_connector Unheard",
        'vllm serve m --kv-transfer-config "$KV"',
        "vllm serve m --kv-offloading-size 8 --kv-offloading-backend lmcache",
        "sglang serve m --enable-lmcache --moe-runner-backend flashinfer_cutlass",
        "sglang serve $M --hicache-storage-backend file --moe-runner-backend flashinfer_cutlass",
    ],
)
def test_a_connector_needs_a_name_for_a_replaced_model(planned, command):
    assert planned(command).serve_command == f"{SET} {command}"
    sizes = "" if "-tp" in command else " --tensor-parallel-size 2"
    with pytest.raises(Refusal, match="knows the model by its path") as refused:
        planned(command + sizes, PADDED, "shards")
    name = re.search(r"-o (\S+),", refused.value.remedy)[1]
    assert f" {name} " in planned(command + sizes, PADDED, name).serve_command


def test_that_name_is_equal_for_one_model_and_distinct_for_two(model, tmp_path):
    def name(source, tp, verb=moeconv.shard):
        command = f"vllm serve m -tp {tp} {connector('MooncakeStoreConnector')}"
        with pytest.raises(Refusal) as refused:
            verb(source, tmp_path / f"tp{tp}", launch=command, gpu="B200")
        return shlex.split(re.search(r"-o (.+), a name", refused.value.remedy)[1])[0]

    source = model(UNEQUAL).folder
    copy = shutil.copytree(source, tmp_path / "copy")
    assert name(source, 1) == name(copy, 2) != name(model(PADDED).folder, 2)
    assert name(model(PADDED).folder, 2, moeconv.pad) == name(model(PADDED).folder, 2)
    made = moeconv.shard(source, name(source, 1), verify=False)
    mark = made.manifest.source.fingerprint
    assert not identity_problem(str(made.path), mark) and identity_problem("shards", mark)


@pytest.mark.parametrize(
    "command",
    [
        f"vllm serve m -dp 2 -ep {connector('NixlConnector')}",  # prefill and decode share it
        f"vllm serve m -tp 2 {connector('OffloadingConnector')}",
        "sglang serve m --disaggregation-mode decode --hicache-storage-backend file",
    ],
)
def test_a_connector_that_needs_no_such_name(planned, command):
    made = planned(command, WHOLE, "shards", align=512)
    assert " shards " in made.serve_command


@pytest.mark.parametrize("quantized", [(), ("shared",)])
def test_but_for_one_that_it_would_cast_to_fp8(model, planned, quantized):
    recipe = Recipe("fp8_block", "deepseek_v3", 128, experts=256, quantized=quantized)
    made = planned("sglang serve m --moe-runner-backend triton", recipe)
    assert made.launch.stock == ("right" if quantized else "wrong")
    own = moeconv.plan(model(recipe).folder, tp=1, engine="sglang", backend="portable", gpu="H200")
    for command in (made.serve_command, own.serve_command):
        assert ("--disable-shared-experts-fusion" in command) == (not quantized)


@pytest.mark.parametrize("recipe", [WHOLE, UNEQUAL], ids=["whole", "unequal"])
def test_weights_from_a_preloading_process_keep_their_load_format(model, out, recipe):
    command = "vllm serve m --load-format ipc_cache --enable-sleep-mode"
    made = moeconv.shard(model(recipe).folder, out, launch=command, gpu="B200", verify=False)
    assert re.findall(r"--load-format (\S+)", made.serve_command) == ["ipc_cache"]


def test_weight_transfer_needs_the_sources_own_sizes(planned):
    command = "vllm serve m -tp 2 --weight-transfer-config.backend nccl"
    assert planned(command).serve_command == f"{SET} {command}"
    with pytest.raises(Refusal, match="Leave out --weight-transfer-config"):
        planned(command, PADDED)
