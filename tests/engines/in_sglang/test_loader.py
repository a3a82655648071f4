from unittest import mock

import pytest

from moeconv.engines.loader import read_ahead
from moeconv.engines.sglang import layers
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
    # It is stopped once common/ is loaded, and again as the load ends.
    assert ahead.mock_calls == [mock.call(mock.ANY, 1), mock.call().stop(), mock.call().stop()]


def test_a_failed_load_stops_reading_ahead(sharded, monkeypatch):
    monkeypatch.setattr(read_ahead, "ReadAhead", ahead := mock.Mock())
    monkeypatch.setattr(layers, "hand_over", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        sglang_rank.kernel_calls(sharded(NVFP4, engine="sglang", tp=2).serve_command, rank=1)
    ahead.return_value.stop.assert_called_once()
