"""Activations are rounded as the producer rounds the same formats."""

import pytest
import setuptools  # noqa: F401  (for ModelOpt; it cannot be imported once pip has been)
import torch
from flashinfer.fused_moe.prepare import _swizzle_cutile_fp4_scales

from moeconv.kernels import cutlass, precision
from moeconv.kernels.precision import E2M1_VALUES, exponent_bytes


@pytest.fixture
def tokens():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(37, 256, generator=generator) * torch.logspace(-1, 1, 37)[:, None]


def test_nvfp4_bytes_equal_modelopts(tokens):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    scale = torch.tensor(2.0**-5)
    theirs, scales, _ = NVFP4QTensor.quantize(tokens, 16, weights_scaling_factor_2=scale)
    ours = precision.NVFP4.quantize(tokens, 1 / scale)
    assert torch.equal(ours.codes, theirs._quantized_data)
    assert torch.equal(ours.scales.float(), scales.float())
    values = theirs.dequantize(scale=scales, double_scale=scale, block_sizes={-1: 16})
    assert torch.equal(ours.values, values)


def test_mxfp8_bytes_equal_modelopts(tokens):
    from modelopt.torch.quantization.qtensor import MXFP8QTensor

    theirs, scales = MXFP8QTensor.quantize(tokens)
    ours = precision.MXFP8.quantize(tokens)
    assert torch.equal(ours.codes.float(), theirs._quantized_data.float())
    assert torch.equal(exponent_bytes(ours.scales), scales)


def test_an_nvfp4_tie_goes_to_the_even_code():
    grid = torch.tensor(E2M1_VALUES)
    block = torch.cat([(grid[1:] + grid[:-1]) / 2, torch.full((9,), 6.0)])
    values = precision.NVFP4.quantize(block, torch.tensor(1.0)).values
    assert values[:7].tolist() == [0, 1, 1, 2, 2, 4, 4]


@pytest.mark.parametrize("name", ["FP8_TENSOR", "FP8_BLOCK", "FP8_BLOCK_UE8M0", "MXFP8", "NVFP4"])
def test_zeros_and_overflow_give_no_nan(name):
    tokens = torch.tensor([[0.0], [1e9]]).expand(2, 128)
    values = getattr(precision, name).quantize(tokens, torch.tensor(1.0)).values
    assert not values[0].any()
    assert values[1].isfinite().all() and (values[1] >= 448).all()


def test_token_scales_are_tiled_as_flashinfer_tiles_them():
    scales = torch.randint(0, 256, (130, 6), dtype=torch.uint8)
    theirs = _swizzle_cutile_fp4_scales(scales[None], scale_block_size=16)
    assert torch.equal(cutlass._tiled(scales).flatten(), theirs.flatten())
