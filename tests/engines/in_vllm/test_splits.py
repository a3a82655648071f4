"""Where vLLM pads or refines the source for itself, a rank holds the same from shards."""

import pytest

from tests.engines.harness import vllm_rank
from tests.engines.harness.models import name
from tests.engines.harness.splits import GPT_OSS, assert_ranks_are_a_stock_loads, recipe


@pytest.mark.parametrize(
    ("kind", "gpu", "flags", "backend"),
    [
        (recipe("fp8_block", 384), "H200", "-tp 2", "portable"),  # blocks of 64
        (recipe("fp8_block", 384), "B200", "-tp 4", "portable"),  # and of 32
        (recipe("fp8_block", 384), "B200", "-tp 4 --moe-backend flashinfer_trtllm", "trtllm"),
        (recipe("nvfp4", 704), "B200", "-tp 2", "portable"),
        (recipe("nvfp4", 192, "nemotron_h"), "B200", "-tp 1", "portable"),
        (recipe("nvfp4", 256), "B200", "-tp 2 -ep --moe-backend cutlass", "portable"),
        (recipe("fp8_channel", 384), "H200", "-tp 2", "portable"),
        (GPT_OSS, "B200", "-tp 1", "trtllm"),
        (GPT_OSS, "B200", "-tp 2", "portable"),
        (GPT_OSS, "H200", "-tp 4 --moe-backend marlin", "portable"),
    ],
    ids=name,
)
def test_ranks_are_a_stock_loads(model, tmp_path, kind, gpu, flags, backend):
    source, out = model(kind).folder, tmp_path / "out"
    assert_ranks_are_a_stock_loads("vllm", vllm_rank, source, gpu, flags, backend, out)
