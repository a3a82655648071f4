"""The converter's reader gives what the safetensors library gives under each tensor's name.

Every other check reads the source as the converter does, and would share its mistakes. So this one
uses none of its offsets, and has its own account of projections, gate/up order and stacking. From
the dialects it takes only two facts about a suffix: whether the scale divides, and whether a stack
is transposed. A dialect that declares one wrongly is caught only by its producer's test.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from moeconv.checkpoint.dialects import SUFFIXES
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.matrices import MatrixReader, padded_parts
from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.checkpoint.families.family import Stacking
from moeconv.checks.report import Failure
from moeconv.convert.assembled import AssembledCheckpoint
from moeconv.errors import Refusal
from moeconv.experts import Gemm, Matrices
from moeconv.io.header import Entry
from moeconv.stores.store import Store, read

_PROJECTION = re.compile(r"\.(?:([0-9]+)\.)?(gate_up|gate|up|down|w[123])(?:_proj)?(.*)")
_NUMBERED = {"w1": "gate", "w2": "down", "w3": "up"}


def check_by_name(
    store: Store, layer: SourceLayer, scalars: Scalars, stacking: Stacking, experts: Iterable[int]
) -> list[Failure]:
    failures = []
    for gemm in layer.gemms:
        parts = padded_parts(layer, gemm, 1, layer.hidden, layer.intermediate)
        reader = MatrixReader(store, layer, scalars, gemm, parts)
        for expert in experts:
            found = reader.read([expert], range(layer.intermediate))
            for name, kind, role, named in _named(store, layer, stacking, gemm, expert):
                if not _agrees(named, kind, found, scalars, gemm, expert, role):
                    message = f"{name} was not read as the safetensors library reads it."
                    failures.append(Failure("reference", message, layer.prefix, expert=expert))
    return list(dict.fromkeys(failures))


def _agrees(
    named: torch.Tensor,
    kind: str,
    read: Matrices,
    scalars: Scalars,
    gemm: Gemm,
    expert: int,
    role: int,
) -> bool:
    if kind == "input_scale":
        found = scalars.input_scale[gemm][expert, role]
        return np.array_equal(named.numpy(), found, equal_nan=True)
    if scalars.all_zero[gemm][expert, role] and kind != "bias":  # read as zeros, whatever is stored
        return kind != "global_scale" or float(named) == 0
    if kind == "global_scale":
        return float(named) == read.global_scale[0, role]
    matrix = next(array for part, array in read.parts.items() if part == kind)[0, role]
    if matrix.dtype == np.uint8:
        named = named.contiguous().view(torch.uint8)
    elif named.element_size() == 1:  # exponents
        named = torch.exp2(named.view(torch.uint8).double() - 127)
    return np.array_equal(named.to(torch.from_numpy(matrix).dtype).numpy(), matrix)


def _named(
    store: Store, layer: SourceLayer, stacking: Stacking, gemm: Gemm, expert: int
) -> Iterator[tuple[str, str, int, torch.Tensor]]:
    """The name, kind, role and value, [rows, columns] or a scalar, of each part of an expert."""
    for group in layer.tensor_groups:
        entry = group.entries.get(0 if group.pattern.stacked else expert)
        # An idle expert may have no input scale, and shards as a source have no such files.
        if entry is None or group.kind == "shape" or isinstance(store, AssembledCheckpoint):
            continue
        match = _PROJECTION.search(entry.name, len(layer.prefix.rpartition(".")[0]))
        assert match and match[1] in (None, str(expert)), entry.name
        roles = _NUMBERED.get(match[2], match[2]).split("_")
        if roles[0] not in gemm.roles:
            continue
        suffix, stacked = SUFFIXES[match[3][1:]], match[1] is None
        scalar = group.kind in ("global_scale", "input_scale")
        index = expert if stacked and not scalar else None
        with _local(store, entry, index) as path:
            tensor = _load(path, entry.name, index).clone()
        if scalar:
            table = tensor.float().reshape(min(tensor.numel(), layer.experts), -1)
            values = table.expand(layer.experts, len(roles))[expert]
            pieces = (1 / values if suffix.reciprocal else values).unbind()
        else:
            matrix = tensor.reshape(len(tensor), -1)
            if stacked and stacking.transposed and suffix.transposable and tensor.ndim > 1:
                matrix = matrix.T
            alternating = tuple(matrix[first :: len(roles)] for first in range(len(roles)))
            pieces = alternating if stacking.interleaved else matrix.chunk(len(roles))
        for role, piece in zip(roles, pieces, strict=True):
            yield entry.name, group.kind, gemm.roles.index(role), piece


@contextmanager
def _local(store: Store, entry: Entry, index: int | None) -> Iterator[Path]:
    """The tensor's file. Of one in a bucket, a copy with holes wherever it should not be read."""
    if path := store.path_of(entry.file):
        yield path
        return
    size = entry.nbytes if index is None else entry.nbytes // entry.shape[0]
    start = entry.offset + (index or 0) * size
    header = 8 + int.from_bytes(read(store, entry.file, 0, 8), "little")
    with TemporaryDirectory(prefix="moeconv-") as scratch:
        with open(path := Path(scratch, "file.safetensors"), "wb") as file:
            file.write(read(store, entry.file, 0, header))
            file.seek(start)
            file.write(read(store, entry.file, start, size))
            file.truncate(store.size(entry.file))
        yield path


def _load(path: Path, name: str, index: int | None) -> torch.Tensor:
    try:
        with safe_open(path, framework="pt") as tensors:
            return tensors.get_tensor(name) if index is None else tensors.get_slice(name)[index]
    except SafetensorError as error:
        raise Refusal(
            f"The safetensors library cannot read {name} in {path}: {error}.", code="damaged_file"
        ) from None
