"""`pad`: an ordinary checkpoint, padded so that an unmodified engine splits it rightly."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from moeconv.checkpoint.blank import BlankCheckpoint
from moeconv.checkpoint.copies import Copy
from moeconv.checkpoint.header import build_header
from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.matrices import MatrixReader, padded_parts
from moeconv.checkpoint.model import Location, Model, read_model
from moeconv.checkpoint.scalars import Scalars, read_scalars
from moeconv.checkpoint.store import Folder, read_whole
from moeconv.checkpoint.weights import INDEX
from moeconv.checkpoint.widening import widen
from moeconv.convert.plan import (
    common_alignment,
    draft_manifest,
    other_activation,
    output_folder,
    padded_size,
    resized,
    warnings_of,
)
from moeconv.convert.targets import Request
from moeconv.engines.serving import padded_obstacle, padded_serve_command
from moeconv.errors import system_errors
from moeconv.jsonfile import dump
from moeconv.partition import Degree
from moeconv.progress import Advance, warn
from moeconv.shards.workspace import new_checkpoint, require_space
from moeconv.sources import open_store
from moeconv.spans import to_spans
from moeconv.steps.zero_matrix import ZERO_MATRIX
from moeconv.workers import Unit, run_on_threads, worker_count

RECORD = "moeconv-pad.json"


@dataclass(frozen=True)
class Padded:
    path: Path
    source: dict[str, str | None]  # its Hub id and commit, if known
    intermediate: int
    padded_intermediate: int
    bytes_written: int
    warnings: list[str]
    serve_command: str | None
    unservable: str | None

    def to_json(self) -> dict[str, Any]:
        document = dataclasses.asdict(self)
        return {"output": str(document.pop("path")), **document}


@system_errors()
def pad(
    source: Location = ".",
    out: Location | None = None,
    *,
    tp: int | None = None,
    dp: int | None = None,
    ep: int | None = None,
    backend: str = "trtllm",
    arch: str | None = None,
    engine: str = "vllm",
    revision: str | None = None,
    workers: int | None = None,
    strict: bool = False,
    align: int = 1,
    activation: str | None = None,
) -> Padded:
    """Write the source again, in its own dialect, with zeros after its intermediate columns."""
    degree, workers = Degree.typed(tp, dp, ep), worker_count(workers)
    store = open_store(source, revision)
    folder = output_folder(store, out, f"padded-{backend}-tp{degree.tp}")
    model, request = read_model(store), Request(backend, arch, engine, align, activation=activation)
    alignment = max(align, common_alignment(draft_manifest(model, request, degree)))
    manifest = draft_manifest(model, dataclasses.replace(request, align=alignment), degree)
    old, size = next(iter(model.layers.values())).intermediate, padded_size(manifest)
    config = resized(model, size)
    scalars = {prefix: read_scalars(store, layer) for prefix, layer in model.layers.items()}
    warnings = [*model.left_out, *warnings_of(model, request, manifest), *_scale_warnings(scalars)]
    warn(warnings, strict)

    copies = {copy.entry.name: copy for copy in widen(model, model.weights.tensors.values(), size)}
    blank_headers = _headers(model, copies)
    origin = {"id": store.id, "commit": store.commit}
    small = {n: read_whole(store, n) for n in model.small_files if n.lower() not in config.files}
    small |= {name: dump(document) for name, document in config.files.items()}
    small[RECORD] = dump({"source": origin, "intermediate": old, "padded_intermediate": size})
    if model.weights.index or len(blank_headers) > 1:
        homes = {name: copies[name].entry.file for name in sorted(copies)}
        small[INDEX] = dump(
            {
                "metadata": {"total_size": sum(c.nbytes for c in copies.values())},
                "weight_map": homes,
            }
        )

    with new_checkpoint(folder, [*small, *blank_headers]) as staging:
        blank = BlankCheckpoint(staging, blank_headers)
        require_space(folder, written := sum(blank.sizes.values()) + sum(map(len, small.values())))
        store.fetch(blank_headers)
        blank.create(small)
        plain = [
            copies[e.name] for e in (*model.common, *model.entries("global_scale", "input_scale"))
        ]
        units = [
            Unit(partial(blank.write_copies, store, plain), sum(copy.nbytes for copy in plain))
        ]
        for prefix, padded in read_model(Folder(staging)).layers.items():
            nbytes = sum(entry.nbytes for entry in padded.entries("codes", "scales", "bias"))
            units.append(Unit(partial(_pad_layer, model, scalars[prefix], padded, blank), nbytes))
        run_on_threads("Padding", units, workers)
        blank.sync()
    unservable = other_activation(model, manifest) or padded_obstacle(
        manifest, config, [entry.name for entry in model.common]
    )
    command = None if unservable else padded_serve_command(manifest, str(folder))
    return Padded(folder, origin, old, size, written, warnings, command, unservable)


def _headers(model: Model, copies: dict[str, Copy]) -> dict[str, bytes]:
    """The source's files, each with the same tensors in the same order."""
    files: dict[str, dict] = {file: {} for file in model.weights.headers}
    for name, copy in copies.items():
        files[copy.entry.file][name] = copy.entry.dtype, copy.shape
    return {file: build_header(tensors) for file, tensors in files.items()}


def _scale_warnings(scalars: dict[str, Scalars]) -> list[str]:
    untied = (
        "gate and up have different global scales, which padding cannot mend and an engine may "
        "merge wrongly; `moeconv shard` keeps both"
    )
    warnings = []
    for prefix, layer in scalars.items():
        found = {
            ZERO_MATRIX.reason: layer.all_zero.values(),
            untied: [scale != scale[:, :1] for scale in layer.global_scale.values()],
        }
        for reason, masks in found.items():
            if experts := np.flatnonzero(np.hstack([*masks]).any(axis=1)).tolist():
                warnings.append(f"{prefix}, expert {to_spans(experts)}: {reason}.")
    return warnings


def _pad_layer(
    model: Model, scalars: Scalars, padded: SourceLayer, blank: BlankCheckpoint, advance: Advance
) -> None:
    layer = model.layers[padded.prefix]
    for gemm in layer.gemms:
        parts = padded_parts(layer, gemm, 1, layer.hidden, padded.intermediate)
        reader = MatrixReader(model.store, layer, scalars, gemm, parts)
        for expert in range(layer.experts):
            one = range(expert, expert + 1)
            blank.write_experts(
                padded, gemm, one, reader.read(one, range(layer.intermediate)).parts, advance
            )
