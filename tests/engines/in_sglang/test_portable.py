"""Portable shards leave SGLang's parameters as the source does, whichever kernel it picks."""

import pytest

from moeconv import Refusal
from tests.engines.harness import sglang_rank
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.portable import PortableTests
from tests.engines.harness.sample import whole_blocks

GPT_OSS = whole_blocks("mxfp4", "gpt_oss", hidden=320)


class TestPortable(PortableTests):
    engine, rank, backend_flag = "sglang", sglang_rank, "--moe-runner-backend"

    @pytest.mark.parametrize("parallel", [{"tp": 2}, {"tp": 2, "ep": 2}], ids=name)
    @pytest.mark.parametrize(
        ("recipe", "backend"),
        [
            (whole_blocks("nvfp4"), "auto"),
            (whole_blocks("nvfp4"), "flashinfer_cutlass"),  # up comes first
            (whole_blocks("nvfp4"), "flashinfer_cutedsl"),
            (whole_blocks("nvfp4", "nemotron_h"), "marlin"),
            (whole_blocks("nvfp4_compressed"), "auto"),
            (GPT_OSS, "marlin"),
            (GPT_OSS, "flashinfer_mxfp4"),
            (whole_blocks("mxfp8"), "auto"),
            (whole_blocks("fp8_block"), "triton"),
            (whole_blocks("fp8_block"), "flashinfer_trtllm"),
            (whole_blocks("fp8_block_compressed"), "auto"),
            (whole_blocks("fp8_tensor"), "triton"),
            (whole_blocks("fp8_channel"), "auto"),
            (whole_blocks("int4"), "auto"),  # held transposed
            (whole_blocks("int4"), "flashinfer_trtllm"),
            (whole_blocks("int4_g128"), "marlin"),
        ],
        ids=name,
    )
    def test_parameters_are_a_stock_loads(self, model, sharded, recipe, backend, parallel):
        out = self.shards(sharded, recipe, gpu="B200", **parallel)
        assert self.compare(model(recipe), out, f"--moe-runner-backend {backend}") == []

    @pytest.mark.parametrize(
        ("recipe", "backend"),
        [
            (Recipe("nvfp4", "deepseek_v3", quantized=()), "flashinfer_cutlass"),
            (Recipe("nvfp4", hidden=384), "flashinfer_trtllm"),
            (Recipe("mxfp4", "gpt_oss", intermediate=320, hidden=320), "flashinfer_mxfp4"),
            (Recipe("mxfp8", intermediate=320, quantized=()), "flashinfer_trtllm"),
            (Recipe("fp8_block", intermediate=384), "flashinfer_trtllm"),
            (Recipe("fp8_tensor"), "flashinfer_trtllm"),
        ],
        ids=name,
    )
    def test_padded_shards_give_the_sources_output(self, model, sharded, recipe, backend):
        out = self.shards(sharded, recipe, tp=2, gpu="B200")
        assert self.error(model(recipe), out, backend) < 1e-5

    def test_weight_only_nvfp4_is_kept_from_a_kernel_that_rounds_its_activations(
        self, model, sharded
    ):
        recipe = whole_blocks("nvfp4_w4a16")
        assert "backend marlin" in self.shards(sharded, recipe, tp=2).manifest.unservable
        out = self.shards(sharded, recipe, tp=2, backend="marlin")
        assert self.compare(model(recipe), out, "--moe-runner-backend marlin") == []
        with pytest.raises(Refusal, match="would round this weight-only model's activations"):
            self.rank.parameters(f"{out.serve_command} --moe-runner-backend auto", rank=0)
