"""`pad`: an ordinary checkpoint, padded so that an unmodified engine shards it correctly."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moeconv.checkpoint.experts.scalars import read_scalars
from moeconv.checkpoint.model import read_model
from moeconv.checks.source_files import check_source_files
from moeconv.convert.options import (
    DEFAULT_BACKEND,
    DEFAULT_ENGINE,
    DEFAULT_SOURCE,
    ForRelease,
    Options,
)
from moeconv.convert.padding import refuse_unequal_scales, scale_warnings, write_padded
from moeconv.convert.planning import make_plan, output_folder
from moeconv.convert.prescan import check_scalars
from moeconv.convert.resume.file_versions import source_versions
from moeconv.convert.shard_store import open_checkpoint
from moeconv.convert.verdict import Launched, launched
from moeconv.engines.servability import printed_switches
from moeconv.engines.serving import padded_serve_command
from moeconv.errors import system_errors
from moeconv.runtime.progress import warn
from moeconv.runtime.workers import worker_count
from moeconv.shards.changes import Repair
from moeconv.shards.records import describe_inherited
from moeconv.stores.paths import Location


@dataclass(frozen=True)
class Padded(ForRelease):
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

    @property
    def standalone_command(self) -> str | None:
        return self.serve_command

    def to_json(self) -> dict[str, Any]:
        document = dataclasses.asdict(self) | {"standalone_command": self.standalone_command}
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
    engine_version: str | None = None,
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
        tp, dp, ep, backend, arch, gpu, engine, engine_version, launch: How it will be served, as
            for `shard`.
        revision, workers, strict, align, activation, allow: As for `shard`.
    """
    options = Options.of(
        source, revision, (tp, dp, ep), backend, arch, engine, gpu, launch, allow, engine_version
    )
    options = dataclasses.replace(options, align=align, activation=activation, shards=False)
    workers = worker_count(workers)
    model = read_model(store := open_checkpoint(options.source, options.revision, workers))
    model.require_experts()
    options, file_versions = options.for_model(model), source_versions(model)
    allowed = check_source_files(model, options.allow)
    plan = make_plan(model, options)
    manifest = plan.manifest
    folder = output_folder(store, out, f"padded-{manifest.backend}-tp{manifest.tp}")
    scalars = {prefix: read_scalars(store, layer) for prefix, layer in model.layers.items()}
    allowed = [*allowed, *check_scalars(plan, scalars)]
    refuse_unequal_scales(plan, scalars)
    warnings = [*model.left_out, *manifest.warnings, *scale_warnings(scalars)]
    warnings = list(dict.fromkeys(warnings + describe_inherited(manifest.lossy)))
    verdict = launched(plan, folder, scalars)
    warn(warnings, strict)
    record, written = write_padded(plan, scalars, folder, file_versions, allowed, workers)
    release = options.engine.release
    more = printed_switches(options.engine, manifest, model, options.arch)
    command = None if plan.problem else padded_serve_command(manifest, str(folder), release, more)
    return Padded(
        folder,
        record.source,
        record.intermediate,
        record.padded_intermediate,
        written,
        warnings,
        verdict.serve_command if verdict else command,
        manifest.unservable,
        verdict,
        record.allowed,
        manifest.repairs,
        **options.release,
    )
