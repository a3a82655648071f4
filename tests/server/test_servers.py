"""The printed command starts a real server, whose answers are a stock load's, bit for bit."""

import math
import os
import re
from dataclasses import replace

import pytest

from tests.server import cases, launch

HERE = os.environ.get("MOECONV_TEST_ENGINE") or launch.installed_engine(), launch.arch()
ONE, PORTABLE = cases.block_fp8(*HERE)
LARGE = replace(ONE.recipe, vocabulary=2**17 + 256)  # so common/ is hashed while the model is built


def answers(served):
    assert served.answers, f"{served.failure}\n{served.log[-5000:]}"
    assert all(map(math.isfinite, served.answers.prompt_logprobs))
    return served.answers


def stops(served, reason):
    assert served.answers is None
    assert re.search(reason, served.log), served.log[-5000:]


@pytest.mark.parametrize(
    ("case", "stock"),
    [pytest.param(*pair, id=str(pair[0])) for pair in cases.equal_to_stock(*HERE)],
)
def test_answers_are_those_of_a_stock_load(served, case, stock):
    ours, theirs = served(case), served(stock)
    assert answers(ours).difference(answers(theirs)) == (0, 0)
    loads = case.ranks * (2 if case.mode in ("sleep", "mtp") else 1)  # again, or the draft
    assert len(re.findall(r"moeconv: rank \d+ read and checked", ours.log)) == loads
    print(*(known := re.findall(r"rank \d+ has the known answer.*", ours.log)), sep="\n")
    if case.mode != "sleep":  # which would discard what the kernel caches during the load
        assert not re.findall(r".*did not run the known answer.*", ours.log)
        assert len(known) >= case.ranks
    assert ("undoing the shards' layout" in ours.log) == bool(case.made_for)
    assert ("MOECONV_SHARDS=" in ours.log) != case.standalone
    assert "moeconv: rank" not in theirs.log
    if case.recipe == "deepseek_v3_1of8":
        assert all("Shared experts fusion optimization enabled" in s.log for s in (ours, theirs))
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
    gap, tokens = answers(served(case)).difference(answers(served(stock)))
    print(f"{case}: logprobs move by up to {gap:.2f}, and {tokens} tokens change")
    assert gap > 0.1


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
    stops(served(case), rf"{folder}/\S+ does not match its checksum")


@pytest.mark.parametrize("case", [replace(ONE, weights="stale")], ids=str)
def test_stale_shards_stop_the_start(served, case):
    stops(served(case), "was not made from .* as it is now")


@pytest.mark.parametrize(
    "case",
    [
        replace(case, fault=fault)
        for case in (PORTABLE, ONE)
        for fault in ("swap_gate_and_up", "misplace_scales")
    ],
    ids=str,
)
def test_a_faulty_layout_step_stops_the_start(served, case):
    stops(served(case), "gives a wrong answer")
    print(re.search(".*gives a wrong answer.*", served(case).log)[0])
