"""The tensors each kernel expects, arranged by the installed FlashInfer's own functions.

Nothing in this package imports moeconv. Every permutation, swizzle and bit shuffle is
FlashInfer's. The reading, the cut, the padding, the order of those functions and the scalar
formulas are written here a second time, from docs/format.md.
"""

from .source import Layer, Projection, read_layer, read_tensors

__all__ = ["Layer", "Projection", "read_layer", "read_tensors"]
