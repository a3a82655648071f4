"""Reorderings of a [rows, columns] array that follow a kernel's tiles."""

from moeconv.experts import Shape
from moeconv.layouts.rearrange import Rearrange


class _Swizzle(Rearrange):
    def shape(self, shape: Shape) -> Shape:
        return shape  # kernels want the nominal shape kept


# trtllm-gen's row shuffles, for epilogue tiles of 128 and of 64: rows 0, 4, 8 ... 1, 5, 9 ...
SHUFFLE_32 = Rearrange("(tile a b) k -> (tile b a) k", a=8, b=4)
SHUFFLE_16 = Rearrange("(tile a b) k -> (tile b a) k", a=8, b=2)

# Blackwell's scale tiles of 128 rows by 4 columns.
SWIZZLE_128X4 = _Swizzle("(down a r) (across c) -> down across r a c", a=4, r=32, c=4)

BLOCK_MAJOR_K = Rearrange("n (block k) -> block n k", k=128)

# Hopper's mixed-input GEMM reads scales in tiles of 64 rows by 4 columns.
FOLD_64X4 = Rearrange("(down a r) (across c) -> down across r (a c)", a=4, r=16, c=4)

# A bias is held as one column.
VECTOR = Rearrange("n k -> (n k)")
