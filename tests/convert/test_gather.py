"""Codes that are gathered a band at a time are those that the layout chain gives."""

import os

import numpy as np
import pytest

import moeconv
from moeconv.convert import gather, gather_plan, write_layer
from moeconv.targets import TARGETS
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests, edit_tensors

RECODED = ("cutlass-mxfp4-sm90", "trtllm-int4-sm100")  # their layouts change bytes


@pytest.fixture
def planned(monkeypatch):
    """Gathers small experts too, in many bands. Holds whether each layer was gathered."""
    found = []

    def noting(*arguments):
        found.append(bool(gathers := gather.plan_gathers(*arguments)))
        return gathers

    monkeypatch.setattr(gather, "LEAST_BYTES", 2**11)
    monkeypatch.setattr(gather_plan, "LEAST_BYTES", 2**11)
    monkeypatch.setattr(gather_plan, "BAND_BYTES", 2**13)
    monkeypatch.setattr(write_layer, "plan_gathers", noting)
    return found


def both_ways(source, tmp_path, monkeypatch, **options):
    options |= {"verify": False, "allow_lossy": True, "workers": 1}
    gathered = moeconv.shard(source, tmp_path / "gathered", **options).path
    monkeypatch.setattr(write_layer, "plan_gathers", lambda *_: [])
    return digests(gathered), digests(moeconv.shard(source, tmp_path / "plain", **options).path)


@pytest.mark.parametrize(
    "sizes", [{"tp": 1}, {"tp": 4}, {"tp": 4, "ep": 2, "ranks": "1,3"}], ids=str
)
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_every_target(planned, monkeypatch, tmp_path, target, sizes):
    # Both sizes need padding on most targets, and at TP 4 the last rank is often empty.
    size = 768 if "int4" in target.name else 384
    source = Synthetic(target.format.name, 4, size, size, layers=1).write(tmp_path / "source")
    engine = (target.engines or ("vllm",))[0]
    options = {"backend": target.backend, "arch": target.archs[0], "engine": engine}
    gathered, plain = both_ways(source, tmp_path, monkeypatch, **options, **sizes)
    assert gathered == plain
    assert set(planned) == {target.name not in (*RECODED, "deepgemm-fp8_block-sm100")}


@pytest.mark.parametrize(
    ("model", "gathers"),
    [
        (Synthetic("mxfp4", 4, 320, 448, 1, "gpt_oss"), True),  # gate and up alternate
        (Synthetic("nvfp4", 4, 256, 448, 1, "nemotron_h"), True),  # no gate
        (Synthetic("nvfp4", 4, 256, 448, 1, "llama4"), False),  # transposed
        (Synthetic("fp8_tensor", 4, 256, 448, 1, up_gain=1.5), False),  # its codes are rescaled
    ],
    ids=["gpt_oss", "nemotron_h", "llama4", "untied"],
)
def test_other_sources(planned, monkeypatch, tmp_path, model, gathers):
    source = model.write(tmp_path / "source")
    gathered, plain = both_ways(source, tmp_path, monkeypatch, tp=3, backend="cutlass")
    assert (gathered, planned) == (plain, [gathers])


def test_a_nan_is_refused_with_its_place(planned, tmp_path):
    source = Synthetic("fp8_block", 4, 256, 256, layers=1).write(tmp_path / "source")
    name = "model.layers.0.mlp.experts.2.up_proj.weight"
    edit_tensors(next(source.glob("*.safetensors")), lambda t: t[name][200, 7].fill_(np.nan))
    with pytest.raises(moeconv.Refusal, match=rf"{name} .* holds NaN at \[200, 7\]"):
        moeconv.shard(source, tmp_path / "out", tp=2, verify=False, workers=1)
    assert planned == [True]


def test_a_source_that_is_truncated_meanwhile_is_refused(planned, monkeypatch, tmp_path):
    source = Synthetic("nvfp4", 4, 256, 256, layers=1).write(tmp_path / "source")
    preadv = os.preadv

    def truncating(*arguments):
        if planned:
            os.truncate(next(source.glob("*.safetensors")), 2**15)
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", truncating)
    with pytest.raises(moeconv.Refusal, match="ended while it was being read"):
        moeconv.shard(source, tmp_path / "out", verify=False, workers=1)
