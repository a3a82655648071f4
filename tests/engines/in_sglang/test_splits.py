"""Where SGLang pads or refines the source for itself, a rank holds the same from shards."""

import pytest

from tests.engines.harness import sglang_rank
from tests.engines.harness.models import name
from tests.engines.harness.splits import GPT_OSS, assert_ranks_are_a_stock_loads, recipe


@pytest.mark.parametrize(
    ("kind", "gpu", "flags", "backend"),
    [
        (recipe("fp8_block", 384), "B200", "--tp 2 --moe-runner-backend triton", "portable"),
        (recipe("fp8_block", 384), "B200", "--tp 4 --moe-runner-backend deep_gemm", "portable"),
        (recipe("fp8_block", 384), "B200", "--tp 2", "trtllm"),
        (recipe("nvfp4", 704), "B200", "--tp 8", "trtllm"),
        (recipe("nvfp4", 320, "nemotron_h"), "B200", "--tp 2", "trtllm"),
        (
            recipe("nvfp4", 256),
            "B200",
            "--tp 2 --ep 2 --moe-runner-backend flashinfer_cutedsl",
            "portable",
        ),
        (recipe("mxfp8", 320), "B200", "--tp 2", "trtllm"),
        (GPT_OSS, "B200", "--tp 1", "trtllm"),
        (GPT_OSS, "B200", "--tp 4", "portable"),
    ],
    ids=name,
)
def test_ranks_are_a_stock_loads(model, tmp_path, kind, gpu, flags, backend):
    source, out = model(kind).folder, tmp_path / "out"
    assert_ranks_are_a_stock_loads("sglang", sglang_rank, source, gpu, flags, backend, out)
