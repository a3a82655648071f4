"""`--launch` against vLLM's own parser, its choice of kernel, and what it does with the source."""

import math
import shlex

import pytest
import torch

import moeconv
from moeconv.engines.vllm.selection import DROPPED_VARIABLES
from moeconv.launch.vllm import SYNTAX
from tests.engines.harness import device, kernels, launches, sweep, vllm_rank
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.pasted import for_output, parse_launch

SPELLINGS = (
    "m -tp 4",
    "m -tp=2 -dp 4 -ep",
    "-tp 2 m --tensor_parallel_size 8 --enable_expert_parallel",
    "m --tensor-parallel 4 --data-parallel-size=2 --moe-backend=flashinfer-cutlass",
    "m -ep --no-enable-expert-parallel --trust-remote-code -tp 2",
    "--trust-remote-code m -tp 2 --moe_backend marlin --enable-lora",
    """m -tp 2 --kernel-config '{"moe_backend": "triton"}'""",
    "m -tp 2 --kernel-config.moe_backend deep_gemm",
    """m -dp 2 -ep --enable-eplb --eplb-config '{"num_redundant_experts": 6}'""",
    "m -dp 2 -ep --enable-eplb --eplb-config.num_redundant_experts=2",
    "m -tp 2 --disable-access-log-for-endpoints /health",
    "--port=8000 m -tp 2",
    "--config CONFIG -tp 2",
    "other --config CONFIG",
    """m --kernel-config.moe_backend marlin --kernel-config '{"moe_backend": "triton"}'""",
)


def parsers():
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    return parser, make_arg_parser(parser.add_subparsers().add_parser("serve"))


def parsed_by_vllm(flags):
    return parsers()[0].parse_args(["serve", *shlex.split(flags)])


@pytest.mark.parametrize("flags", SPELLINGS)
def test_a_command_is_read_as_vllm_reads_it(flags, tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text("model: m\ntensor_parallel_size: 8\nenable-expert-parallel: true\n")
    flags = flags.replace("CONFIG", str(config))
    theirs, ours = parsed_by_vllm(flags), parse_launch(f"vllm serve {flags}")
    engine_args, ranks = ours.engine_args, theirs.tensor_parallel_size * theirs.data_parallel_size
    assert ours.settings.get("model") == (theirs.model_tag or theirs.model)
    assert (engine_args.parallel.tp, engine_args.parallel.ranks) == (
        theirs.tensor_parallel_size,
        ranks,
    )
    assert engine_args.parallel.ep == (ranks if theirs.enable_expert_parallel else 1)
    backend = theirs.kernel_config.moe_backend
    assert engine_args.backend == (backend if theirs.moe_backend == "auto" else theirs.moe_backend)
    assert (engine_args.lora, engine_args.balanced) == (
        bool(theirs.enable_lora),
        theirs.enable_eplb,
    )
    assert engine_args.redundant_experts == (theirs.eplb_config.num_redundant_experts or 0)
    printed = parsed_by_vllm(for_output(ours, "OUT", {}).removeprefix("vllm serve"))
    assert (printed.model_tag, printed.served_model_name) == ("OUT", [ours.settings.get("model")])
    assert printed.tensor_parallel_size == theirs.tensor_parallel_size


def test_no_flag_of_vllms_is_taken_for_another_or_for_a_mistake():
    launches.assert_flags_are_told_apart(SYNTAX, parsers()[1])


def test_json_that_vllm_would_stop_at_is_refused():
    launches.assert_broken_json_is_refused("vllm serve", parsers()[1])


@pytest.mark.parametrize(
    "text",
    [
        "no-enable-expert-parallel: true",
        "enable-expert-parallel: true\ndisable-expert-parallel: true",
        "enable_expert_parallel: true\nenable-expert-parallel: false",
        "enable-expert-parallel: on\nno-enable-expert-parallel: false",
        "revision: 2025-06-30\ntokenizer-revision: 1.10",
        "revision: null\nspeculative-config: null",
        "data-parallel-size: [2]",
        "data-parallel-size: null",
        "enable-expert-parallel: 'true'",
        "revision: 2025-06-31",
    ],
)
def test_a_config_file_is_read_as_vllm_reads_it(tmp_path, text):
    (config := tmp_path / "serve.yaml").write_text(f"tensor-parallel-size: 2\n{text}")
    try:
        theirs = parsed_by_vllm(f"m --config {config}")
    except (SystemExit, ValueError):
        with pytest.raises(moeconv.Refusal):
            parse_launch(f"vllm serve m --config {config}")
        return
    ours, ranks = parse_launch(f"vllm serve m --config {config}"), 2 * theirs.data_parallel_size
    parallel = ours.engine_args.parallel
    assert (parallel.ranks, parallel.ep > 1) == (ranks, theirs.enable_expert_parallel)
    assert ours.settings.get("revision") == theirs.revision
    assert ours.settings.get("tokenizer-revision") == theirs.tokenizer_revision


def test_the_api_server_is_given_the_output(tmp_path):
    (config := tmp_path / "serve.yaml").write_text("model: m")
    launch = parse_launch(f"python -m vllm.entrypoints.openai.api_server --config {config}")
    words = shlex.split(for_output(launch, "OUT", {}))[3:]
    assert vllm_rank.parser().parse_args(words).model == "OUT"


@pytest.mark.parametrize(
    "flags", ["--hf-config-path SRC", "--hf-overrides.moe_intermediate_size 704"]
)
def test_the_sources_config_does_not_undo_the_padding(model, tmp_path, flags):
    source = model(Recipe("nvfp4"))
    flags = flags.replace("SRC", shlex.quote(str(source.folder)))
    command = launches.command_for("vllm", source.folder, f"-tp 2 {flags}")
    made = moeconv.shard(out=tmp_path / "out", launch=command, gpu="B200", verify=False)
    calls = [vllm_rank.kernel_calls(made.serve_command, rank) for rank in range(2)]
    assert kernels.error(source, calls) < 1e-5


def test_a_config_file_that_vllm_ignores_is_refused(tmp_path):
    (config := tmp_path / "serve.yaml").write_text("tensor-parallel-size: 8")
    assert parsed_by_vllm(f"m --config={config}").tensor_parallel_size == 1
    with pytest.raises(moeconv.Refusal, match="does not read the file"):
        parse_launch(f"vllm serve m --config={config}")


@pytest.mark.parametrize(("wrong", "right"), SYNTAX.mistaken.items())
def test_a_flag_that_is_called_a_mistake_is_one(wrong, right):
    value = {"--enable-expert-parallel": "", "--moe-backend": "triton"}.get(right, 2)
    assert parsed_by_vllm(f"m {right} {value}")
    with pytest.raises(SystemExit):
        parsed_by_vllm(f"m {wrong} {value}")


def test_a_variable_that_is_called_dropped_is_not_read():
    from vllm.envs import environment_variables

    assert "VLLM_USE_DEEP_GEMM" in environment_variables
    assert not DROPPED_VARIABLES.keys() & environment_variables.keys()


@pytest.mark.parametrize(
    "options",
    [
        "",
        """--model-loader-extra-config '{"concurrency": 16}'""",
        "--model-loader-extra-config.concurrency 16 --model_loader_extra_config.memory_limit=1g",
        "--config CONFIG",
    ],
)
def test_a_named_loader_keeps_its_options(model, tmp_path, options):
    (config := tmp_path / "serve.yaml").write_text("model-loader-extra-config: {concurrency: 16}")
    flags = f"m --load-format runai_streamer {options}".replace("CONFIG", str(config))
    planned = moeconv.plan(model(Recipe("nvfp4")).folder, launch=f"vllm serve {flags}", gpu="B200")
    before = parsed_by_vllm(flags).model_loader_extra_config
    after = parsed_by_vllm(planned.standalone_command.removeprefix("vllm serve"))
    assert after.load_format == "moeconv"
    assert after.model_loader_extra_config == before | {"common_format": "runai_streamer"}


@pytest.mark.parametrize("flags", ["-tp 2", "-tp 2 -ep"])
@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm120"])
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(dialect, family, intermediate=512, quantized=())
        for family, dialects in {
            "qwen3_moe": (
                *("nvfp4", "nvfp4_w4a16", "mxfp8"),
                *("fp8_block", "fp8_tensor", "fp8_channel", "int4"),
            ),
            "gpt_oss": ("mxfp4",),
            "gemma4_text": ("nvfp4", "mxfp8"),
        }.items()
        for dialect in dialects
    ],
    ids=name,
)
def test_the_kernel_is_the_one_that_vllm_picks(model, recipe, arch, flags):
    command = launches.command_for("vllm", model(recipe).folder, flags)
    with device.on(arch):
        picked = vllm_rank.chosen_kernel(command, rank=0)
    assert picked in moeconv.plan(launch=command, arch=arch).launch.kernel.split(" or ")


def test_padding_does_not_change_the_kernel(model, tmp_path):
    source = model(Recipe("fp8_block", intermediate=384)).folder
    command = launches.command_for("vllm", source, "-tp 2")
    made = moeconv.shard(out=tmp_path / "out", launch=command, gpu="B200", verify=False)
    picked = [vllm_rank.chosen_kernel(each, rank=0) for each in (command, made.serve_command)]
    assert picked == ["triton", "triton"]


@pytest.mark.parametrize(
    ("recipe", "flags", "verdict"),
    [
        (Recipe("nvfp4"), "-tp 4", "right"),
        (Recipe("nvfp4"), "-tp 8", "wrong"),
        (Recipe("nvfp4"), "-tp 4 --moe-backend flashinfer_cutlass", "refuses"),
        (Recipe("nvfp4", up_to_gate=1 / 1.5), "-tp 2", "wrong"),
        (Recipe("fp8_block", intermediate=384), "-tp 2 --moe-backend flashinfer_trtllm", "right"),
        (Recipe("fp8_block_compressed", intermediate=384), "-tp 2", "refuses"),
    ],
    ids=name,
)
def test_what_is_said_of_a_stock_load_is_so(model, tmp_path, recipe, flags, verdict):
    def outcome(command):
        try:
            calls = [vllm_rank.kernel_calls(command, rank) for rank in range(made.manifest.tp)]
        except (NotImplementedError, ValueError):
            return "refuses"
        return "right" if kernels.error(model(recipe), calls) < 1e-5 else "wrong"

    command = launches.command_for("vllm", model(recipe).folder, flags)
    made = moeconv.shard(out=tmp_path / "out", launch=command, gpu="B200", verify=False)
    assert (made.launch.stock, outcome(command)) == (verdict, verdict)
    assert outcome(made.serve_command) == "right"


def test_a_stock_load_never_loads_redundant_experts_input_scales(model, tmp_path):
    recipe = Recipe("nvfp4", "deepseek_v3", intermediate=256, quantized=())
    flags = "-tp 2 -ep --enable-eplb --eplb-config.num_redundant_experts 4"
    command = launches.command_for("vllm", model(recipe).folder, flags)
    made = moeconv.shard(out=tmp_path / "out", launch=command, gpu="B200", verify=False)
    torch.use_deterministic_algorithms(True)  # so that uninitialised floats are NaN
    try:
        stock, ours = (vllm_rank.kernel_calls(each, 1) for each in (command, made.serve_command))
    finally:
        torch.use_deterministic_algorithms(False)
    assert made.launch.stock == "wrong"
    assert kernels.slot_error(model(recipe), stock) == math.inf
    assert kernels.slot_error(model(recipe), ours) < 1e-5


@pytest.mark.parametrize("published", launches.VLLM, ids=str)
def test_a_published_command_loads(model, tmp_path, published):
    launches.assert_loads_as_stock("vllm", vllm_rank, published, model, tmp_path / "out")


def test_a_printed_command_loads(model, tmp_path):
    sweep.assert_all_load("vllm", vllm_rank, ("sm100", "sm90"), 40, model, tmp_path)
