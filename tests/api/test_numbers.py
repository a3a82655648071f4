"""The numbers that the library's functions are given."""

import numpy as np
import pytest

import moeconv
from moeconv import Refusal
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Synthetic(experts=4, hidden=512, intermediate=256).write(tmp_path_factory.mktemp("in"))


@pytest.mark.parametrize("ranks", [0, np.int32(0), np.array([0]), (np.uint8(0),), range(1)])
def test_numpy_integers_and_a_single_rank_give_the_same_output(source, tmp_path, ranks):
    plain = {"tp": 2, "dp": 2, "ep": 4, "workers": 1}
    moeconv.shard(source, tmp_path / "plain", ranks="0", verify=False, **plain)
    numbers = {name: np.int64(value) for name, value in plain.items()}
    moeconv.shard(source, tmp_path / "numpy", ranks=ranks, verify=False, **numbers)
    assert digests(tmp_path / "numpy") == digests(tmp_path / "plain")


@pytest.mark.parametrize("value", [True, np.True_, "2", 2.0, np.float32(2), b"2"])
@pytest.mark.parametrize("name", ["tp", "dp", "ep", "workers"])
def test_what_is_no_integer_is_refused_by_name(source, tmp_path, name, value):
    with pytest.raises(Refusal, match=f"{name} is .*; it must be an integer"):
        moeconv.shard(source, tmp_path / "out", **{name: value})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("ranks", [True, 0.0, b"0", ["0"], [0, 1.0], np.array([True, False])])
def test_a_rank_that_is_no_integer_is_refused(source, tmp_path, ranks):
    with pytest.raises(Refusal, match=r"The rank is .*; it must be an integer"):
        moeconv.shard(source, tmp_path / "out", tp=2, ranks=ranks)
