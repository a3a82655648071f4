"""Reorderings of a [rows, columns] array that follow a kernel's tiles."""

from moeconv.experts import Shape
from moeconv.layouts.rearrange import Rearrange


class _Swizzle(Rearrange):
    def shape(self, shape: Shape) -> Shape:
        return shape  # kernels want the nominal shape kept


# trtllm-gen's row shuffles, for epilogue tiles of 128 and of 64: rows 0, 4, 8 ... 1, 5, 9 ...
SHUFFLE_32 = Rearrange("(m_tile m8 m4) k -> (m_tile m4 m8) k", m8=8, m4=4)
SHUFFLE_16 = Rearrange("(m_tile m8 m2) k -> (m_tile m2 m8) k", m8=8, m2=2)

# Blackwell's scale tiles of 128 rows by 4 columns.
SWIZZLE_128X4 = _Swizzle(
    "(m_tile m4 m32) (k_tile k4) -> m_tile k_tile m32 m4 k4", m4=4, m32=32, k4=4
)

BLOCK_MAJOR_K = Rearrange("n (block k) -> block n k", k=128)

# Hopper's mixed-input GEMM reads scales in tiles of 64 rows by 4 columns.
FOLD_64X4 = Rearrange(
    "(m_tile m4 m16) (k_tile k4) -> m_tile k_tile m16 (m4 k4)", m4=4, m16=16, k4=4
)

# A bias is held as one column.
VECTOR = Rearrange("n k -> (n k)")
