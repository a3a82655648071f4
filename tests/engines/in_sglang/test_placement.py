import json

import pytest

from tests.engines.harness import sglang_rank
from tests.engines.harness.placement import NVFP4, PlacementTests


class TestPlacement(PlacementTests):
    engine, rank = "sglang", sglang_rank
    ep = "--tp-size {0} --ep-size {0}"
    balanced = "--enable-eplb --ep-num-redundant-experts 4"

    @pytest.mark.parametrize("backend", ["cutlass", "portable"])
    def test_a_static_placement(self, model, sharded, backend):
        layers = [list(range(8)), [7, 2, 5, 0, 6, 1, 4, 3], [3, 4, 1, 6, 0, 5, 2, 7]]
        placement = json.dumps({"physical_to_logical_map": layers})
        flags = f"{self.ep.format(2)} --init-expert-location '{placement}'"
        self.assert_as_stock(model(NVFP4), self.shards(sharded, backend=backend), flags, rank=1)
