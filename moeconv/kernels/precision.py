"""The number formats that kernels round activations to.

Written in torch, so that the same code feeds a kernel and simulates one, and needs no compiler.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moeconv.formats.dtypes import E2M1_PAIRS

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
E2M1_VALUES = tuple(E2M1_PAIRS[:8, 0].tolist())
E2M1_MAX = E2M1_VALUES[-1]


class Quantized(NamedTuple):
    codes: Tensor
    scales: Tensor | None  # [..., blocks], row-major
    values: Tensor  # float32: what the codes and scales stand for


@dataclass(frozen=True)
class Precision:
    name: str
    # Takes the values, and the reciprocal input scale if the format has a static one.
    quantize: Callable[..., Quantized]
    # Worst relative error of a token with right weights. None: derive it by simulation.
    tolerance: float | None
    # The largest magnitude that fits, in units of the input scale. None: no static scale.
    largest: float | None = None


def to_bf16(x: Tensor, gscale: Tensor | None = None) -> Quantized:
    codes = x.to(torch.bfloat16)
    return Quantized(codes, None, codes.float())


def to_fp8_tensor(x: Tensor, gscale: Tensor) -> Quantized:
    codes = _to_e4m3(x.float() * gscale)
    return Quantized(codes, None, codes.float() / gscale)


def to_fp8_blocks(
    x: Tensor, gscale: Tensor | None = None, *, block: int, power_of_two: bool
) -> Quantized:
    blocks = _blocks(x, block)
    scales = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-10) / E4M3_MAX
    if power_of_two:  # rounded up, on the bits: UE8M0 keeps the exponent alone
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    codes = _to_e4m3(blocks / scales)
    values = (codes.float() * scales).flatten(-2)[..., : x.shape[-1]]
    return Quantized(codes.flatten(-2), scales.squeeze(-1), values)


def to_nvfp4(x: Tensor, gscale: Tensor) -> Quantized:
    blocks = _blocks(x, 16) * gscale
    scales = _to_e4m3(blocks.abs().amax(-1, keepdim=True) / E2M1_MAX)
    steps = scales.float()
    grid = torch.tensor(E2M1_VALUES, device=x.device)
    scaled = torch.where(steps > 0, blocks / steps, 0).abs()
    midpoints = (grid[1:] + grid[:-1]) / 2
    below, above = (torch.bucketize(scaled, midpoints, right=side) for side in (False, True))
    index = torch.where(below % 2 == 0, below, above)  # a tie goes to the even code
    nibbles = (index + 8 * (blocks < 0)).to(torch.uint8).flatten(-2)
    values = (grid[index].copysign(blocks) * steps / gscale).flatten(-2)[..., : x.shape[-1]]
    return Quantized(nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scales.squeeze(-1), values)


def exponent_bytes(scales: Tensor) -> Tensor:
    """Float32 powers of two as UE8M0."""
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


def _blocks(x: Tensor, block: int) -> Tensor:
    return torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % block)).unflatten(-1, (-1, block))


def _to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)  # the bare cast overflows to NaN


BF16 = Precision("BF16", to_bf16, 0.01)
FP8_TENSOR = Precision("FP8", to_fp8_tensor, 0.08, largest=E4M3_MAX)
FP8_BLOCK = Precision("FP8", partial(to_fp8_blocks, block=128, power_of_two=False), 0.08)
FP8_BLOCK_UE8M0 = Precision("FP8", partial(to_fp8_blocks, block=128, power_of_two=True), 0.08)
MXFP8 = Precision("MXFP8", partial(to_fp8_blocks, block=32, power_of_two=True), 0.08)
NVFP4 = Precision("NVFP4", to_nvfp4, None, largest=E4M3_MAX * E2M1_MAX)
