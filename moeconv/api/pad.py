"""`pad`: an ordinary checkpoint, padded so that an unmodified engine shards it correctly."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from moeconv.checkpoint.describe import fingerprint
from moeconv.checkpoint.experts.scalars import Scalars, read_scalars
from moeconv.checkpoint.model import Model, read_model
from moeconv.checks.padded import check_padded_bytes, check_padded_files
from moeconv.checks.source import examine_weights
from moeconv.checks.source_files import check_source_files
from moeconv.convert.draft import Served, as_padded, common_alignment, padded_sizes
from moeconv.convert.padded import PaddedCheckpoint
from moeconv.convert.padding import refuse_unequal_scales, unequal_experts
from moeconv.convert.planning import draft_manifest, make_plan, output_folder
from moeconv.convert.prescan import check_scalars
from moeconv.convert.resume.file_versions import (
    changed_under_run,
    is_as_planned,
    source_versions,
    touched_files,
)
from moeconv.convert.target_choice import (
    DEFAULT_BACKEND,
    DEFAULT_ENGINE,
    DEFAULT_SOURCE,
    Request,
)
from moeconv.convert.write import write_checkpoint
from moeconv.engines.serving import padded_serve_command
from moeconv.errors import CheckFailed, Refusal, allowed_codes, let_through, system_errors
from moeconv.io.space import require_space
from moeconv.launch.rewrite import Asked, Launched
from moeconv.parallel import ParallelConfig
from moeconv.runtime.progress import ignore, warn
from moeconv.runtime.spans import to_spans, whole_number
from moeconv.runtime.workers import worker_count
from moeconv.shards.changes import Repair
from moeconv.shards.lossy_record import describe_inherited
from moeconv.shards.manifest import Manifest
from moeconv.shards.new_checkpoint import clear_unfinished, new_checkpoint
from moeconv.shards.pad_record import PAD_RECORD, PadRecord
from moeconv.stores.open import open_checkpoint
from moeconv.stores.paths import Location
from moeconv.stores.store import Folder
from moeconv.transforms.zero_matrix import ZERO_MATRIX


@dataclass(frozen=True)
class Padded:
    path: Path
    source: dict[str, str | None]  # its Hub id and commit, if known
    intermediate: int  # both of the first layer, if layers differ
    padded_intermediate: int
    bytes_written: int
    warnings: list[str]
    serve_command: str | None
    unservable: str | None
    launch: Launched | None = None
    allowed: list[str] = dataclasses.field(default_factory=list)  # what --allow let through
    repairs: list[Repair] = dataclasses.field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        document = dataclasses.asdict(self)
        return {"output": str(document.pop("path")), **document}


@system_errors()
def pad(
    source: Location = DEFAULT_SOURCE,
    out: Location | None = None,
    *,
    tp: int | None = None,
    dp: int | None = None,
    ep: int | None = None,
    backend: str = DEFAULT_BACKEND,
    arch: str | None = None,
    engine: str = DEFAULT_ENGINE,
    revision: str | None = None,
    workers: int | None = None,
    strict: bool = False,
    align: int = 1,
    activation: str | None = None,
    gpu: str | None = None,
    launch: str | None = None,
    allow: Iterable[str] = (),
) -> Padded:
    """Write the source again, in its own dialect, with zeros after its intermediate columns.

    Args:
        source: A checkpoint's folder or Hub id, or a folder of shards.
        out: The folder to write. If it already holds that checkpoint, it is only checked.
        tp, dp, ep, backend, arch, gpu, engine, launch: How it will be served, as for `shard`.
        revision, workers, strict, align, activation, allow: As for `shard`.
    """
    request = Request(
        backend, arch, engine, align, activation=activation, gpu=gpu, allow=allowed_codes(allow)
    )
    asked, workers = (
        Asked.of(source, revision, (tp, dp, ep), request, launch),
        worker_count(workers),
    )
    model = read_model(store := open_checkpoint(asked.source, asked.revision, workers))
    model.require_experts()
    asked = asked.settled(model)
    file_versions, notes = source_versions(model), model.left_out
    edited = check_source_files(model, request.allow)
    plan = make_plan(model, asked.request, asked.parallel, _as_padded)
    manifest, unservable = plan.manifest, plan.manifest.unservable
    folder = output_folder(store, out, f"padded-{manifest.backend}-tp{manifest.tp}")
    sizes, first = padded_sizes(model, manifest), next(iter(model.layers.values()))
    old, size = first.intermediate, sizes[first.prefix]
    scalars = {prefix: read_scalars(store, layer) for prefix, layer in model.layers.items()}
    allowed = sorted({*edited, *check_scalars(plan, scalars)})
    refuse_unequal_scales(plan, scalars)
    warnings = [*notes, *manifest.warnings, *_scale_warnings(scalars)]
    warnings = list(dict.fromkeys(warnings + describe_inherited(manifest.lossy)))
    launched = asked.launched(model, folder, manifest, scalars, shards=False)
    warn(warnings, strict)
    origin = {"id": store.id, "commit": store.commit}
    record = PadRecord(origin, old, size, fingerprint(model, scalars), repairs=manifest.repairs)

    def examine() -> list[str]:
        damage = examine_weights(model, scalars, set(model.weights.headers), workers)
        return sorted({*allowed, *let_through(damage, plan.request.allow)})

    clear_unfinished(folder)
    if (folder / PAD_RECORD).exists():
        _require_same(folder, record, sizes, workers)
        allowed = examine()
        if failures := check_padded_bytes(folder, model, scalars, workers):
            raise _other_checkpoint(folder, f", or the source has changed ({failures[0]})")
        written = 0
    else:
        padded = PaddedCheckpoint(model, scalars, plan.config, sizes)
        names = [*padded.small_files, *padded.headers]
        with new_checkpoint(folder, [*names, PAD_RECORD]) as output_dir:
            require_space(folder, written := sum(padded.size(name) or 0 for name in names))
            allowed = examine()
            files = write_checkpoint(padded, output_dir, "Padding", workers)
            if touched := touched_files(file_versions, source_versions(model)):
                planned = is_as_planned(model, record.fingerprint or "")
                if not planned or check_padded_bytes(output_dir.root, model, scalars, workers):
                    raise changed_under_run(model, touched)
            record = dataclasses.replace(record, files=files, allowed=allowed)
            output_dir.write_bytes(PAD_RECORD, record.to_bytes(), ignore)
    command = None if unservable else padded_serve_command(manifest, str(folder))
    command = launched.serve_command if launched else command
    return Padded(
        folder,
        origin,
        old,
        size,
        written,
        warnings,
        command,
        unservable,
        launched,
        allowed,
        manifest.repairs,
    )


def _as_padded(model: Model, request: Request, parallel: ParallelConfig) -> tuple[Manifest, Served]:
    manifest = draft_manifest(model, request, parallel)
    if manifest.kernel_ready or request.align == 1:  # one that suits every layer
        alignment = max(common_alignment(manifest), whole_number(request.align, "--align"))
        manifest = draft_manifest(model, dataclasses.replace(request, align=alignment), parallel)
    return manifest, as_padded(model, manifest, request)


def _require_same(folder: Path, record: PadRecord, sizes: dict[str, int], workers: int) -> None:
    earlier = PadRecord.read(folder)
    if earlier.files and (failures := check_padded_files(folder, earlier, workers)):
        raise CheckFailed(
            f"{folder} is damaged: {failures[0].message}",
            "Delete it, or give another -o.",
            code="damaged_output",
        )
    if earlier.fingerprint not in (None, record.fingerprint):
        raise _other_checkpoint(folder, ", or the source has changed")
    if earlier.padded_intermediate != record.padded_intermediate:
        raise Refusal(
            f"{folder} is padded to {earlier.padded_intermediate}, not to "
            f"{record.padded_intermediate}.",
            "Give -o a new or empty folder.",
            code="other_conversion",
        )
    if len(set(sizes.values())) > 1:  # the record has only the first layer's
        layers = read_model(Folder(folder)).layers
        if sizes != {prefix: layer.intermediate for prefix, layer in layers.items()}:
            raise Refusal(
                f"{folder} is padded to other sizes.",
                "Give -o a new or empty folder.",
                code="other_conversion",
            )


def _other_checkpoint(folder: Path, more: str) -> Refusal:
    return Refusal(
        f"{folder} was padded from another source{more}.",
        "Give -o a new or empty folder.",
        code="other_conversion",
    )


def _scale_warnings(scalars: dict[str, Scalars]) -> list[str]:
    unequal = (
        "gate and up have different global scales, which padding keeps: the engine applies both, "
        "or requantizes one, as it does from the source"
    )
    warnings = []
    for prefix, layer in scalars.items():
        idle = np.flatnonzero(np.hstack([*layer.all_zero.values()]).any(axis=1)).tolist()
        for reason, experts in ((ZERO_MATRIX.reason, idle), (unequal, unequal_experts(layer))):
            if experts:
                warnings.append(f"{prefix}, expert {to_spans(experts)}: {reason}.")
    return warnings
