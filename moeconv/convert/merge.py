"""`merge`: the source checkpoint again, from the shards."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from moeconv.arrays import copy
from moeconv.checkpoint.blank import BlankCheckpoint
from moeconv.checkpoint.config import CONFIG, QUANT_CONFIG
from moeconv.checkpoint.copies import Copy
from moeconv.checkpoint.header import Entry
from moeconv.checkpoint.matrices import padded_parts, window_of
from moeconv.checkpoint.model import Location, read_model
from moeconv.checkpoint.scalars import locate_scalar
from moeconv.checkpoint.store import Folder, read
from moeconv.checks.subject import Group, cuts_for, every_expert
from moeconv.checks.verify import verify
from moeconv.cutting import LayerCut
from moeconv.dtypes import carrier, from_float32, to_float32
from moeconv.errors import CheckFailed, Refusal, some, system_errors
from moeconv.kernels.target import stored_name
from moeconv.progress import Advance, warn
from moeconv.shards.changes import Change
from moeconv.shards.manifest import COMMON, ORIGIN, ORIGIN_FILES, ORIGIN_HEADERS
from moeconv.shards.output import Output
from moeconv.shards.workspace import new_checkpoint, require_space
from moeconv.spans import select, to_spans
from moeconv.workers import Unit, run_on_threads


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
    """Rebuild the source's files, byte for byte wherever no step changed a value."""
    output, folder = Output.open(out), Path(destination).expanduser()
    manifest = output.manifest
    if absent := manifest.absent_ranks:
        raise Refusal(
            f"Merging needs every rank, and {output.path} lacks {to_spans(absent)}. Add them with "
            "`pull --ranks` or `shard --ranks`."
        )
    if folder.resolve().is_relative_to(output.path.resolve()):
        raise Refusal(f"{folder} is inside {output.path}, which is only read. Give another -o.")
    headers, small = {}, _small_files(output)
    if ORIGIN_HEADERS in manifest.files:
        headers = output.source_headers()

    with new_checkpoint(folder, [*small, *headers]) as staging:
        blank = BlankCheckpoint(staging, headers)
        require_space(folder, written := sum(blank.sizes.values()))
        verify(out, workers=workers)
        blank.create(
            {name: read(output.store, f, 0, manifest.files[f].bytes) for name, f in small.items()}
        )
        model = read_model(Folder(staging))
        kept = [_copy(output, ORIGIN, entry) for entry in model.small_expert_tensors]
        kept += [_copy(output, COMMON, entry) for entry in model.common]
        unit = Unit(partial(blank.write_copies, output.store, kept), sum(c.nbytes for c in kept))
        run_on_threads("Copying", [unit], workers)
        cuts = cuts_for(output, model)  # which reads the scalars that were just written
        groups = every_expert(cuts, manifest.present_ranks)
        run_on_threads(
            "Merging",
            [Unit(partial(_merge_group, output, g, blank), g.nbytes) for g in groups],
            workers,
        )
        differing: dict[str, str] = {}
        for change in manifest.changes:
            differing |= dict.fromkeys(_account_for(change, cuts[change.layer], blank), change.step)
        blank.sync()
    if differing:
        steps = some(sorted(set(differing.values())))
        warn(
            [
                f"{len(differing):,} tensors differ from the source's, after {steps}: "
                f"{some(sorted(differing))}."
            ]
        )
    return Merged(folder, len(model.weights.tensors), written, dict(sorted(differing.items())))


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


def _merge_group(output: Output, group: Group, blank: BlankCheckpoint, advance: Advance) -> None:
    cut, spec = group.cut, group.cut.spec
    stored = {rank: output.layer(rank, group.prefix) for rank in group.ranks}
    for gemm in spec.gemms:
        width = cut.degree.moe_tp * spec.rank_intermediate
        whole = padded_parts(cut.source, gemm, 1, spec.padded_hidden, width)
        whole.pop("bias", None)  # origin/ has those
        for expert in group.experts:
            one = range(expert, expert + 1)
            for rank, layer in stored.items():
                for part, array in whole.items():
                    (data,) = layer.read(one, [stored_name(gemm, part)]).values()
                    window = window_of(
                        gemm, cut.tensors.elements[part], cut.degree.window(rank, spec)
                    )
                    copy(array[window], cut.tensors.undo(gemm, part, data))
            blank.write_experts(cut.source, gemm, one, whole, advance)


def _account_for(change: Change, cut: LayerCut, blank: BlankCheckpoint) -> set[str]:
    """The tensors that a change touched. A raised global scale is written to match its matrix."""
    layer, names = cut.source, set()
    for gemm in layer.gemms:
        for role, name in enumerate(gemm.roles):
            for expert in (
                select(change.experts[name], layer.experts, "expert")
                if name in change.experts
                else ()
            ):
                for series in layer.series:
                    if series.kind in change.parts and name in series.spelling.roles:
                        names.add(series.entries[0 if series.spelling.stacked else expert].name)
                if "global_scale" in change.parts and layer.format.has_global_scale:
                    larger = int(cut.scalars.global_scale[gemm][expert].argmax())
                    (source, start), (entry, offset) = (
                        locate_scalar(layer, gemm, expert, r) for r in (larger, role)
                    )
                    raw = np.empty(1, carrier(source.dtype))
                    cut.store.read_into(source.file, start, raw)
                    blank.write(
                        entry.file, offset, from_float32(to_float32(raw, source.dtype), entry.dtype)
                    )
    return names
