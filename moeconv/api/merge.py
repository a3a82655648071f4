"""`merge`: the source checkpoint again, from the shards."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from moeconv.checkpoint.config import CONFIG, QUANT_CONFIG
from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.matrices import padded_parts, window_of
from moeconv.checkpoint.model import Location
from moeconv.checkpoint.scalars import locate_scalar
from moeconv.checks.checksums import check_checksums, check_inventory
from moeconv.checks.report import Failure, Report
from moeconv.convert.checkpoint_writer import CheckpointComparer, CheckpointWriter
from moeconv.convert.copies import Copy
from moeconv.errors import CheckFailed, Refusal, abbreviate, system_errors
from moeconv.io.arrays import copy
from moeconv.io.dtypes import from_float32, storage_dtype, to_float32
from moeconv.io.header import Entry
from moeconv.io.paths import real_path, user_path
from moeconv.io.store import FileDiffers, read, read_whole
from moeconv.parallel import ParallelConfig
from moeconv.runtime.progress import Advance, warn
from moeconv.runtime.spans import select, to_spans
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.shards.changes import Change
from moeconv.shards.manifest import COMMON, ORIGIN, ORIGIN_FILES, ORIGIN_HEADERS, edit_message
from moeconv.shards.new_checkpoint import clear_unfinished, new_checkpoint, require_plain_names
from moeconv.shards.origin import source_layers
from moeconv.shards.output import Output, StoredLayer
from moeconv.shards.workspace import require_space
from moeconv.targets.target import stored_name


@dataclass(frozen=True)
class Merged:
    path: Path
    tensors: int
    bytes_written: int
    differing: dict[str, str]  # each tensor that is not the source's, and the step that changed it

    def to_json(self) -> dict[str, Any]:
        return {
            "output": str(self.path),
            "tensors": self.tensors,
            "bytes_written": self.bytes_written,
            "exact": not self.differing,
            "differing": self.differing,
        }


@system_errors()
def merge(out: Location, destination: Location, *, workers: int | None = None) -> Merged:
    """Rebuild the source's files, byte for byte wherever no step changed a value.

    If `destination` already holds them, they are compared and nothing is written.
    """
    output, folder = Output.open(out), user_path(destination)
    if absent := output.manifest.absent_ranks:
        raise Refusal(
            f"Merging needs every rank, and {output.path} lacks {to_spans(absent)}. Add them with "
            "`pull --ranks` or `shard --ranks`."
        )
    if real_path(folder).is_relative_to(real_path(output.path)):
        raise Refusal(f"{folder} is inside {output.path}, which is only read. Give another -o.")
    headers = output.source_headers()
    require_plain_names(names := [*_small_files(output), *headers])
    clear_unfinished(folder)

    writer: CheckpointWriter
    if (writer := CheckpointComparer(folder, headers)).is_begun():
        try:
            written, differing = 0, _rebuild(output, writer, workers)
        except FileDiffers as error:
            raise CheckFailed(
                f"{error} is not what these shards give: it is missing, damaged, or another "
                "model's. Give -o a new or empty folder."
            ) from None
    else:
        with new_checkpoint(folder, names) as staging:
            writer = CheckpointWriter(staging, headers)
            require_space(folder, written := sum(writer.sizes.values()))
            differing = _rebuild(output, writer, workers)
    if differing:
        steps = abbreviate(sorted(set(differing.values())))
        warn(
            [
                f"{len(differing):,} tensors differ from the source's, after {steps}: "
                f"{abbreviate(sorted(differing))}."
            ]
        )
    return Merged(folder, len(writer.tensors), written, dict(sorted(differing.items())))


def _rebuild(output: Output, writer: CheckpointWriter, workers: int | None) -> dict[str, str]:
    """Fill the checkpoint. Returns each tensor that a step changed, with that step."""
    manifest, store = output.manifest, output.store
    _require_whole(output, workers)
    writer.create({name: read_whole(store, file) for name, file in _small_files(output).items()})
    layers = source_layers(writer.tensors, output)
    differing: dict[str, str] = {}
    raised: dict[str, np.ndarray] = {}
    for change in manifest.changes:
        differing |= dict.fromkeys(_changed_tensors(change, layers[change.layer]), change.step)
        if "global_scale" in change.parts:
            _raise_scales(output, change, layers[change.layer], raised)
    for name, values in raised.items():
        writer.write(writer.tensors[name].file, writer.tensors[name].offset, values)

    kinds = {
        e.name: s.kind for x in layers.values() for s in x.tensor_groups for e in s.entries.values()
    }
    kept = [
        _copy(output, ORIGIN if name in kinds else COMMON, entry)
        for name, entry in writer.tensors.items()
        if kinds.get(name) in (None, "global_scale", "input_scale", "bias") and name not in raised
    ]
    units = [Unit(partial(writer.write_copies, store, kept), sum(copy.nbytes for copy in kept))]
    parallel = manifest.parallel
    for prefix, layer in layers.items():
        for first in range(0, parallel.ranks, parallel.moe_tp):
            stored = {r: output.layer(r, prefix) for r in range(first, first + parallel.moe_tp)}
            nbytes = len(stored) * stored[first].tensors.nbytes(len(stored[first].experts))
            units.append(Unit(partial(_merge_experts, layer, stored, parallel, writer), nbytes))
    run_on_threads("Merging", units, workers)
    writer.sync()
    return differing


def _require_whole(output: Output, workers: int | None) -> None:
    """Only what `merge` reads need be right: files that were added for an engine do no harm."""
    manifest = output.manifest
    report = Report("all", manifest.present_ranks, [], methods=["checksums"])
    report.failures += check_checksums(output.store, manifest.files, workers)
    report.failures += check_inventory(output)
    if ORIGIN_HEADERS not in manifest.files:
        report.failures.append(Failure("checksums", f"The manifest lists no {ORIGIN_HEADERS}."))
    if manifest.edited_keys:
        report.failures.append(Failure("checksums", edit_message(manifest)))
    report.raise_if_failed()


def _small_files(output: Output) -> dict[str, str]:
    """The source's small files, and where the output has them."""
    files = {}
    for name in output.manifest.files:
        folder, _, base = name.rpartition("/")
        if folder == ORIGIN_FILES or (not folder and name not in (CONFIG, QUANT_CONFIG)):
            files[base] = name
    return files


def _copy(output: Output, folder: str, wanted: Entry) -> Copy:
    held = output.entries(folder).get(wanted.name)
    runs = output.manifest.widened.get(wanted.name)
    if held and held.dtype == wanted.dtype:
        if held.shape == wanted.shape:
            return Copy(held, wanted.shape)
        if runs and wanted.nbytes and held.nbytes % runs == wanted.nbytes % runs == 0:
            return Copy(held, wanted.shape, runs)
    raise CheckFailed(f"{folder}/ does not hold {wanted.name} as the source had it.")


def _merge_experts(
    layer: SourceLayer,
    stored: dict[int, StoredLayer],
    parallel: ParallelConfig,
    writer: CheckpointWriter,
    advance: Advance,
) -> None:
    """The experts that these ranks share."""
    first = next(iter(stored.values()))
    tensors, spec = first.tensors, first.tensors.spec
    for gemm in spec.gemms:
        width = parallel.moe_tp * spec.rank_intermediate
        whole = padded_parts(layer, gemm, 1, spec.padded_hidden, width)
        whole.pop("bias", None)  # origin/ has those
        for expert in first.experts:
            one = range(expert, expert + 1)
            for rank, held in stored.items():
                for part, array in whole.items():
                    (data,) = held.read(one, [stored_name(gemm, part)]).values()
                    window = window_of(
                        gemm, tensors.part_formats[part], parallel.window(rank, spec)
                    )
                    copy(array[window], tensors.undo(gemm, part, data))
            writer.write_experts(layer, gemm, one, whole, advance)


def _changed_tensors(change: Change, layer: SourceLayer) -> set[str]:
    return {
        group.entries[0 if group.pattern.stacked else expert].name
        for role, experts in change.experts.items()
        for group in layer.tensor_groups
        if group.kind in change.parts and role in group.pattern.roles
        for expert in select(experts, layer.experts, "expert")
    }


def _raise_scales(
    output: Output, change: Change, layer: SourceLayer, raised: dict[str, np.ndarray]
) -> None:
    """Give each changed matrix the larger of its GEMM's global scales, as the step did."""

    def stored(entry: Entry) -> np.ndarray:
        held = _copy(output, ORIGIN, entry).entry
        data = read(output.store, held.file, held.offset, held.nbytes)
        return np.frombuffer(data, storage_dtype(entry.dtype)).copy()

    for gemm in layer.gemms if layer.format.has_global_scale else ():
        for role, name in enumerate(gemm.roles):
            spans = change.experts.get(name)
            for expert in select(spans, layer.experts, "expert") if spans else ():
                places = [locate_scalar(layer, gemm, expert, r) for r in range(len(gemm.roles))]
                values = np.hstack([to_float32(stored(e)[i, None], e.dtype) for e, i in places])
                divisors = layer.find(gemm, "global_scale")[0].pattern.reciprocal
                larger = values.min(keepdims=True) if divisors else values.max(keepdims=True)
                entry, index = places[role]
                array = raised.setdefault(entry.name, stored(entry))
                array[index] = from_float32(larger, entry.dtype)[0]
