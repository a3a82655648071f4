import json

import pytest

import moeconv
from tests.engines.harness import launches, sglang_rank
from tests.engines.harness.placement import FP8_BLOCK, NVFP4, PlacementTests
from tests.engines.harness.portable import differing_parameters
from tests.engines.harness.stock import stock_command

SLOTS = [list(range(8)), [7, 2, 5, 0, 6, 1, 4, 3], [3, 4, 1, 6, 0, 5, 2, 7]]  # by layer
_PLACEMENT = json.dumps({"physical_to_logical_map": SLOTS})
STATIC = f"--tp-size 2 --ep-size 2 --init-expert-location '{_PLACEMENT}'"


class TestPlacement(PlacementTests):
    engine, rank = "sglang", sglang_rank
    ep = "--tp-size {0} --ep-size {0}"
    balanced = "--enable-eplb --ep-num-redundant-experts 4"

    def test_a_static_placement(self, model, sharded):
        self.assert_as_stock(model(NVFP4), self.shards(sharded, backend="cutlass"), STATIC, rank=1)

    def test_input_scales_under_a_static_placement_are_a_stock_loads(self, model, sharded):
        out = self.shards(sharded, backend="portable")
        commands = out.serve_command, stock_command(out.manifest, model(NVFP4).folder)
        ours, stock = (sglang_rank.parameters(f"{each} {STATIC}", rank=1) for each in commands)
        assert differing_parameters(ours, stock) == []

    def test_more_ranks_than_experts_are_refused_by_both(self, model):
        flags = f"{self.ep.format(12)} --attn-dp-size 12 --moe-dense-tp-size 1 --enable-dp-lm-head"
        stock = launches.command_for("sglang", model(FP8_BLOCK).folder, f"{flags} {self.balanced}")
        with pytest.raises(ValueError, match="greater than the number of experts"):
            sglang_rank.kernel_calls(stock, rank=10)
        with pytest.raises(moeconv.Refusal, match="no more ranks than the 8 experts"):
            moeconv.plan(launch=stock, gpu="B200")
