"""The sample that runs in every release of vLLM."""

import math
import re

import pytest
import torch

import moeconv
from moeconv.launch.vllm import SYNTAX
from moeconv.serve.known_answer import batch_size
from moeconv.serve.vllm.kernel_call import VllmKernel
from tests.engines.harness import kernels, vllm_rank
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.sample import (
    FP8_BLOCK,
    GPT_OSS,
    MXFP8,
    NVFP4,
    UNTIED,
    Case,
    ReleaseTests,
    whole_blocks,
)

TRTLLM, CUTLASS = "--moe-backend flashinfer_trtllm", "--moe-backend flashinfer_cutlass"
CASES = (
    Case(Recipe("nvfp4", "gemma4_text", quantized=()), "-tp 4"),
    Case(NVFP4, "-tp 2"),
    Case(NVFP4, f"-tp 2 {CUTLASS}"),
    Case(UNTIED, "-dp 2 -ep", cause="gate and up have different global scales"),
    Case(whole_blocks("nvfp4", "kimi_k3"), "-tp 2", cause="SiTU"),
    Case(Recipe("fp8_tensor", intermediate=368, quantized=()), "-tp 2"),
    Case(FP8_BLOCK, f"-tp 2 {TRTLLM}"),
    Case(FP8_BLOCK, "-tp 2 -ep", "sm90"),
    Case(MXFP8, "-tp 2"),
    Case(GPT_OSS, "-tp 2"),
    Case(GPT_OSS, f"-tp 2 {CUTLASS}", cause="needs --quantization-config.moe.activation mxfp8"),
)
STARTS = (
    Case(FP8_BLOCK, "-tp 2"),  # on Triton, whose arguments are not read here
    Case(whole_blocks("mxfp4_deepseek", "deepseek_v4"), "-tp 2"),
    Case(whole_blocks("mxfp4_deepseek", "deepseek_v4"), "-tp 2 --kv-cache-dtype fp8"),
)
_MODELS = (
    *map(whole_blocks, ("nvfp4", "nvfp4_w4a16", "mxfp8", "fp8_block", "fp8_tensor")),
    *map(whole_blocks, ("fp8_channel", "int4")),
    whole_blocks("mxfp4", "gpt_oss"),
    whole_blocks("nvfp4", "gemma4_text"),
)
CHOICES = (
    *(Case(recipe, "-tp 2", arch) for recipe in _MODELS for arch in ("sm90", "sm100", "sm120")),
    *(Case(whole_blocks("fp8_block"), "-tp 2 -ep", arch) for arch in ("sm90", "sm100", "sm120")),
)


class TestRelease(ReleaseTests):
    kernel_class, cases, choices = VllmKernel, CASES, CHOICES
    syntax, parser, model_words = SYNTAX, staticmethod(vllm_rank.parser), "m"
    engine, rank, backend_flag, two_ranks = "vllm", vllm_rank, "--moe-backend", "-tp 2"

    @pytest.mark.parametrize("started", STARTS, ids=str)
    def test_whether_a_stock_server_starts(self, model, started):
        command = self.command(model, started)
        said = moeconv.plan(launch=command, arch="sm100").launch
        try:
            picked = vllm_rank.chosen_kernel(command, rank=1)
        except (AssertionError, ValueError):
            assert said.stock == "refuses"
        else:
            assert (said.stock, said.kernel) == ("right", picked)

    def error_after_a_reload(self, source, command):
        with vllm_rank.started(command, rank=0) as loaded:
            layers = vllm_rank.expert_layers(loaded)
            for parameter in (each for layer in layers for each in layer.parameters()):
                parameter.data.zero_()
            torch.use_deterministic_algorithms(True)  # so that what is left unset is NaN
            try:
                vllm_rank.reload(loaded)
            finally:
                torch.use_deterministic_algorithms(False)
            calls = [vllm_rank.kernel_call(layer) for layer in layers]
        return kernels.error(source, [calls])

    @pytest.mark.parametrize("backend", [None, "portable"], ids=["kernel_ready", "portable"])
    @pytest.mark.parametrize("recipe", [NVFP4, whole_blocks("fp8_block"), GPT_OSS], ids=name)
    def test_a_reload_brings_the_experts_back(self, model, out, recipe, backend):
        source, case = model(recipe), Case(recipe, TRTLLM)
        made = self.shard(model, case, out, backend=backend)
        try:
            assert self.error_after_a_reload(source, made.serve_command) < 1e-5
        except RuntimeError as stop:  # older releases cannot reload NVFP4 from any checkpoint
            with pytest.raises(RuntimeError, match=re.escape(str(stop))):
                self.error_after_a_reload(source, self.command(model, case))


def test_the_known_answers_deepgemm_workspace_is_under_a_gigabyte(sharded):
    sizes = {  # a rank's experts, top-k, and hidden and intermediate sizes
        "DeepSeek-V3, TP 8": (256, 8, 7168, 256),
        "DeepSeek-V3, EP 8": (32, 8, 7168, 2048),
        "DeepSeek-V4-Pro, TP 8": (384, 6, 7168, 384),
        "GLM-5, TP 8": (256, 8, 6144, 256),
        "Kimi-K2, TP 8": (384, 8, 7168, 256),
        "Kimi-K3, TP 8": (896, 16, 3584, 384),
        "Qwen3.5, TP 8": (512, 10, 4096, 128),
        "Qwen3.8-2.4T, TP 16": (512, 10, 8192, 128),
        "Qwen3-Next, TP 1": (512, 10, 2048, 512),
        "Mistral Large 3, EP 2": (64, 4, 7168, 4096),
    }
    recipe = Recipe("fp8_block_ue8m0", intermediate=256, quantized=())
    out = sharded(recipe, backend="deepgemm", arch="sm100")
    with vllm_rank.started(out.serve_command, 0) as model:
        layer = vllm_rank.expert_layers(model)[0]
        kernel = layer.quant_method.moe_kernel.fused_experts

        def gigabytes(tokens, experts, top_k, hidden, intermediate):
            shapes = kernel.workspace_shapes(
                tokens, 2 * intermediate, hidden, top_k, experts, experts, None, layer.activation
            )
            return 2 * sum(map(math.prod, shapes)) / 1e9

        found = {name: gigabytes(batch_size(*each), *each) for name, each in sizes.items()}
        print(found)
        assert max(found.values()) < 0.95, found
        assert gigabytes(128, *sizes["Kimi-K2, TP 8"]) > 1  # which a full batch would take


def test_no_variable_that_it_reads_is_called_dropped():
    from vllm.envs import environment_variables

    from moeconv.engines.vllm.selection import DROPPED_VARIABLES

    assert not DROPPED_VARIABLES.keys() & environment_variables.keys()
