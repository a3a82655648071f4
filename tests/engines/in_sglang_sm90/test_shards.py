import pytest
import torch

from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.sglang_rank import (
    expert_layers,
    kernel_calls,
    only_experts_laid_out,
    started,
)


@pytest.mark.parametrize("parallel", [{"tp": 2}, {"tp": 2, "ep": 2}], ids=name)
def test_block_fp8_on_deepgemm_gives_the_sources_output(model, sharded, parallel):
    recipe = Recipe("fp8_block", intermediate=384)
    out = sharded(recipe, engine="sglang", backend="deepgemm", arch="sm90", **parallel)
    calls = [kernel_calls(out.serve_command, rank) for rank in range(2)]
    assert kernels.error(model(recipe), calls) < 1e-5


def test_deepseeks_shared_expert_is_fused_as_by_default(model, sharded, monkeypatch):
    recipe = Recipe("fp8_block", "deepseek_v3", intermediate=128, hidden=128, experts=256)
    command = f"sglang serve --model-path '{model(recipe).folder}'"

    def loaded_experts():
        with only_experts_laid_out(), started(command, rank=0) as loaded:
            layers = expert_layers(loaded)
            return [p.data.view(torch.uint8) for layer in layers for p in layer.parameters()]

    stock = loaded_experts()
    assert len(stock[0]) == 257
    out = sharded(recipe, engine="sglang", backend="portable", arch="sm90")
    monkeypatch.setenv("MOECONV_SHARDS", str(out.path))
    torch.testing.assert_close(loaded_experts(), stock, rtol=0, atol=0)
