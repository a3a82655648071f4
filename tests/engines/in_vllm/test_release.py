"""The sample that runs in every release of vLLM."""

import shlex

import pytest

import moeconv
from moeconv.launch.vllm import SYNTAX
from tests.engines.harness import launches, vllm_rank
from tests.engines.harness.models import Recipe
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
    Case(UNTIED, "-dp 2 -ep"),
    Case(FP8_BLOCK, f"-tp 2 {TRTLLM}"),
    Case(FP8_BLOCK, "-tp 2 -ep", "sm90"),
    Case(MXFP8, "-tp 2"),
    Case(GPT_OSS, "-tp 2"),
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


@pytest.fixture(params=CASES, ids=str)
def case(request):
    return request.param


@pytest.fixture(params=CHOICES, ids=str)
def choice(request):
    return request.param


class TestRelease(ReleaseTests):
    engine, rank, backend_flag, two_ranks = "vllm", vllm_rank, "--moe-backend", "-tp 2"

    def test_whether_half_a_block_of_fp8_starts_on_the_default_kernel(self, model):
        """That is Triton's, whose arguments are not read here."""
        command = self.command(model, Case(FP8_BLOCK, "-tp 2"))
        said = moeconv.plan(launch=command, arch="sm100").launch
        try:
            assert vllm_rank.chosen_kernel(command, rank=1) == said.kernel
        except ValueError:
            assert said.stock == "refuses"
        else:
            assert said.stock == "right"


def test_no_flag_is_taken_for_another():
    launches.assert_flags_are_told_apart(SYNTAX, vllm_rank.parser())


def test_no_flag_that_it_takes_is_called_a_mistake():
    for wrong, right in SYNTAX.mistaken.items():
        value = {"--enable-expert-parallel": "", "--moe-backend": "triton"}.get(right, 2)
        assert vllm_rank.parser().parse_args(shlex.split(f"m {right} {value}"))
        with pytest.raises(SystemExit):
            vllm_rank.parser().parse_args(shlex.split(f"m {wrong} {value}"))


def test_no_variable_that_it_reads_is_called_dropped():
    from vllm.envs import environment_variables

    from moeconv.engines.vllm.selection import DROPPED_VARIABLES

    assert not DROPPED_VARIABLES.keys() & environment_variables.keys()
