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


def test_a_failed_load_stops_reading_ahead(sharded, monkeypatch):
    monkeypatch.setattr(read_ahead, "ReadAhead", ahead := mock.Mock())
    monkeypatch.setattr(layers, "hand_over", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        sglang_rank.kernel_calls(sharded(NVFP4, engine="sglang", tp=2).serve_command, rank=1)
    ahead.return_value.stop.assert_called_once()
