"""What SGLang gives its kernel after the printed command has loaded moeconv's shards."""

import pytest

import moeconv
from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.sglang_rank import kernel_calls
from tests.engines.harness.stock import stock_command

NVFP4 = Recipe("nvfp4")
FP8_BLOCK = Recipe("fp8_block", intermediate=384)
DEEPSEEK = Recipe("nvfp4", "deepseek_v3", quantized=())  # an NVFP4 shared expert needs CuTe DSL


def every_rank(command, ranks):
    return [kernel_calls(command, rank) for rank in range(ranks)]


@pytest.mark.parametrize("parallel", [{"tp": 2}, {"tp": 2, "ep": 2}], ids=name)
@pytest.mark.parametrize(
    ("recipe", "backend"),
    [
        (NVFP4, "trtllm"),
        (NVFP4, "cutlass"),
        (FP8_BLOCK, "trtllm"),
        (Recipe("fp8_tensor", intermediate=512), "trtllm"),
        (Recipe("fp8_block_ue8m0", intermediate=384), "deepgemm"),
        (Recipe("mxfp4", "gpt_oss", intermediate=320, hidden=320), "trtllm"),
        (Recipe("mxfp8", intermediate=320, quantized=()), "trtllm"),
        (Recipe("int4", "deepseek_v3", intermediate=384, quantized=()), "trtllm"),
        (Recipe("nvfp4", "kimi_k3", intermediate=384), "trtllm"),
        (Recipe("mxfp4_compressed", "kimi_k3", intermediate=384), "trtllm"),
        (Recipe("mxfp4_deepseek", "deepseek_v4", intermediate=512), "trtllm"),
    ],
    ids=name,
)
def test_each_target_gives_the_sources_output(model, sharded, recipe, backend, parallel):
    out = sharded(recipe, engine="sglang", backend=backend, **parallel)
    assert kernels.error(model(recipe), every_rank(out.serve_command, 2)) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (DEEPSEEK, {"tp": 4, "ep": 2}),
        (DEEPSEEK, {"tp": 4, "backend": "cutlass"}),
        (Recipe("fp8_block", "deepseek_v3", intermediate=384), {"tp": 2}),
        (Recipe("nvfp4", "gemma4_text"), {"tp": 4}),
        (Recipe("nvfp4", hidden=384), {"tp": 2}),
        (Recipe("nvfp4", up_to_gate=1.5), {"tp": 2}),
        (Recipe("nvfp4_compressed"), {"tp": 2}),
        (Recipe("fp8_block_modelopt", intermediate=384), {"tp": 2}),
        (Recipe("fp8_tensor"), {"tp": 4, "align": 128}),
        (Recipe("nvfp4", "nemotron_h", quantized=()), {"tp": 2}),
        (NVFP4, {"dp": 2, "ep": 2}),
    ],
    ids=name,
)
def test_other_models_and_parallel_sizes(model, sharded, recipe, options):
    out = sharded(recipe, engine="sglang", **options)
    calls = every_rank(out.serve_command, out.manifest.parallel.ranks)
    assert kernels.error(model(recipe), calls) < 1e-5


@pytest.mark.parametrize("parallel", [{"tp": 2}, {"tp": 2, "ep": 2}], ids=name)
@pytest.mark.parametrize(
    ("dialect", "backend"),
    [("nvfp4", "trtllm"), ("nvfp4", "cutlass"), ("fp8_block", "trtllm"), ("int4", "trtllm")],
)
def test_arguments_are_those_of_a_stock_load(model, sharded, dialect, backend, parallel):
    recipe = Recipe(dialect, intermediate=512, quantized=())
    out = sharded(recipe, engine="sglang", backend=backend, **parallel)
    stock = stock_command(out.manifest, model(recipe).folder)
    pairs = zip(kernel_calls(out.serve_command, 1), kernel_calls(stock, 1), strict=True)
    assert [kernels.differences(*pair) for pair in pairs] == [[], []]


def test_padded_checkpoint_needs_no_plugin(model, tmp_path):
    source = model(DEEPSEEK)
    padded = moeconv.pad(source.folder, tmp_path / "out", tp=4, backend="cutlass", engine="sglang")
    assert kernels.error(source, every_rank(padded.serve_command, 4)) < 1e-5


def test_why_per_tensor_fp8_is_not_offered_on_cutlass(model, sharded):
    recipe = Recipe("fp8_tensor", intermediate=256)
    command = f"sglang serve --model-path '{model(recipe).folder}'"
    calls = kernel_calls(f"{command} --moe-runner-backend flashinfer_cutlass", rank=0)
    assert kernels.error(model(recipe), [calls]) > 0.5
    for call in calls:  # it passes gate first
        weights = call.arguments["fc1_expert_weights"].data
        weights.copy_(weights.float().roll(256, 1))
    assert kernels.error(model(recipe), [calls]) < 1e-5
    assert (
        "--backend trtllm"
        in sharded(recipe, engine="sglang", backend="cutlass").manifest.unservable
    )
