import pytest

import moeconv
from tests.engines.harness import launches, vllm_rank
from tests.engines.harness.placement import FP8_BLOCK, NVFP4, PlacementTests
from tests.engines.harness.portable import differences_from_stock


class TestPlacement(PlacementTests):
    engine, rank = "vllm", vllm_rank
    ep = "--tensor-parallel-size {0}"
    balanced = "--enable-eplb --eplb-config.num_redundant_experts 4"

    @pytest.mark.parametrize("backend", ["cutlass", "portable"])
    def test_round_robin(self, model, sharded, backend):
        flags = "-tp 2 --expert-placement-strategy round_robin --moe-backend flashinfer_cutlass"
        self.assert_as_stock(model(NVFP4), self.shards(sharded, backend=backend), flags, rank=1)

    def test_more_ranks_than_experts(self, model, out):
        flags = f"-dp 12 -ep {self.balanced} --moe-backend triton"
        stock = launches.command_for("vllm", model(FP8_BLOCK).folder, flags)
        made = moeconv.shard(out=out, launch=stock, gpu="B200", verify=False)
        assert made.manifest.moe_ep == 8
        commands = made.serve_command, stock
        assert differences_from_stock(vllm_rank, made.manifest, commands, rank=10) == []
