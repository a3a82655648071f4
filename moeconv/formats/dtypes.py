"""safetensors dtypes, and the narrow floats that NumPy lacks."""

import functools
import math

import numpy as np

_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "I16 U16 F16 BF16",
    32: "I32 U32 F32",
    64: "I64 U64 F64 C64",
}
BITS = {name: bits for bits, names in _BY_BITS.items() for name in names.split()}
FLOATS = ("F32", "BF16", "F16")

E4M3_MAX = 448.0


def _e4m3_values() -> np.ndarray:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = (mantissa + 8 * (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 10)
    values[127] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


def _e2m1_pairs() -> np.ndarray:
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
    values = np.concatenate([magnitudes, -magnitudes])
    high, low = np.divmod(np.arange(256), 16)
    return np.stack([values[low], values[high]], axis=1)


# What each byte means.
E4M3 = _e4m3_values()
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
E2M1_PAIRS = _e2m1_pairs()  # [256, 2]: the low nibble comes first


@functools.lru_cache
def nbytes(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * BITS[dtype] // 8


@functools.cache
def storage_dtype(dtype: str) -> np.dtype:
    """The NumPy type that holds a safetensors dtype's bits."""
    return np.dtype("<f4" if dtype == "F32" else f"<u{BITS[dtype] // 8}")


def to_float32(raw: np.ndarray, dtype: str) -> np.ndarray:
    """Widen exactly. A scale that is typed as a plain byte is an exponent."""
    if dtype == "BF16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    if dtype == "F16":
        return raw.view(np.float16).astype(np.float32)
    if dtype in ("F8_E8M0", "U8"):
        return E8M0[raw]
    return raw


def from_float32(values: np.ndarray, dtype: str) -> np.ndarray:
    """The inverse of `to_float32`, for values that `dtype` can hold."""
    if dtype == "BF16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    if dtype == "F16":
        return values.astype(np.float16).view(np.uint16)
    if dtype in ("F8_E8M0", "U8"):
        return (values.view(np.uint32) >> 23).astype(np.uint8)
    return values


def round_to_e4m3(values: np.ndarray) -> np.ndarray:
    """The nearest E4M3 bytes, ties to even, saturating at 448."""
    magnitude = np.minimum(np.abs(values), E4M3_MAX)
    exponent = np.frexp(np.maximum(magnitude, 2.0**-6))[1] - 1
    steps = np.rint(np.ldexp(magnitude, 3 - exponent))  # 8 to 16, or fewer if subnormal
    return ((exponent + 6) * 8 + steps + 128 * np.signbit(values)).astype(np.uint8)
