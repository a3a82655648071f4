"""compressed-tensors stores a global scale as a divisor: the larger scale is the smaller number."""

import pytest
import torch
from safetensors.torch import load_file

import moeconv
from moeconv.testing.synthetic import Synthetic

FILE = "model-00001-of-00001.safetensors"


def block_scales(tensors, stem):
    """What each block's codes are multiplied by."""
    return tensors[f"{stem}.weight_scale"].float() / tensors[f"{stem}.weight_global_scale"]


@pytest.mark.parametrize("up_gain", [1.51, 1 / 1.51])
def test_a_merge_of_merged_scales_keeps_the_divisor_that_fits_its_blocks(tmp_path, up_gain):
    source = Synthetic(
        "nvfp4", 3, 256, 192, layers=1, up_gain=up_gain, dialect="compressed_tensors"
    ).write(tmp_path / "source")
    lossy = moeconv.shard(source, tmp_path / "lossy", tp=2, backend="cutlass", allow_lossy=True)
    merged = moeconv.merge(lossy.path, tmp_path / "merged")
    before, after = load_file(source / FILE), load_file(merged.path / FILE)
    for expert in range(3):
        stems = [f"model.layers.0.mlp.experts.{expert}.{role}_proj" for role in ("gate", "up")]
        smaller = min(before[f"{stem}.weight_global_scale"] for stem in stems)
        for stem in stems:
            assert after[f"{stem}.weight_global_scale"] == smaller
            assert torch.equal(after[f"{stem}.weight_packed"], before[f"{stem}.weight_packed"])
            # One rounding to three bits of mantissa.
            torch.testing.assert_close(
                block_scales(after, stem), block_scales(before, stem), rtol=2**-4, atol=0
            )
