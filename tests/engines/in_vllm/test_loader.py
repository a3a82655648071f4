import pytest
from vllm.model_executor.layers.quantization import fp8, modelopt

from tests.engines.harness import vllm_rank
from tests.engines.harness.either_engine import LoaderTests
from tests.engines.harness.models import Recipe


class TestLoader(LoaderTests):
    engine, rank = "vllm", vllm_rank
    two_stages = "--pipeline-parallel-size 2"
    with_draft = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""


@pytest.mark.parametrize(
    ("dialect", "backend", "module", "conversion", "layers_converted"),
    [
        ("nvfp4", "trtllm", modelopt, "convert_to_nvfp4_moe_kernel_format", 1),
        ("fp8_block", "trtllm", fp8, "convert_to_fp8_moe_kernel_format", 1),
        ("nvfp4", "cutlass", modelopt, "convert_to_nvfp4_moe_kernel_format", 2),
    ],
    ids=["nvfp4", "fp8_block", "no such mode"],
)
def test_only_the_first_layer_is_converted_where_vllm_has_an_already_processed_mode(
    sharded, monkeypatch, dialect, backend, module, conversion, layers_converted
):
    convert, calls = getattr(module, conversion), []
    monkeypatch.setattr(module, conversion, lambda **kw: calls.append(kw) or convert(**kw))
    out = sharded(Recipe(dialect, intermediate=256), backend=backend, arch="sm100", tp=2)
    assert len(vllm_rank.kernel_calls(out.serve_command, rank=0)) == 2
    assert len(calls) == layers_converted
