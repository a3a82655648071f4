"""The known answer, through vLLM's own code as far as FlashInfer's kernels."""

from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe import FusedMoEConfig
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4FusedMoE
from vllm.v1.worker import workspace

from moeconv.serve.vllm.kernel_call import VllmKernel
from tests.engines.harness import device, known_answers
from tests.engines.harness.known_answers import asking, misplace_scales, swap_gate_and_up
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.vllm_rank import expert_layers, started

NVFP4 = Recipe("nvfp4")
DEEPSEEK = Recipe("nvfp4", "deepseek_v3")
FP8_BLOCK = Recipe("fp8_block", intermediate=384)
GPT_OSS = Recipe("mxfp4", "gpt_oss", intermediate=320, hidden=320)
TRTLLM = {"backend": "trtllm", "arch": "sm100", "tp": 2}
CUTLASS = TRTLLM | {"backend": "cutlass"}
PORTABLE = {"backend": "portable", "tp": 2}
EP = {"ep": 2}


@pytest.mark.parametrize(
    ("recipe", "options", "kernel"),
    [
        (NVFP4, TRTLLM, "trtllm_fp4_block_scale_moe"),
        (NVFP4, CUTLASS | EP, "cutlass"),
        (NVFP4, PORTABLE, "trtllm"),
        (NVFP4, {"dp": 2, "ep": 2}, "trtllm"),  # its all-gather is left out
        (Recipe("nvfp4", "gemma4_text"), {"tp": 4}, "routed"),
        (FP8_BLOCK, TRTLLM | EP, "trtllm_fp8_block"),
        (FP8_BLOCK, CUTLASS | {"arch": "sm90"}, "cutlass"),
        (Recipe("fp8_tensor"), TRTLLM, "trtllm_fp8_per_tensor"),
        (Recipe("fp8_tensor"), CUTLASS | {"arch": "sm90"} | EP, "cutlass"),
        (GPT_OSS, TRTLLM, "trtllm"),  # biases, and a padded hidden size
        (GPT_OSS, CUTLASS | EP, "cutlass"),
    ],
    ids=name,
)
def test_a_right_kernel_passes(sharded, recipe, options, kernel):
    out = sharded(recipe, **options)
    with device.on(options.get("arch", "sm100")):
        known_answers.check_passes(started, VllmKernel, out.serve_command, 1, kernel)


def test_redundant_experts_pass(sharded):
    eplb = "--enable-eplb --eplb-config.num_redundant_experts 2"
    command = f"{sharded(NVFP4, **CUTLASS | EP).serve_command} {eplb}"
    known_answers.check_passes(started, VllmKernel, command, 1, "cutlass")


def test_a_routers_bias_is_set_aside_and_nothing_is_left_behind(sharded):
    make, bias = VllmKernel.__init__, torch.tensor([5.0, 5, 5, 5, 5, 5, 5, -5])

    def with_bias(kernel, layer):
        layer.module.e_score_correction_bias.copy_(bias)
        make(kernel, layer)

    command = sharded(DEEPSEEK, tp=4).serve_command
    with (
        mock.patch.object(VllmKernel, "__init__", with_bias),
        asking(VllmKernel) as seen,
        started(command, 0) as model,
    ):
        assert "has the known answer" in seen.lines[0]
        assert torch.equal(expert_layers(model)[1].e_score_correction_bias.float(), bias)


def test_a_kernel_that_would_defer_its_sum_makes_it(sharded):
    command = sharded(NVFP4, **TRTLLM).serve_command
    with mock.patch.object(FusedMoEConfig, "use_deferred_moe_finalize", True, create=True):
        known_answers.check_passes(started, VllmKernel, command, 1, "trtllm")
        assert FusedMoEConfig.use_deferred_moe_finalize


def test_the_engines_workspace_stays_empty(sharded):
    with asking(VllmKernel) as seen, started(sharded(NVFP4, **CUTLASS | EP).serve_command, 0):
        assert seen.calls
        assert workspace.current_workspace_manager()._current_workspaces == [None]


@pytest.mark.parametrize("options", [PORTABLE, TRTLLM], ids=name)
@pytest.mark.parametrize("fault", [swap_gate_and_up, misplace_scales])
def test_a_fault_in_the_engines_step_stops_the_start(sharded, options, fault):
    command = sharded(NVFP4, **options).serve_command
    known_answers.check_stops(started, VllmKernel, command, ModelOptNvFp4FusedMoE, fault)


def test_the_setting_turns_it_off(sharded):
    command = sharded(NVFP4, **PORTABLE).serve_command
    known_answers.check_turned_off(started, VllmKernel, command, ModelOptNvFp4FusedMoE)


def test_it_is_not_run_under_an_all_to_all(sharded):
    command = sharded(NVFP4, backend="cutlass", dp=2, ep=2).serve_command
    all_to_all = "--all2all-backend flashinfer_nvlink_one_sided"
    with asking(VllmKernel) as seen, started(f"{command} {all_to_all}", 0):
        assert not seen.calls
        assert "did not run" in seen.lines[0] and "all-to-all" in seen.lines[0]


def test_it_is_not_run_in_memory_that_a_sleep_discards(sharded):
    command = f"{sharded(NVFP4, **TRTLLM).serve_command} --enable-sleep-mode"
    with (
        mock.patch("vllm.platforms.interface.Platform.is_cumem_allocator_available"),
        asking(VllmKernel) as seen,
        started(command, 0),
    ):
        assert not seen.calls and "sleep mode" in seen.lines[0]
