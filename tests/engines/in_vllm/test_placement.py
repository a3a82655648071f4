import pytest

from tests.engines.harness import vllm_rank
from tests.engines.harness.placement import NVFP4, PlacementTests


class TestPlacement(PlacementTests):
    engine, rank = "vllm", vllm_rank
    ep = "--tensor-parallel-size {0}"
    balanced = "--enable-eplb --eplb-config.num_redundant_experts 4"

    @pytest.mark.parametrize("backend", ["cutlass", "portable"])
    def test_round_robin(self, model, sharded, backend):
        flags = "-tp 2 --expert-placement-strategy round_robin --moe-backend flashinfer_cutlass"
        self.assert_as_stock(model(NVFP4), self.shards(sharded, backend=backend), flags, rank=1)
