"""Read as their kernel addresses them, a rank's tensors are the source's, bit for bit.

This goes by a target's index formulas and its epilogue's arithmetic, as the reference does, and
not by the code that wrote the tensors. No weight is decoded.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from moeconv.checks.report import Failure
from moeconv.checks.scope import ExpertGroup
from moeconv.convert.slicing import RankSlice
from moeconv.experts import DOWN, Activation, Gemm
from moeconv.layouts.arrays import contiguous
from moeconv.runtime.progress import Advance
from moeconv.shards.reading import StoredLayer
from moeconv.targets.epilogue import Arithmetic, SoftClamp
from moeconv.targets.rank_tensors import RankTensors
from moeconv.targets.target import TensorLayout, stored_name

_BAND_BYTES = 2**19  # compared at a time, in cache
_ROUNDING = 1e-6  # a stored scalar is up to three float32 operations away from the source's
_MEANING = "What the kernel makes of its scalars"


@dataclass(frozen=True)
class Compared:
    failures: list[Failure]
    lossy_layers: set[str] = field(default_factory=set)  # in which a lossy transform was applied


def compare_experts(
    stored: dict[int, StoredLayer], group: ExpertGroup, advance: Advance
) -> Compared:
    sharder, lossy = group.sharder, False
    tensors = sharder.tensors
    wrong: dict[int, dict[str, int | None]] = {rank: {} for rank in stored}  # name: first expert
    scalars = {}
    for rank, layer in stored.items():
        names = [name for name, entry in layer.entries.items() if len(entry.shape) < 2]
        scalars[rank] = layer.read(group.experts, names)
        if layer.tensors.input_scales != tensors.input_scales:
            wrong[rank]["The manifest's input_scales"] = None
        elif (each := layer.tensors.packed_input_scales) and each != sharder.packed_input_scales():
            wrong[rank]["The manifest's expert_input_scales"] = None
        for name, value in tensors.layer_scalars().items():
            if scalars[rank][name] != value:
                wrong[rank][name] = None
    scales: dict[tuple[int, Gemm], list[np.ndarray]] = defaultdict(list)
    for ranks in sharder.parallel.adjacent_ranks(group.ranks):
        for rank_slice in sharder.rank_slices(ranks, group.experts):
            for step, *_ in sharder.adjust(rank_slice):
                lossy |= step.lossy
            rank = rank_slice.rank
            scales[rank, rank_slice.gemm].append(rank_slice.matrices.global_scale)
            for name, index in _differing_parts(tensors, stored[rank], rank_slice, advance):
                wrong[rank].setdefault(name, rank_slice.experts[index])
    verdicts: dict[object, list[tuple[str, int]]] = {}  # TP ranks nearly always hold the same
    for (rank, gemm), batches in scales.items():
        scale = np.concatenate(batches)
        key = gemm, *(array.tobytes() for array in (scale, *scalars[rank].values()))
        if key not in verdicts:
            verdicts[key] = [*_differing_scalars(tensors, gemm, scale, scalars[rank])]
        for name, index in verdicts[key]:
            wrong[rank].setdefault(name, group.experts[index])
    failures = [
        Failure("bytes", f"{name} differs from what the source gives.", group.prefix, rank, expert)
        for rank, names in wrong.items()
        for name, expert in names.items()
        if name != _MEANING or len(names) == 1  # or it only follows from another
    ]
    return Compared(failures, {group.prefix} if lossy else set())


def _differing_parts(
    tensors: RankTensors, layer: StoredLayer, rank_slice: RankSlice, advance: Advance
) -> Iterator[tuple[str, int]]:
    """Each tensor that differs, with the index of the expert in the batch."""
    gemm = rank_slice.gemm
    for part, sources in tensors.in_kernel_units(gemm, rank_slice.matrices).items():
        name, layout = stored_name(gemm, part), tensors.stored(part)
        stored = layer.read(rank_slice.experts, [name])[name]
        for index, (found, source) in enumerate(zip(stored, sources, strict=True)):
            agrees = _reads_as(layout, found, source)
            if found.nbytes > source.nbytes:  # the layout adds bytes, which the formulas skip
                laid_out = layout.layout.apply(source[None], source.shape)
                agrees &= same(found, contiguous(laid_out).reshape(found.shape))
            if not agrees:
                yield name, index
        advance(stored.nbytes)


def _reads_as(layout: TensorLayout, stored: np.ndarray, source: np.ndarray) -> bool:
    """`source` is [roles, rows, columns]. Rows are looked up where they lie, and not moved."""
    numbers = layout.row_numbers(source.shape)
    rows, source = _as_words(layout.rows(stored, source.shape), source)
    band = max(1, _BAND_BYTES // source[:, 0].nbytes)
    return all(
        (rows.take(numbers[:, at : at + band], axis=0) == source[:, at : at + band]).all()
        for at in range(0, source.shape[1], band)
    )


def same(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(*_as_words(a, b))


def _as_words(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """To be compared bit for bit, eight bytes at a time where the rows allow."""
    rows = all(x.strides[-1] == x.itemsize and x.shape[-1] * x.itemsize % 8 == 0 for x in (a, b))
    word = "u8" if rows else f"u{a.itemsize}"
    return a.view(word), b.view(word)


def _differing_scalars(
    tensors: RankTensors, gemm: Gemm, scale: np.ndarray, stored: dict[str, np.ndarray]
) -> Iterator[tuple[str, int]]:
    """Each that does not follow from the global scales, with the index of the expert."""
    for name, wanted in tensors.expert_scalars(gemm, scale).items():
        yield from ((name, int(index)) for index in np.flatnonzero(stored[name] != wanted))
    units = tensors.bias_unit(gemm, scale).tolist()
    for index, weights in enumerate(scale.tolist()):
        own = {name: array[index] if array.ndim else array for name, array in stored.items()}
        try:
            arithmetic = tensors.target.epilogue.arithmetic(tensors.spec, own)
        except ZeroDivisionError:
            yield _MEANING, index
            continue
        applied = arithmetic.gemm2 if gemm == DOWN else arithmetic.gemm1
        pairs = [
            *zip((applied.input * each for each in applied.output), weights, strict=False),
            *zip(applied.bias, units[index] if tensors.spec.biased else (), strict=False),
            *_constants(arithmetic, tensors.spec.activation),
        ]
        if not all(math.isclose(*pair, rel_tol=_ROUNDING) for pair in pairs):
            yield _MEANING, index


def _constants(arithmetic: Arithmetic, activation: Activation) -> Iterator[tuple[float, float]]:
    """Each of the activation's that the kernel is given, beside the model's."""
    if not (clamp := arithmetic.clamp):
        return
    wanted: tuple[float | None, ...] = (activation.beta, activation.linear_beta)
    if not isinstance(clamp, SoftClamp):
        wanted = (activation.alpha, activation.beta, activation.limit, activation.limit)
    for found, value in zip(vars(clamp).values(), wanted, strict=True):
        yield found, math.nan if value is None else value
