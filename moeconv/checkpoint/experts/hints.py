"""What a layer probably is, when no format matches it. A hint only words the refusal."""

from collections.abc import Iterable

from moeconv.experts import Shape
from moeconv.formats import FORMATS
from moeconv.formats.dtypes import FLOATS
from moeconv.io.header import Entry

SUPPORTED = f"moeconv takes {', '.join(FORMATS)}"

# By the end of a tensor's name.
_INTEGER_FEATURES = {
    "g_idx": "reorders the groups (activation ordering by group)",
    "qweight": "is packed as GPTQ and AWQ pack integers",
    "zero_point": "holds zero points (asymmetric quantization)",
}


def other_integers(entries: Iterable[Entry]) -> str | None:
    """Integer schemes other than compressed-tensors' symmetric one."""
    found = {end: e for e in entries for end in _INTEGER_FEATURES if e.name.endswith(end)}
    features = [f"{found[end].name} {_INTEGER_FEATURES[end]}" for end in sorted(found)]
    if not features:
        return None
    return (
        f"{', and '.join(features)}. moeconv takes INT4 only as compressed-tensors packs it, "
        "symmetric and with its groups in order: quantize the original model that way."
    )


def unknown_format(codes: Entry, scales: Entry, matrix: Shape) -> str:
    """`matrix` is the [rows, columns] of one projection."""
    rows, columns = matrix
    verdict = "That is no known format"
    if codes.dtype == "I32" and codes.shape[-1] * 8 == columns:
        verdict = "That is INT4, but not in groups of 16, 32, 64, 128 or 256"
    elif codes.dtype == "I32" and codes.shape[-1] * 4 == columns:
        verdict = "That is how compressed-tensors packs INT8"
    elif codes.dtype in ("U8", "I8") and scales.dtype in FLOATS:
        verdict = "That is how INT8 models, and ModelOpt's INT4 ones, are stored"
    return (
        f"{codes.name} in {codes.file} is {codes.dtype} {list(codes.shape)}, with scales "
        f"{scales.dtype} {list(scales.shape)}, for a matrix of {rows} x {columns}. {verdict}: "
        f"{SUPPORTED}."
    )
