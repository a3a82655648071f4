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


ONE = cases.block_fp8(*HERE)
LARGE = replace(ONE.recipe, vocabulary=2**17 + 256)  # so common/ is hashed while the model is built


@pytest.mark.parametrize(
    "case",
    [
        replace(ONE, weights="damaged"),
        replace(ONE, weights="damaged_common", recipe=LARGE),
    ],
    ids=str,
)
def test_damage_stops_the_start(served, case):
    folder = "rank-0" if case.weights == "damaged" else "common"
    assert served(case).answers is None
    assert re.search(rf"{folder}/\S+ does not match its checksum", served(case).log)


@pytest.mark.parametrize(
    ("case", "stock"), [pytest.param(replace(ONE, mode="sleep"), ONE.stock(), id=str(ONE))]
)
def test_a_sleep_that_would_discard_the_weights_is_refused(served, case, stock):
    ours = served(case)
    assert ours.replies, f"The server exited:\n{ours.log[-5000:]}"
    done = [done for *_, done in cases.SLEEP_REQUESTS[case.engine]]
    assert [status == 200 for status, _ in ours.replies] == done, ours.replies
    said = ours.log + str(ours.replies)
    assert "would discard weights" in said and "cannot be reloaded or updated" in said
    assert difference(answers(ours), answers(served(stock))) == (0, 0)
