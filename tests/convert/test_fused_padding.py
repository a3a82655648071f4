"""The fault that moeconv began with: zeros appended to the fused [up; gate] tensor.

Gemma 4's 704 columns at TP 4 are 176 a rank, and trtllm-gen needs 192. Given [up; gate; zeros],
it splits at row 192 and multiplies row i of up by row i + 16 of gate.
"""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import moeconv
from tests.conversions import TOLERANCE, error_of, plant
from tests.producers import exported
from tests.upstream import read_layer
from tests.upstream.targets import expected_tensors


def pad_each_half(share):
    return share  # expected_tensors does


def pad_after_fusing(share):
    up, gate = {}, {}
    for part in ("codes", "scales"):
        fused = torch.cat([getattr(share.up, part), getattr(share.gate, part)], dim=1)
        up[part], gate[part] = F.pad(fused, (0, 0, 0, 32)).chunk(2, dim=1)
    replace = dataclasses.replace
    return replace(share, up=replace(share.up, **up), gate=replace(share.gate, **gate))


def evenly_split_shards(case, out, pad):
    sharded = moeconv.shard(case.path, out, tp=4, backend="trtllm")
    layer = read_layer(case.path, case.prefix, case.format)
    for rank in range(4):
        share = layer.share(rank, moe_tp=4, moe_ep=1, intermediate_step=16, hidden_step=256)
        assert share.up.codes.shape[1] == 176
        plant(out, rank, case.prefix, expected_tensors(pad(share), "trtllm", "sm100", "vllm"))
    return sharded


def test_an_even_split_is_right_if_each_half_is_padded(tmp_path):
    case = exported("gemma4-nvfp4")
    sharded = evenly_split_shards(case, tmp_path / "out", pad_each_half)
    assert error_of(sharded, case.prefix, case.answer) < TOLERANCE
    assert moeconv.verify(sharded.path, case.path, methods=["reference"]).ok


def test_zeros_after_the_fused_tensor_give_gibberish_that_verify_rejects(tmp_path):
    case = exported("gemma4-nvfp4")
    sharded = evenly_split_shards(case, tmp_path / "out", pad_after_fusing)
    assert error_of(sharded, case.prefix, case.answer) > 1
    with pytest.raises(moeconv.CheckFailed) as failed:
        moeconv.verify(sharded.path, case.path)
    report = failed.value.report
    assert {failure.method for failure in report.failures} == {"bytes", "reference"}
    assert {m.layer for m in report.measurements if m.error > 1} == {case.prefix}
