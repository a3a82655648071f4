"""Whether a layer's decoded weights have a size that training gives.

A scale that is inverted, missing or applied twice makes them thousands of times too large or small.
"""

import math

import numpy as np

from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.matrices import MatrixReader, padded_parts
from moeconv.checkpoint.scalars import Scalars
from moeconv.experts import Gemm
from moeconv.io.descriptors import files_kept_open
from moeconv.io.dtypes import storage_dtype, to_float32
from moeconv.io.store import Store

# Of the root mean square, which is near 0.02 in trained experts. Idle experts do decay to nothing,
# so both limits are on a layer's largest matrix.
LARGEST, SMALLEST = 50.0, 1e-4

_SCALES = 64  # read of each matrix, to find the one worth decoding
_ROWS = 128  # decoded of that one


@np.errstate(all="ignore")
@files_kept_open()
def implausible_size(
    store: Store, layer: SourceLayer, scalars: Scalars, files: set[str]
) -> str | None:
    """A warning, if any, about the experts that lie in these files."""
    parts = layer.format.part_formats(biased=True)
    groups = [group for group in layer.tensor_groups if group.kind in parts]
    elsewhere = {
        expert
        for group in groups
        for number, entry in group.entries.items()
        if entry.file not in files
        for expert in (range(layer.experts) if group.pattern.stacked else [number])
    }
    experts = [expert for expert in range(layer.experts) if expert not in elsewhere]
    for gemm in layer.gemms if experts else ():
        if (  # none can be too large, and the first is not too small
            _ceiling(layer, scalars, gemm) <= LARGEST
            and _bounds(store, layer, scalars, gemm, experts[:1]).min() >= 100 * SMALLEST
        ):
            continue
        for role, bounds in enumerate(_bounds(store, layer, scalars, gemm, experts).T):
            # A bound is seldom 100 times the size, and never below it by much.
            if 100 * SMALLEST <= bounds.max() <= LARGEST:
                continue
            expert = experts[bounds.argmax()]
            size = _measure(store, layer, scalars, gemm, expert, role)
            # A rank's few experts may all be idle ones.
            if size > LARGEST or (0 < size < SMALLEST and len(experts) == layer.experts):
                return (
                    f"{layer.prefix}, expert {expert}: its {gemm.roles[role]} weights decode to a "
                    f"typical size of {size:.2g}, and a trained model's are near 0.02. Its scales "
                    "may be damaged, inverted or misnamed: export the checkpoint again."
                )
    return None


def _ceiling(layer: SourceLayer, scalars: Scalars, gemm: Gemm) -> float:
    """The largest weight that the format can give with these global scales."""
    tables = [part.values for part in layer.format.part_formats(biased=False).values()]
    largest = (np.inf if values is None else float(np.nanmax(values)) for values in tables)
    return math.prod(largest, start=float(scalars.global_scale[gemm].max()))


def _bounds(
    store: Store, layer: SourceLayer, scalars: Scalars, gemm: Gemm, experts: list[int]
) -> np.ndarray:
    """[experts, roles]: the largest code, times the global scale and a typical block scale."""
    codes, scales = layer.format.codes, layer.format.scales
    assert codes.values is not None
    bounds = scalars.global_scale[gemm][experts].astype(np.float64) * np.nanmax(codes.values)
    bounds[scalars.all_zero[gemm][experts]] = 0
    for group in layer.find(gemm, "scales") if scales else ():
        assert scales
        rows, columns = scales.shape(*gemm.size(layer.hidden, layer.intermediate))
        blocks = np.empty((len(experts), min(_SCALES, rows * columns)), scales.dtype)
        for expert, block in zip(experts, blocks, strict=True):
            entry, offset = group.locate(expert)
            if scales.values is None:  # floats, of any type
                raw = np.empty(len(block), storage_dtype(entry.dtype))
                store.read_into(entry.file, offset, raw)
                block[:] = to_float32(raw, entry.dtype)
            else:
                store.read_into(entry.file, offset, block)
        blocks = blocks if scales.values is None else scales.values[blocks]
        bounds[:, group.roles_in(gemm)] *= np.nan_to_num(blocks).mean(1, np.float64)[:, None]
    return bounds


def _measure(
    store: Store, layer: SourceLayer, scalars: Scalars, gemm: Gemm, expert: int, role: int
) -> float:
    parts = padded_parts(layer, gemm, 1, layer.hidden, layer.intermediate)
    reader = MatrixReader(store, layer, scalars, gemm, parts)
    matrices = reader.read(range(expert, expert + 1), range(layer.intermediate))
    codes, scales = layer.format.codes, layer.format.scales
    assert codes.values is not None
    stored = matrices.parts["codes"][0, role, :_ROWS]
    weights = codes.values[stored].reshape(len(stored), -1).astype(np.float64)
    if scales:
        blocks = matrices.parts["scales"][0, role]
        rows, columns = (np.arange(n) // step for n, step in zip(weights.shape, scales.block))  # noqa: B905
        blocks = blocks[np.ix_(rows, columns)]
        weights *= blocks if scales.values is None else scales.values[blocks]
    return float(np.sqrt(np.mean(weights**2)) * matrices.global_scale[0, role])
