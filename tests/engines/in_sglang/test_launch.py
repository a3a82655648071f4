"""`--launch` against SGLang's own parser and its choice of kernel."""

import argparse
import shlex

import pytest
from sglang.srt import runtime_context
from sglang.srt.server_args import ServerArgs, prepare_server_args
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

import moeconv
from moeconv.checkpoint.files.config import Config
from moeconv.launch.sglang import SYNTAX
from moeconv.stores.store import Folder
from tests.engines.harness import launches, sglang_rank, sweep
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.pasted import parse_launch


def parser():
    ServerArgs.add_cli_args(made := argparse.ArgumentParser())
    return made


def parsed_by_sglang(flags):
    return parser().parse_args(shlex.split(flags))


def test_no_flag_of_sglangs_is_taken_for_another_or_for_a_mistake():
    launches.assert_flags_are_told_apart(SYNTAX, parser())


@pytest.mark.parametrize(
    "flags",
    [
        "--model-path m --tp 4",
        "--model m --tensor-parallel-size=8 --ep 2",
        "--model-path m --tp-size 8 --expert-parallel-size 8 --moe-runner-backend=triton",
        "--trust-remote-code --tp-size 2 --model-path m --tp-size 4 --moe-runner marlin",
        "--model-path m --tp 8 --ep-size 8 --enable-eplb --ep-num-redundant-experts 16",
    ],
)
def test_a_command_is_read_as_sglang_reads_it(flags):
    theirs, ours = parsed_by_sglang(flags), parse_launch(f"python3 -m sglang.launch_server {flags}")
    engine_args = ours.engine_args
    assert ours.settings.get("model") == theirs.model_path
    assert (engine_args.parallel.ranks, engine_args.parallel.ep) == (theirs.tp_size, theirs.ep_size)
    assert (engine_args.backend, engine_args.balanced) == (
        theirs.moe_runner_backend,
        theirs.enable_eplb,
    )
    assert engine_args.redundant_experts == theirs.ep_num_redundant_experts


@pytest.mark.parametrize(("wrong", "right"), SYNTAX.mistaken.items())
def test_a_flag_that_is_called_a_mistake_is_one(wrong, right):
    value = "" if " " in right else "triton" if "backend" in right else 2
    assert parsed_by_sglang(f"--model-path m {right.replace('N', '2')} {value}")
    with pytest.raises(SystemExit):
        parsed_by_sglang(f"--model-path m {wrong} {value}")


def test_json_that_sglang_would_stop_at_is_refused():
    launches.assert_broken_json_is_refused("sglang serve", parser())


@pytest.mark.parametrize(
    "text",
    [
        "enable-eplb: true\nep-size: 2",
        "enable-eplb: false\nrevision: 2025-06-30",
        "revision: true",
        "moe-runner-backend: 3",
        "ep-size: false",
        "enable_eplb: true",
    ],
)
def test_a_config_file_is_read_as_sglang_reads_it(tmp_path, text):
    (config := tmp_path / "serve.yaml").write_text(f"model-path: m\ntp-size: 2\n{text}")
    words = ConfigArgumentMerger(parser()).merge_config_with_args(["--config", str(config)])
    try:
        theirs = parser().parse_args(words)
    except SystemExit:
        with pytest.raises(moeconv.Refusal):
            parse_launch(f"sglang serve --config {config}")
        return
    ours = parse_launch(f"sglang serve --config {config}")
    assert (ours.engine_args.parallel.ep, ours.engine_args.balanced) == (
        theirs.ep_size,
        theirs.enable_eplb,
    )
    assert ours.settings.get("revision") == theirs.revision


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_moe", "--dwdp-size 2"),
        ("qwen3_moe", "--enable-prefill-cp --cp-strategy zigzag --attn-cp-size 2"),
        ("deepseek_v3", "--enable-prefill-cp --cp-strategy zigzag"),
        ("deepseek_v3", "--enable-waterfill"),
        ("glm_moe_dsa", "--enable-prefill-cp --cp-strategy zigzag"),
        ("glm_moe_dsa", "--enable-prefill-cp --cp-strategy interleave"),
    ],
)
def test_the_ep_size_is_the_one_that_sglang_settles_on(model, family, flags):
    source = model(Recipe("fp8_block", family, intermediate=256, quantized=())).folder
    command = launches.command_for("sglang", source, f"--tp-size 2 {flags}")
    runtime_context.reset_context()
    arguments = prepare_server_args([*shlex.split(command)[2:], "--skip-tokenizer-init"])
    place = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
    runtime_context.publish(arguments, role="scheduler", ranks=place)
    ours = parse_launch(command).for_model(Config.read(Folder(source)))
    assert ours.engine_args.parallel.ep == runtime_context.get_parallel().ep_size


def test_underscores_are_refused_as_sglang_refuses_them():
    with pytest.raises(SystemExit):
        parsed_by_sglang("--model-path m --tp_size 2")
    with pytest.raises(moeconv.Refusal, match=r"has --tp_size, .* Write --tp-size\."):
        parse_launch("sglang serve --model-path m --tp_size 2")


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(dialect, family, intermediate=512, quantized=())
        for family, dialects in {
            "qwen3_moe": ("nvfp4", "nvfp4_compressed", "fp8_block", "fp8_tensor", "mxfp8", "int4"),
            "deepseek_v3": ("fp8_block", "fp8_tensor", "fp8_channel", "int4"),
            "minimax_m2": ("fp8_block",),
            "gpt_oss": ("mxfp4",),
        }.items()
        for dialect in dialects
    ],
    ids=name,
)
def test_the_kernel_is_the_one_that_sglang_picks(model, recipe):
    command = launches.command_for("sglang", model(recipe).folder, "--tp-size 2")
    picked = sglang_rank.chosen_kernel(command, rank=0)
    assert picked in moeconv.plan(launch=command, gpu="B200").launch.kernel.split(" or ")


@launches.on_arch(launches.SGLANG, "sm100", "sm103", "sm120")
def test_a_published_command_loads(model, tmp_path, published):
    launches.assert_loads_as_stock("sglang", sglang_rank, published, model, tmp_path / "out")


def test_a_printed_command_loads(model, tmp_path):
    sweep.assert_all_load("sglang", sglang_rank, ("sm100",), 30, model, tmp_path)
