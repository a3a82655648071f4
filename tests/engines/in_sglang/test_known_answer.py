"""The known answer, through SGLang's own code as far as FlashInfer's kernels."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig, deep_gemm
from sglang.srt.layers.quantization.modelopt_quant import ModelOptNvFp4FusedMoEMethod

from moeconv.serve.sglang.kernel_call import SglangKernel
from tests.engines.harness import kernels, known_answers
from tests.engines.harness.known_answers import asking, misplace_scales, swap_gate_and_up
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.sglang_rank import started

NVFP4 = Recipe("nvfp4")
DEEPSEEK = Recipe("nvfp4", "deepseek_v3", quantized=())
TRTLLM = {"engine": "sglang", "backend": "trtllm", "tp": 2}
CUTLASS = TRTLLM | {"backend": "cutlass"}
PORTABLE = TRTLLM | {"backend": "portable"}
EP = {"ep": 2}


@pytest.mark.parametrize(
    ("recipe", "options", "kernel"),
    [
        (NVFP4, TRTLLM, "trtllm_fp4_block_scale_moe"),
        (NVFP4, CUTLASS | EP, "cutlass"),
        (NVFP4, PORTABLE, "trtllm"),
        (Recipe("nvfp4", "gemma4_text"), {"engine": "sglang", "tp": 4}, "trtllm"),
        (Recipe("fp8_block", intermediate=384), TRTLLM | EP, "trtllm_fp8_block"),
        (Recipe("fp8_tensor", intermediate=512), TRTLLM, "trtllm_fp8_per_tensor"),
        (Recipe("mxfp4", "gpt_oss", intermediate=320, hidden=320), TRTLLM, "trtllm"),
        (Recipe("mxfp4_compressed", "kimi_k3", intermediate=384), TRTLLM, "routed"),
    ],
    ids=name,
)
def test_a_right_kernel_passes(sharded, recipe, options, kernel):
    command = sharded(recipe, **options).serve_command
    known_answers.check_passes(started, SglangKernel, command, 1, kernel)


def test_a_fused_shared_expert_is_given_no_weight(sharded):
    recipe = Recipe("nvfp4", "deepseek_v3", intermediate=512)
    command = f"{sharded(recipe, **CUTLASS).serve_command} --enforce-shared-experts-fusion"
    with asking(SglangKernel) as seen, started(command, 1):
        assert "has the known answer" in seen.lines[0]
        assert len(seen.calls[0].arguments["fc1_expert_weights"]) == recipe.experts + 1


def test_a_routers_bias_is_set_aside_and_its_scale_allowed_for(sharded):
    make, bias = SglangKernel.__init__, torch.tensor([5.0, 5, 5, 5, 5, 5, 5, -5])

    def with_bias(kernel, model, layer):
        model.model.layers[2].mlp.gate.e_score_correction_bias.copy_(bias)
        make(kernel, model, layer)

    command = sharded(DEEPSEEK, engine="sglang", tp=4, ep=2).serve_command
    with (
        mock.patch.object(SglangKernel, "__init__", with_bias),
        asking(SglangKernel) as seen,
        started(command, 3) as model,
    ):
        assert "has the known answer" in seen.lines[0]
        assert seen.calls[0].arguments["routed_scaling_factor"] == 2.5
        assert torch.equal(model.model.layers[2].mlp.topk.topk_config.correction_bias.float(), bias)


def test_deepgemm_is_asked_as_a_server_decodes_where_that_fits_in_a_gigabyte(sharded):
    def is_masked(experts, hidden, intermediate):
        w13 = torch.empty(experts, 2 * intermediate, hidden, dtype=torch.uint8, device="meta")
        w2 = torch.empty(experts, hidden, intermediate, dtype=torch.uint8, device="meta")
        weights = SimpleNamespace(w13_weight=w13, w2_weight=w2, block_shape=None, use_mxfp8=False)
        config = MoeRunnerConfig(num_local_experts=experts)
        return deep_gemm._should_use_masked_standard_layout(config, weights, w13[0, :128])

    # A TP 8 rank of GLM-4.5, of Qwen3.5 and of DeepSeek-V3.
    sizes, choices = [(160, 5120, 256), (512, 4096, 128), (256, 7168, 256)], []
    with asking(SglangKernel):
        launch = kernels.launch

        def choose(call):
            choices.append([is_masked(*each) for each in sizes])
            return launch(call)

        with (
            mock.patch.object(kernels, "launch", choose),
            started(sharded(NVFP4, **TRTLLM).serve_command, 0),
        ):
            assert choices[0] == [True, False, False]


@pytest.mark.parametrize("options", [PORTABLE, TRTLLM], ids=name)
@pytest.mark.parametrize("fault", [swap_gate_and_up, misplace_scales])
def test_a_fault_in_the_engines_step_stops_the_start(sharded, options, fault):
    command = sharded(NVFP4, **options).serve_command
    known_answers.check_stops(started, SglangKernel, command, ModelOptNvFp4FusedMoEMethod, fault)


def test_the_setting_turns_it_off(sharded):
    command = sharded(NVFP4, **PORTABLE).serve_command
    known_answers.check_turned_off(started, SglangKernel, command, ModelOptNvFp4FusedMoEMethod)


def test_it_is_not_run_in_memory_that_a_release_discards(sharded):
    command = f"{sharded(NVFP4, **TRTLLM).serve_command} --enable-memory-saver"
    with asking(SglangKernel) as seen, started(command, 0):
        assert not seen.calls and "memory saver" in seen.lines[0]
