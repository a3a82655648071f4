"""The sample that runs in every release of SGLang."""

import argparse

from sglang.srt.server_args import ServerArgs

from moeconv.launch.sglang import SYNTAX
from moeconv.serve.sglang.kernel_call import SglangKernel
from tests.engines.harness import sglang_rank
from tests.engines.harness.models import Recipe
from tests.engines.harness.releases import before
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

TP, RUNNER = "--tp-size 2", "--moe-runner-backend"
DP = "--dp-size 2 --enable-dp-attention" if before("sglang", "1.0") else "--attn-dp-size 2"
CASES = (
    Case(NVFP4, TP),
    Case(NVFP4, f"{TP} {RUNNER} flashinfer_cutlass"),
    Case(Recipe("nvfp4", intermediate=256, hidden=384, quantized=()), TP, doubted=True),
    Case(UNTIED, f"{TP} --ep-size 2", cause="global scales"),
    Case(whole_blocks("nvfp4"), f"{TP} {DP} --ep-size 2"),
    Case(FP8_BLOCK, TP),
    Case(whole_blocks("fp8_tensor"), f"{TP} {RUNNER} flashinfer_trtllm"),
    Case(whole_blocks("fp8_block_ue8m0"), f"{TP} --ep-size 2 {RUNNER} deep_gemm"),
    Case(MXFP8, TP),
    Case(GPT_OSS, TP),
)
_DIALECTS = {
    "qwen3_moe": ("nvfp4", "nvfp4_compressed", "fp8_block", "fp8_tensor", "mxfp8", "int4"),
    "deepseek_v3": ("nvfp4", "fp8_block", "fp8_tensor"),
    "minimax_m2": ("fp8_block",),
    "gpt_oss": ("mxfp4",),
}
# Older releases do not find DeepSeek's fused gate and up in compressed-tensors' `ignore` list.
_MLPS = "gate_proj", "up_proj", "down_proj"
CHOICES = (
    *(Case(whole_blocks(d, family), TP) for family, each in _DIALECTS.items() for d in each),
    *(Case(Recipe(d, "deepseek_v3", 512, quantized=_MLPS), TP) for d in ("fp8_channel", "int4")),
)


class TestRelease(ReleaseTests):
    kernel_class, cases, choices = SglangKernel, CASES, CHOICES
    syntax, model_words = SYNTAX, "--model-path m"
    engine, rank, backend_flag, two_ranks = "sglang", sglang_rank, RUNNER, TP

    def parser(self):
        ServerArgs.add_cli_args(made := argparse.ArgumentParser())
        return made
