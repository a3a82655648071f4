import dataclasses

import pytest
import torch
from flashinfer.testing.utils import per_block_cast_to_fp8
from safetensors.torch import load_file

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.outputs import digests, edit_manifest, edit_tensors

PREFIX = "model.layers.0.mlp.experts"
FILE = "model-00001-of-00001.safetensors"
BLOCKS = Synthetic("fp8_block", experts=2, hidden=256, intermediate=384, layers=1)
UNTIED = Synthetic("nvfp4", experts=3, hidden=256, intermediate=192, layers=1, up_gain=1.51)


def block_weights(tensors, stem):
    scales = tensors[f"{stem}.weight_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return tensors[f"{stem}.weight"].float() * scales


def relative_error(pairs):
    error = sum((new.double() - old).square().sum() for old, new in pairs)
    return float((error / sum(old.double().square().sum() for old, _ in pairs)).sqrt())


def test_ue8m0_gives_upstreams_bytes_and_records_their_error(tmp_path):
    source = BLOCKS.write(tmp_path / "source")
    result = moeconv.shard(source, tmp_path / "out", tp=2, backend="deepgemm", allow_lossy=True)
    merged = moeconv.merge(result.path, tmp_path / "merged")
    before, after = load_file(source / FILE), load_file(merged.path / FILE)
    stems = [name.removesuffix(".weight") for name in before if name.endswith("proj.weight")]
    for stem in stems:
        codes, scales = per_block_cast_to_fp8(block_weights(before, stem))
        assert torch.equal(after[f"{stem}.weight"].view(torch.uint8), codes.view(torch.uint8))
        assert torch.equal(after[f"{stem}.weight_scale_inv"], scales)
    measured = relative_error([(block_weights(before, s), block_weights(after, s)) for s in stems])
    assert [step.relative_error for step in result.manifest.lossy] == [
        pytest.approx(measured, 1e-5)
    ]
    assert set(merged.differing) == {name for name in before if PREFIX in name}


def test_ue8m0_leaves_alone_the_blocks_whose_scales_are_powers_of_two(tmp_path):
    def round_all_but_one(tensors):
        for name in tensors:
            if name.endswith("scale_inv"):
                tensors[name] = tensors[name].log2().ceil().exp2()
        tensors[f"{PREFIX}.1.up_proj.weight_scale_inv"][2, 1] *= 0.7

    source = BLOCKS.write(tmp_path / "source")
    edit_tensors(source / FILE, round_all_but_one)
    with pytest.raises(moeconv.Refusal, match=r"expert 1: .*--allow-lossy.*deepgemm --arch sm90"):
        moeconv.shard(source, tmp_path / "out", backend="deepgemm")
    assert not (tmp_path / "out").exists()
    result = moeconv.shard(source, tmp_path / "out", tp=3, backend="deepgemm", allow_lossy=True)
    assert [(c.rank, c.experts) for c in result.manifest.changes] == [(2, {"up": "1"})]
    moeconv.verify(result.path, source)
    before, after = (
        load_file(source / FILE),
        load_file(moeconv.merge(result.path, tmp_path / "m").path / FILE),
    )
    changed = block_weights(before, f"{PREFIX}.1.up_proj") != block_weights(
        after, f"{PREFIX}.1.up_proj"
    )
    assert changed[256:, 128:].any()
    assert changed.sum() == changed[256:, 128:].sum()


@pytest.mark.parametrize(
    ("format", "scalar"), [("nvfp4", "weight_scale_2"), ("fp8_tensor", "weight_scale")]
)
def test_a_checkpoint_merged_from_merged_scales_is_consistent(tmp_path, format, scalar):
    source = dataclasses.replace(UNTIED, format=format).write(tmp_path / "source")
    lossy = moeconv.shard(source, tmp_path / "lossy", tp=2, backend="cutlass", allow_lossy=True)
    assert 0.01 < lossy.manifest.lossy[0].relative_error < 0.04  # one rounding to 3 mantissa bits
    moeconv.verify(lossy.path, source)
    merged = moeconv.merge(lossy.path, tmp_path / "merged")
    before, after = load_file(source / FILE), load_file(merged.path / FILE)
    same = {
        n
        for n in before
        if torch.equal(*(t[n].reshape(-1).view(torch.uint8) for t in (before, after)))
    }
    assert set(merged.differing) == set(before) - same
    assert after[f"{PREFIX}.2.gate_proj.{scalar}"] == before[f"{PREFIX}.2.up_proj.{scalar}"]
    again = moeconv.shard(merged.path, tmp_path / "again", tp=2, backend="cutlass")
    assert digests(again.path / "rank-1") == digests(lossy.path / "rank-1")


@pytest.mark.parametrize(
    "understate",
    [
        lambda steps: steps.clear(),
        lambda steps: steps[0].update(relative_error=steps[0]["relative_error"] * 0.99),
    ],
)
def test_verify_holds_a_layer_to_its_recorded_error(tmp_path, understate):
    source = BLOCKS.write(tmp_path / "source")
    out = moeconv.shard(source, tmp_path / "out", backend="deepgemm", allow_lossy=True).path
    assert "lossy" in [m.method for m in moeconv.verify(out, source).measurements]
    edit_manifest(out, lambda manifest: understate(manifest["lossy"]))
    with pytest.raises(moeconv.CheckFailed, match="requantize_ue8m0 moves the weights by 0.02"):
        moeconv.verify(out, source)


def test_ranks_converted_apart_record_the_error_of_a_whole_run(tmp_path):
    source = BLOCKS.write(tmp_path / "source")
    options = {"tp": 3, "backend": "deepgemm", "allow_lossy": True}
    moeconv.shard(source, tmp_path / "whole", **options)
    for ranks in ("2", "0-1"):
        moeconv.shard(source, tmp_path / "apart", ranks=ranks, **options)
        moeconv.verify(tmp_path / "apart", source)
    assert digests(tmp_path / "apart") == digests(tmp_path / "whole")
