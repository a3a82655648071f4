"""Portable shards leave vLLM's parameters as the source does, whichever kernel it picks."""

import pytest

from tests.engines.harness import device, vllm_rank
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.portable import PortableTests
from tests.engines.harness.sample import whole_blocks

GPT_OSS = whole_blocks("mxfp4", "gpt_oss", hidden=320)


class TestPortable(PortableTests):
    engine, rank, backend_flag = "vllm", vllm_rank, "--moe-backend"

    @pytest.mark.parametrize("parallel", [{"tp": 2}, {"tp": 2, "ep": 2}], ids=name)
    @pytest.mark.parametrize(
        ("recipe", "arch", "backend"),
        [
            (whole_blocks("nvfp4"), "sm80", "auto"),
            (whole_blocks("nvfp4"), "sm100", "cutlass"),
            (whole_blocks("nvfp4"), "sm120", "auto"),
            (whole_blocks("nvfp4", "nemotron_h"), "sm100", "marlin"),
            (whole_blocks("nvfp4_compressed"), "sm90", "marlin"),
            (whole_blocks("nvfp4_w4a16"), "sm100", "auto"),
            (GPT_OSS, "sm90", "marlin"),
            (GPT_OSS, "sm100", "auto"),
            (whole_blocks("mxfp4_compressed"), "sm100", "auto"),
            (whole_blocks("mxfp4_quark"), "sm100", "auto"),
            (whole_blocks("mxfp8"), "sm90", "marlin"),
            (whole_blocks("fp8_block"), "sm90", "triton"),
            (whole_blocks("fp8_block_compressed"), "sm90", "auto"),
            (whole_blocks("fp8_tensor"), "sm90", "triton"),
            (whole_blocks("fp8_channel"), "sm90", "auto"),
            (whole_blocks("fp8_channel"), "sm120", "auto"),
            (whole_blocks("int4"), "sm90", "marlin"),
            (whole_blocks("int4"), "sm90", "triton"),
            (whole_blocks("int4_g128"), "sm100", "auto"),
        ],
        ids=name,
    )
    def test_parameters_are_a_stock_loads(self, model, sharded, recipe, arch, backend, parallel):
        with device.on(arch):
            out = self.shards(sharded, recipe, **parallel)
            assert self.compare(model(recipe), out, f"--moe-backend {backend}") == []

    @pytest.mark.parametrize(
        ("recipe", "backend"),
        [
            (Recipe("nvfp4", "deepseek_v3"), "flashinfer_cutlass"),
            (Recipe("nvfp4", hidden=384), "flashinfer_trtllm"),
            (Recipe("nvfp4_compressed"), "flashinfer_trtllm"),
            (Recipe("mxfp4", "gpt_oss", intermediate=320, hidden=320), "flashinfer_trtllm"),
            (Recipe("mxfp4_modelopt", intermediate=320, quantized=()), "flashinfer_trtllm"),
            (Recipe("mxfp8", intermediate=320, quantized=()), "flashinfer_trtllm"),
            (Recipe("fp8_block", intermediate=384), "flashinfer_trtllm"),
            (Recipe("fp8_tensor"), "flashinfer_cutlass"),
        ],
        ids=name,
    )
    def test_padded_shards_give_the_sources_output(self, model, sharded, recipe, backend):
        assert self.error(model(recipe), self.shards(sharded, recipe, tp=2), backend) < 1e-5
