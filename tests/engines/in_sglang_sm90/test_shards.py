import pytest

from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.sglang_rank import kernel_calls


@pytest.mark.parametrize("parallel", [{"tp": 2}, {"tp": 2, "ep": 2}], ids=name)
def test_block_fp8_on_deepgemm_gives_the_sources_output(model, sharded, parallel):
    recipe = Recipe("fp8_block", intermediate=384)
    out = sharded(recipe, engine="sglang", backend="deepgemm", arch="sm90", **parallel)
    calls = [kernel_calls(out.serve_command, rank) for rank in range(2)]
    assert kernels.error(model(recipe), calls) < 1e-5
