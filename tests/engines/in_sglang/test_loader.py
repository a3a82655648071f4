from unittest import mock

import pytest

from moeconv.engines.loader import read_ahead
from tests.engines.harness import sglang_rank
from tests.engines.harness.either_engine import NVFP4, LoaderTests


class TestLoader(LoaderTests):
    engine, rank = "sglang", sglang_rank
    two_stages = "--pp-size 2"
    with_draft = "--speculative-algorithm NEXTN"


@pytest.mark.parametrize("parallel", [{"tp": 2}, {"dp": 2, "ep": 2}], ids=["tp", "dp"])
def test_a_rank_reads_its_own_files_ahead(sharded, monkeypatch, parallel):
    ahead = mock.Mock()
    monkeypatch.setattr(read_ahead, "ReadAhead", ahead)
    sglang_rank.kernel_calls(sharded(NVFP4, engine="sglang", **parallel).serve_command, rank=1)
    assert ahead.mock_calls == [mock.call(mock.ANY, 1), mock.call().stop()]
