"""`pad`: an ordinary checkpoint, padded so that an unmodified engine splits it rightly."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from moeconv.api.sources import open_store
from moeconv.checkpoint.config import Config
from moeconv.checkpoint.describe import fingerprint
from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.matrices import MatrixReader, padded_parts
from moeconv.checkpoint.model import Location, Model, read_model
from moeconv.checkpoint.scalars import Scalars, read_scalars
from moeconv.checkpoint.weights import INDEX
from moeconv.checks.padded import check_padded_bytes, check_padded_files
from moeconv.checks.source import edited_small_files, examine_weights
from moeconv.convert.checkpoint_writer import CheckpointWriter
from moeconv.convert.copies import Copy
from moeconv.convert.planning import (
    common_alignment,
    draft_manifest,
    output_folder,
    padded_size,
    resized,
    warnings_of,
)
from moeconv.convert.stamps import changed_under_run, is_as_planned, source_stamps, touched_files
from moeconv.convert.target_choice import DEFAULT_BACKEND, Request, resolve
from moeconv.convert.widening import widen
from moeconv.engines.servability import unservable_reason, unsupported_padded
from moeconv.engines.serving import ENGINES, padded_serve_command
from moeconv.errors import CheckFailed, Refusal, system_errors
from moeconv.io.header import build_header
from moeconv.io.jsonfile import dump
from moeconv.io.store import Folder, read_whole
from moeconv.io.writer import checksum
from moeconv.parallel import ParallelConfig
from moeconv.runtime.progress import Advance, warn
from moeconv.runtime.spans import to_spans, whole_number
from moeconv.runtime.workers import Unit, run_on_threads, worker_count
from moeconv.shards.manifest import FileRecord
from moeconv.shards.new_checkpoint import clear_unfinished, new_checkpoint
from moeconv.shards.pad_record import PAD_RECORD, PadRecord
from moeconv.shards.workspace import require_space
from moeconv.transforms.zero_matrix import ZERO_MATRIX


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
    backend: str = DEFAULT_BACKEND,
    arch: str | None = None,
    engine: str = "vllm",
    revision: str | None = None,
    workers: int | None = None,
    strict: bool = False,
    align: int = 1,
    activation: str | None = None,
    gpu: str | None = None,
) -> Padded:
    """Write the source again, in its own dialect, with zeros after its intermediate columns.

    If `out` already holds that checkpoint, it is checked and nothing is written.
    """
    parallel, workers = ParallelConfig.typed(tp, dp, ep), worker_count(workers)
    store = open_store(source, revision)
    model = read_model(store)
    model.require_experts()
    request = resolve(model, Request(backend, arch, engine, align, activation=activation, gpu=gpu))
    folder = output_folder(store, out, f"padded-{request.backend}-tp{parallel.tp}")
    stamps, notes = source_stamps(model), [*model.left_out, *edited_small_files(model)]
    alignment = common_alignment(draft_manifest(model, request, parallel))
    alignment = max(alignment, whole_number(align, "--align"))
    manifest = draft_manifest(model, dataclasses.replace(request, align=alignment), parallel)
    old, size = next(iter(model.layers.values())).intermediate, padded_size(manifest)
    config = resized(model, size)
    scalars = {prefix: read_scalars(store, layer) for prefix, layer in model.layers.items()}
    warnings = [*notes, *warnings_of(model, request, manifest), *_scale_warnings(scalars)]
    warn(warnings, strict)
    origin = {"id": store.id, "commit": store.commit}
    record = PadRecord(origin, old, size, fingerprint(model, scalars))

    def examine() -> None:
        warn(damage := examine_weights(model, scalars, set(model.weights.headers), workers), strict)
        warnings.extend(damage)

    clear_unfinished(folder)
    if (folder / PAD_RECORD).exists():
        _require_same(folder, record, workers)
        examine()
        if failures := check_padded_bytes(folder, model, scalars, workers):
            raise _other_checkpoint(folder, f", or the source has changed ({failures[0]})")
        written = 0
    else:
        copies = {c.entry.name: c for c in widen(model, model.weights.tensors.values(), size)}
        headers, small = _headers(model, copies), _small_files(model, config, copies)
        with new_checkpoint(folder, [*small, *headers, PAD_RECORD]) as staging:
            writer = CheckpointWriter(staging, headers)
            written = sum(writer.sizes.values()) + sum(map(len, small.values()))
            require_space(folder, written)
            examine()
            writer.create(small)
            _fill(writer, model, scalars, copies, workers)
            if touched := touched_files(stamps, source_stamps(model)):
                planned = is_as_planned(model, record.fingerprint or "")
                if not planned or check_padded_bytes(staging, model, scalars, workers):
                    raise changed_under_run(model, touched)
            files = _checksums(staging, sorted([*small, *headers]), workers)
            (staging / PAD_RECORD).write_bytes(dataclasses.replace(record, files=files).to_bytes())
            writer.sync()
    unservable = unservable_reason(ENGINES[engine], manifest, model, config)
    unservable = unservable or unsupported_padded(ENGINES[engine], config)
    command = None if unservable else padded_serve_command(manifest, str(folder))
    return Padded(folder, origin, old, size, written, warnings, command, unservable)


def _require_same(folder: Path, record: PadRecord, workers: int) -> None:
    earlier = PadRecord.read(folder)
    if earlier.files and (failures := check_padded_files(folder, earlier, workers)):
        raise CheckFailed(
            f"{folder} is damaged: {failures[0].message} Delete it, or give another -o."
        )
    if earlier.fingerprint not in (None, record.fingerprint):
        raise _other_checkpoint(folder, ", or the source has changed")
    if earlier.padded_intermediate != record.padded_intermediate:
        raise Refusal(
            f"{folder} is padded to {earlier.padded_intermediate}, not to "
            f"{record.padded_intermediate}. Give -o a new or empty folder."
        )


def _other_checkpoint(folder: Path, more: str) -> Refusal:
    return Refusal(f"{folder} was padded from another source{more}. Give -o a new or empty folder.")


def _small_files(model: Model, config: Config, copies: dict[str, Copy]) -> dict[str, bytes]:
    names = (name for name in model.small_files if name.lower() not in (*config.files, PAD_RECORD))
    small = {name: read_whole(model.store, name) for name in names}
    small |= {name: dump(document) for name, document in config.files.items()}
    if model.weights.index or len(model.weights.headers) > 1:
        total = sum(copy.nbytes for copy in copies.values())
        weight_map = {name: copies[name].entry.file for name in sorted(copies)}
        small[INDEX] = dump({"metadata": {"total_size": total}, "weight_map": weight_map})
    return small


def _fill(
    writer: CheckpointWriter,
    model: Model,
    scalars: dict[str, Scalars],
    copies: dict[str, Copy],
    workers: int,
) -> None:
    plain = [copies[e.name] for e in (*model.common, *model.entries("global_scale", "input_scale"))]
    units = [Unit(partial(writer.write_copies, model.store, plain), sum(c.nbytes for c in plain))]
    for prefix, padded in read_model(Folder(writer.folder)).layers.items():
        nbytes = sum(entry.nbytes for entry in padded.entries(*padded.format.parts, "bias"))
        units.append(Unit(partial(_pad_layer, model, scalars[prefix], padded, writer), nbytes))
    run_on_threads("Padding", units, workers)


def _checksums(folder: Path, names: list[str], workers: int) -> dict[str, FileRecord]:
    units = [Unit(partial(checksum, folder / n), (folder / n).stat().st_size) for n in names]
    return dict(zip(names, run_on_threads("Checksums", units, workers), strict=True))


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
    model: Model, scalars: Scalars, padded: SourceLayer, writer: CheckpointWriter, advance: Advance
) -> None:
    layer = model.layers[padded.prefix]
    for gemm in layer.gemms:
        parts = padded_parts(layer, gemm, 1, layer.hidden, padded.intermediate)
        reader = MatrixReader(model.store, layer, scalars, gemm, parts)
        for expert in range(layer.experts):
            one = range(expert, expert + 1)
            writer.write_experts(
                padded, gemm, one, reader.read(one, range(layer.intermediate)).parts, advance
            )
