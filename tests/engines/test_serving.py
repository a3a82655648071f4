"""What `shard` and `pad` say about serving. The folders beside this one hold the engines to it."""

import json
import os
import shlex
import subprocess

import pytest

import moeconv
from moeconv.engines.serving import ENGINES, serve_command
from moeconv.targets import find_target
from tests.engines.harness.models import Recipe, name

NVFP4 = Recipe("nvfp4", intermediate=192, experts=6)
FP8_BLOCK = Recipe("fp8_block", intermediate=128)
MODELOPT_BLOCK = Recipe("fp8_block_modelopt", intermediate=128, quantized=("o_proj",))
MODELOPT_MXFP4 = Recipe("mxfp4_modelopt", intermediate=128)


def config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("recipe", "options", "command"),
    [
        (
            NVFP4,
            {"tp": 4},
            "vllm serve OUT --load-format moeconv --tensor-parallel-size 4 "
            "--moe-backend flashinfer_trtllm",
        ),
        (
            FP8_BLOCK,
            {"dp": 2, "ep": 2, "backend": "deepgemm", "arch": "sm90"},
            "VLLM_USE_DEEP_GEMM_E8M0=0 vllm serve OUT --load-format moeconv "
            "--tensor-parallel-size 1 --data-parallel-size 2 --enable-expert-parallel "
            "--moe-backend deep_gemm",
        ),
        (
            NVFP4,
            {"tp": 2, "dp": 2, "ep": 2, "engine": "sglang"},
            "sglang serve --model-path OUT --tp-size 4 "
            "--attn-dp-size 2 --ep-size 2 --moe-runner-backend flashinfer_trtllm",
        ),
    ],
    ids=["vllm", "vllm-deepgemm", "sglang"],
)
def test_command(sharded, recipe, options, command):
    assert serve_command(sharded(recipe, **options).manifest, "OUT") == command


def test_a_location_and_a_revision_stay_one_word_each(sharded):
    manifest = sharded(NVFP4, tp=4).manifest
    words = shlex.split(serve_command(manifest, "-it's $(here); too", "-a branch"))
    assert words[2:4] == ["./-it's $(here); too", "--revision=-a branch"]


@pytest.mark.parametrize(
    "folder",
    ["模型\u3000v2", "a\xa0b", "it's\n\\n", "\x1b[2J1", "\u202egnp", os.fsdecode(b"\xff7"), "é ~"],
    ids=ascii,
)
def test_a_shell_reads_the_true_folder_from_a_command_that_is_all_printable(sharded, folder):
    command = serve_command(sharded(NVFP4, tp=4).manifest, folder)
    assert command.isprintable()
    script = f'vllm() {{ printf %s "$2"; }}; {command}'
    assert subprocess.check_output(["bash", "-c", script]) == os.fsencode(folder)


@pytest.mark.parametrize(
    ("recipe", "options", "reason"),
    [
        (NVFP4, {"tp": 4, "ep": 2}, "Give --ep 4, or no --ep, or --engine sglang"),
        (NVFP4, {"ep": 4}, "an EP size that divides 6"),
        (NVFP4, {"backend": "cutile"}, "Give --backend portable."),
        (NVFP4, {"align_hidden": 512}, "hidden size of 256, not 512"),
        (Recipe("nvfp4", hidden=320), {"backend": "cutlass"}, "hidden size of 320, not 384"),
        (Recipe("fp8_tensor", intermediate=64), {"engine": "sglang"}, "Add --align 128"),
        (Recipe("mxfp4", "gpt_oss", intermediate=128), {"backend": "deepgemm"}, "their biases"),
        (MODELOPT_MXFP4, {"engine": "sglang"}, "gpt-oss's activation"),
        (Recipe("mxfp4_modelopt", quantized=("o_proj",)), {}, "also quantizes model.layers.0"),
        (Recipe("nvfp4", "mixtral", intermediate=64), {"engine": "sglang"}, "without a MoE kernel"),
        (MODELOPT_BLOCK, {"engine": "sglang"}, "--engine vllm"),
    ],
    ids=name,
)
def test_what_an_engine_cannot_load_is_said_in_place_of_a_command(sharded, recipe, options, reason):
    out = sharded(recipe, **{"backend": "trtllm"} | options)
    assert reason in out.manifest.unservable
    assert out.serve_command is None


def test_modelopts_block_fp8_is_renamed_for_the_experts_and_the_linears(sharded):
    written = config(sharded(MODELOPT_BLOCK).path)["quantization_config"]
    assert written["quant_algo"] == "MIXED_PRECISION"
    assert set(written["quantized_layers"]) == {
        f"model.layers.{n}.{module}"
        for n in (0, 1)
        for module in ("mlp.experts", "self_attn.o_proj")
    }


def test_merge_gives_back_the_sources_name(model, sharded, tmp_path):
    out = sharded(MODELOPT_MXFP4)
    assert config(out.path)["quantization_config"] == {"quant_method": "mxfp4"}
    moeconv.merge(out.path, tmp_path / "merged")
    assert config(tmp_path / "merged") == config(model(MODELOPT_MXFP4).folder)


def test_a_name_that_the_engine_knows_is_left_alone(model, sharded):
    assert config(sharded(FP8_BLOCK).path) == config(model(FP8_BLOCK).folder)


def test_a_padded_checkpoint_keeps_a_name_that_the_engine_does_not_know(model, tmp_path):
    padded = moeconv.pad(model(MODELOPT_BLOCK).folder, tmp_path / "out", tp=2, backend="trtllm")
    assert padded.serve_command is None
    assert "FP8_PB_WO" in padded.unservable and "moeconv shard" in padded.unservable


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_each_route_is_for_a_target_that_exists(engine):
    for backend, format in engine.bindings:
        assert any(find_target(backend, arch, engine.name, format) for arch in ("sm90", "sm100"))
