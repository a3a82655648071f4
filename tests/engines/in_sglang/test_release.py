"""The sample that runs in every release of SGLang."""

import argparse
import shlex

import pytest
from sglang.srt.server_args import ServerArgs

from moeconv.launch.sglang import SYNTAX
from moeconv.serve.sglang.kernel_call import SglangKernel
from tests.engines.harness import launches, sglang_rank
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


@pytest.fixture(params=CASES, ids=str)
def case(request):
    return request.param


@pytest.fixture(params=CHOICES, ids=str)
def choice(request):
    return request.param


class TestRelease(ReleaseTests):
    kernel_class = SglangKernel
    engine, rank, backend_flag, two_ranks = "sglang", sglang_rank, RUNNER, TP


@pytest.fixture(scope="module")
def parser():
    ServerArgs.add_cli_args(made := argparse.ArgumentParser())
    return made


def test_no_flag_is_taken_for_another(parser):
    launches.assert_flags_are_told_apart(SYNTAX, parser)


def test_no_flag_that_it_takes_is_called_a_mistake(parser):
    for wrong, right in SYNTAX.mistaken.items():
        value = "" if " " in right else "triton" if "backend" in right else 2
        assert parser.parse_args(shlex.split(f"--model-path m {right.replace('N', '2')} {value}"))
        with pytest.raises(SystemExit):
            parser.parse_args(shlex.split(f"--model-path m {wrong} {value}"))
