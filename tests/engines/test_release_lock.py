"""What scripts/test-engines needs in order to run every release."""

import re
from pathlib import Path

import pytest
import torch

from moeconv.engines.serving import RELEASES
from tests.engines.harness.device import interleave_scales

LOCK = Path(__file__).parents[2] / "requirements/releases.lock"


def test_every_release_is_locked_with_what_it_pins_and_no_address():
    rows = [line.split() for line in LOCK.read_text().splitlines()[1:]]
    assert [row[0] for row in rows] == [f"{e.name}=={e.release}" for e in RELEASES], "scripts/lock"
    for _, *companions in rows:
        names = [re.fullmatch(r"([\w-]+)==[\w.]+", pin)[1] for pin in companions]
        assert names == ["flashinfer-python", "compressed-tensors"]


@pytest.mark.parametrize("shape", [(2, 256, 8), (3, 160, 11)])
def test_the_stand_in_for_older_flashinfers_tiles_scales_as_the_newest_does(shape):
    from flashinfer.fused_moe.prepare import _swizzle_cutile_fp4_scales

    scales = torch.randint(1, 256, shape, dtype=torch.uint8)
    theirs = _swizzle_cutile_fp4_scales(scales, scale_block_size=16)
    assert torch.equal(interleave_scales(scales), theirs.flatten())
