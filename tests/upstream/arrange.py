"""FlashInfer's rearrangements, each applied to a stack of experts on the CPU."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import flashinfer
import torch
from flashinfer import deep_gemm
from flashinfer.fused_moe import core, prepare

# Runs a CUDA kernel whose threads do not cooperate, one thread after another.
_ONE_BLOCK_ON_THE_HOST = """
#include <cstdint>
#define __global__
struct { int x, y; } gridDim{1, 1}, blockIdx{0, 0}, blockDim{16, 32}, threadIdx;
%(kernel)s
extern "C" void launch(uint8_t* in, uint8_t* out, int rows, int columns) {
  for (int thread = 0; thread < blockDim.x * blockDim.y; thread++) {
    threadIdx = {thread %% blockDim.x, thread / blockDim.x};
    %(name)s(in, out, rows, columns);
  }
}
"""


def gemm1_rows(stack, gated, values_per_scale=None):
    """trtllm-gen's row order for `[up; gate]`, or for up alone."""
    one = stack[0].reshape(stack.shape[1], -1)
    return stack[
        :, core._maybe_get_cached_w3_w1_permute_indices({}, one, 128, values_per_scale, gated)
    ]


def gemm2_rows(stack, values_per_scale=None):
    one = stack[0].reshape(stack.shape[1], -1)
    return stack[:, core.get_w2_permute_indices_with_cache({}, one, 128, values_per_scale)]


def swizzled(scales):
    """The 128 x 4 tiles, by FlashInfer's one implementation that needs no build."""
    return prepare._swizzle_cutile_fp4_scales(scales, scale_block_size=16).view(scales.shape)


def shuffled_block_major(stack):
    shuffled = (flashinfer.shuffle_matrix_a(matrix, 64) for matrix in stack)
    return torch.stack([core.convert_to_block_layout(matrix, 128) for matrix in shuffled])


def packed_ue8m0(scales, rows):
    """DeepGEMM's int32 [E, rows, words], with its strides, from floats or exponent bytes."""
    if scales.dtype == torch.uint8:
        scales = (scales.int() << 23).view(torch.float32)
    per_row = scales.repeat_interleave(rows // scales.shape[1], dim=1)
    return deep_gemm.get_col_major_tma_aligned_packed_tensor(per_row)


def sm90_folded(scales):
    return prepare.interleave_moe_scales_for_sm90_mixed_gemm(scales)


def sm90_interleaved(codes):
    codes = codes.contiguous()
    result = torch.zeros_like(codes)
    experts, rows, row_bytes = codes.shape
    _sm90_kernel()(codes.data_ptr(), result.data_ptr(), experts * rows, 2 * row_bytes)
    return result


@functools.cache
def _sm90_kernel():
    """FlashInfer's CUDA kernel for that interleave, built from its installed source by g++."""
    name = "interleave_fp4_weights_for_sm90_mixed_gemm_kernel"
    sources = Path(flashinfer.__file__).with_name("data") / "csrc"
    (file,) = sources.rglob("moe_gemm_mixed_utils.cu")
    text = file.read_text()
    start = text.index(f"__global__ void {name}(")
    kernel = text[start : text.index("\n}\n", start) + 2]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "kernel.cpp"), Path(folder, "kernel.so")
        source.write_text(_ONE_BLOCK_ON_THE_HOST % {"kernel": kernel, "name": name})
        subprocess.run(["g++", "-O2", "-fPIC", "-shared", source, "-o", library], check=True)
        launch = ctypes.CDLL(library).launch
    launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int]
    return launch
