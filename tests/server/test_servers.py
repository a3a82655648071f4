"""The printed command starts a real server, whose answers are a stock load's, bit for bit."""

import math
import os
import re
from dataclasses import replace

import pytest

from tests.server import cases, launch

HERE = os.environ.get("MOECONV_TEST_ENGINE") or launch.installed_engine(), launch.arch()


def answers(served):
    assert served.answers, f"The server exited:\n{served.log[-5000:]}"
    assert all(map(math.isfinite, served.answers.prompt_logprobs))
    return served.answers


def difference(ours, theirs):
    """The largest gap between prompt logprobs, and the number of greedy tokens that differ."""
    logprobs = zip(ours.prompt_logprobs, theirs.prompt_logprobs, strict=True)
    tokens = zip(ours.tokens, theirs.tokens, strict=True)
    return max(abs(a - b) for a, b in logprobs), sum(a != b for a, b in tokens)


@pytest.mark.parametrize(
    ("case", "stock"),
    [pytest.param(*pair, id=str(pair[0])) for pair in cases.equal_to_stock(*HERE)],
)
def test_answers_are_those_of_a_stock_load(served, case, stock):
    ours, theirs = served(case), served(stock)
    assert difference(answers(ours), answers(theirs)) == (0, 0)
    assert len(re.findall(r"moeconv: rank \d+ read and checked", ours.log)) == case.ranks
    assert "moeconv: rank" not in theirs.log
    if case.mode == "eplb":
        assert re.search(cases.REBALANCED, ours.log)
    if case.mode in ("graphs", "compiled"):
        assert re.search(r"Graph capturing finished|Capture .*graph end", ours.log, re.IGNORECASE)


@pytest.mark.parametrize(
    ("case", "stock"),
    [
        pytest.param(replace(case, weights="swapped"), case.stock(), id=str(case))
        for case in cases.targets(*HERE)
    ],
)
def test_planted_fault(served, case, stock):
    gap, tokens = difference(answers(served(case)), answers(served(stock)))
    print(f"{case}: logprobs move by up to {gap:.2f}, and {tokens} tokens change")
    assert gap > 0.1


@pytest.mark.parametrize("case", [replace(cases.block_fp8(*HERE), weights="damaged")], ids=str)
def test_damage_stops_the_start(served, case):
    assert served(case).answers is None
    assert "does not match its checksum" in served(case).log
