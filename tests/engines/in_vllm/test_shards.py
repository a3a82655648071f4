"""What vLLM gives its kernel after the printed command has loaded moeconv's shards."""

import pytest

import moeconv
from tests.engines.harness import device, kernels
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.stock import stock_command
from tests.engines.harness.vllm_rank import kernel_calls, only_experts_laid_out

NVFP4 = Recipe("nvfp4")
FP8_BLOCK = Recipe("fp8_block", intermediate=384)
FP8_TENSOR = Recipe("fp8_tensor")
GPT_OSS = Recipe("mxfp4", "gpt_oss", intermediate=320, hidden=320)
MXFP8 = Recipe("mxfp8", intermediate=320, quantized=())
MXFP4 = Recipe("mxfp4_modelopt", intermediate=320, quantized=())
PARALLEL = {"tp": {"tp": 2}, "ep": {"tp": 2, "ep": 2}}


def every_rank(command, manifest):
    with device.on(manifest.arch.replace("any", "sm100")):
        return [kernel_calls(command, rank) for rank in range(manifest.parallel.ranks)]


@pytest.mark.parametrize("parallel", PARALLEL.values(), ids=PARALLEL)
@pytest.mark.parametrize(
    ("recipe", "backend", "arch"),
    [
        (NVFP4, "trtllm", "sm100"),
        (NVFP4, "cutlass", "sm100"),
        (FP8_BLOCK, "trtllm", "sm100"),
        (FP8_BLOCK, "cutlass", "sm90"),
        (FP8_BLOCK, "deepgemm", "sm90"),
        (Recipe("fp8_block_ue8m0", intermediate=384), "deepgemm", "sm100"),
        (FP8_TENSOR, "trtllm", "sm100"),
        (FP8_TENSOR, "cutlass", "sm100"),
        (FP8_TENSOR, "cutlass", "sm90"),
        (GPT_OSS, "trtllm", "sm100"),
        (GPT_OSS, "cutlass", "sm100"),
        (MXFP4, "trtllm", "sm100"),
        (MXFP4, "cutlass", "sm100"),
        (MXFP4, "deepgemm", "sm100"),
        (MXFP8, "trtllm", "sm100"),
        (MXFP8, "deepgemm", "sm100"),
        (Recipe("int4", "deepseek_v3", intermediate=384, quantized=()), "trtllm", "sm100"),
    ],
    ids=name,
)
def test_each_target_gives_the_sources_output(model, sharded, recipe, backend, arch, parallel):
    out = sharded(recipe, backend=backend, arch=arch, **parallel)
    assert kernels.error(model(recipe), every_rank(out.serve_command, out.manifest)) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (Recipe("nvfp4", "deepseek_v3"), {"tp": 4}),  # its shared expert is padded too
        (Recipe("nvfp4", "deepseek_v3"), {"tp": 4, "backend": "cutlass"}),
        (Recipe("fp8_block", "deepseek_v3", intermediate=384), {"tp": 2}),
        (Recipe("nvfp4", "gemma4_text"), {"tp": 4}),
        (Recipe("nvfp4", "nemotron_h", quantized=()), {"tp": 2}),  # not gated
        (Recipe("fp8_tensor", "nemotron_h", quantized=()), {"backend": "cutlass", "align": 128}),
        (Recipe("nvfp4", hidden=384), {"tp": 2}),  # vLLM pads that to 512 only after loading
        (Recipe("mxfp8", intermediate=128, hidden=384, quantized=()), {"tp": 1}),
        (Recipe("nvfp4_compressed"), {"tp": 4}),
        (Recipe("nvfp4_compressed"), {"tp": 2, "ep": 2, "backend": "cutlass"}),
        (Recipe("fp8_block_modelopt", intermediate=384, quantized=("self_attn",)), {"tp": 2}),
        (Recipe("fp8_tensor", up_to_gate=1.5), {"tp": 2}),
        (Recipe("fp8_tensor_small_codes"), {"tp": 2}),
        (FP8_TENSOR, {"tp": 8, "ep": 8}),  # one expert to a rank
        (Recipe("fp8_block_dead", intermediate=384), {"tp": 2}),  # vLLM raises tiny scales
        (Recipe("fp8_block_dead", intermediate=384), {"tp": 2, "backend": "cutlass"}),
        (FP8_BLOCK, {"tp": 4}),  # the last rank is empty
        (
            Recipe("fp8_block", intermediate=128, experts=10),
            {"ep": 4, "backend": "deepgemm", "arch": "sm90"},
        ),
        (NVFP4, {"dp": 2, "ep": 2}),
        (NVFP4, {"tp": 2, "dp": 2}),
    ],
    ids=name,
)
def test_other_models_and_parallel_sizes(model, sharded, recipe, options):
    out = sharded(recipe, **options)
    assert kernels.error(model(recipe), every_rank(out.serve_command, out.manifest)) < 1e-5


@pytest.mark.parametrize("backend", ["trtllm", "portable"])
@pytest.mark.parametrize(
    ("family", "dialect"),
    [
        ("kimi_k3", "nvfp4"),
        ("kimi_k3", "mxfp4_compressed"),
        ("deepseek_v4", "mxfp4_deepseek"),
        ("bailing_hybrid", "mxfp4_ling"),
        ("step3p5", "fp8_block"),
        ("mistral", "fp8_block_compressed"),
    ],
)
def test_families_of_their_own_kind(model, sharded, family, dialect, backend):
    recipe = Recipe(dialect, family, intermediate=640)
    out = sharded(recipe, tp=2, backend=backend)
    with only_experts_laid_out():
        calls = every_rank(f"{out.serve_command} --moe-backend flashinfer_trtllm", out.manifest)
    assert kernels.error(model(recipe), calls) < 1e-5


def test_ranks_of_kimi_k3_that_vllm_pads_further(model, sharded, tmp_path):
    recipe = Recipe("nvfp4", "kimi_k3", intermediate=384)
    named = sharded(recipe, tp=2, backend="trtllm")
    assert "256 columns. Give --backend portable" in named.manifest.unservable
    launch = f"vllm serve '{model(recipe).folder}' -tp 2"
    out = moeconv.shard(out=tmp_path / "out", launch=launch, gpu="B200", verify=False)
    with only_experts_laid_out():
        assert kernels.error(model(recipe), every_rank(out.serve_command, out.manifest)) < 1e-5


@pytest.mark.parametrize("parallel", PARALLEL.values(), ids=PARALLEL)
@pytest.mark.parametrize(
    ("dialect", "backend", "arch"),
    [
        ("nvfp4", "trtllm", "sm100"),
        ("nvfp4", "cutlass", "sm100"),
        ("fp8_block", "trtllm", "sm100"),
        ("fp8_block", "cutlass", "sm90"),
        ("fp8_tensor", "trtllm", "sm100"),
        ("fp8_tensor", "cutlass", "sm100"),
        ("mxfp4", "trtllm", "sm100"),
        ("mxfp4", "cutlass", "sm100"),
        ("mxfp4", "cutlass", "sm90"),
        ("mxfp8", "trtllm", "sm100"),
        ("int4", "trtllm", "sm100"),
    ],
)
def test_arguments_are_those_of_a_stock_load(model, sharded, dialect, backend, arch, parallel):
    """At 256 columns, vLLM's own conversion is exact and slices where moeconv does."""
    recipe = Recipe(dialect, intermediate=256)
    if dialect == "int4":
        recipe = Recipe(dialect, intermediate=512, quantized=())
    if dialect == "mxfp4":
        recipe = Recipe(dialect, "gpt_oss", intermediate=256, hidden=320)
    out = sharded(recipe, backend=backend, arch=arch, **parallel)
    stock = stock_command(out.manifest, model(recipe).folder)
    ranks = zip(
        every_rank(out.serve_command, out.manifest), every_rank(stock, out.manifest), strict=True
    )
    for ours, theirs in ranks:
        assert [kernels.differences(*calls) for calls in zip(ours, theirs, strict=True)] == [[], []]


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (Recipe("nvfp4", "deepseek_v3"), {"tp": 8}),
        (FP8_BLOCK, {"tp": 2}),
        (FP8_TENSOR, {"tp": 2}),
        (GPT_OSS, {"tp": 2}),
        (Recipe("int4", intermediate=384, quantized=()), {"tp": 2}),
    ],
    ids=name,
)
def test_padded_checkpoint_needs_no_plugin(model, tmp_path, recipe, options):
    padded = moeconv.pad(model(recipe).folder, tmp_path / "padded", **options)
    assert padded.padded_intermediate > recipe.intermediate
    assert "--load-format" not in padded.serve_command
    calls = [kernel_calls(padded.serve_command, rank) for rank in range(options["tp"])]
    assert kernels.error(model(recipe), calls) < 1e-5
