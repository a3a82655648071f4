"""What a layer probably is, when no format matches it. A hint only words the refusal."""

from collections.abc import Iterable

from moeconv.experts import Shape
from moeconv.formats import FORMATS
from moeconv.io.dtypes import FLOATS
from moeconv.io.header import Entry

SUPPORTED = f"moeconv takes {', '.join(FORMATS)}"


def packed_integers(entries: Iterable[Entry]) -> str | None:
    """GPTQ, AWQ and compressed-tensors pack integer weights into I32."""
    taken = {dtype for format in FORMATS.values() for dtype in format.codes.dtypes}
    for entry in entries:
        if entry.dtype in {"I32"} - taken and entry.name.endswith(("qweight", "weight_packed")):
            return (
                f"{entry.name} in {entry.file} holds packed integers: this is an INT4 or INT8 "
                f"model. {SUPPORTED}; quantize the original model to one of them."
            )
    return None


def unknown_format(codes: Entry, scales: Entry, matrix: Shape, per_row: bool) -> str:
    """`matrix` is the [rows, columns] of one projection. `per_row`: it has a scale a row."""
    rows, columns = matrix
    verdict = "That is no known format"
    if per_row:
        verdict = "No kernel here takes a scale for each row"
    elif codes.dtype in ("U8", "I8") and scales.dtype in FLOATS:
        verdict = "That is how INT4 and INT8 models are stored"
    return (
        f"{codes.name} in {codes.file} is {codes.dtype} {list(codes.shape)}, with scales "
        f"{scales.dtype} {list(scales.shape)}, for a matrix of {rows} x {columns}. {verdict}: "
        f"{SUPPORTED}."
    )
