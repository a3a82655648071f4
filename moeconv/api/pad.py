"""`pad`: an ordinary checkpoint, padded so that an unmodified engine shards it correctly."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moeconv.checkpoint.experts.scalars import read_scalars
from moeconv.checkpoint.files.sizes import shared_size
from moeconv.checkpoint.model import read_model
from moeconv.checks.source import examine_weights
from moeconv.checks.source_files import check_source_files
from moeconv.convert.draft import Plan
from moeconv.convert.input_scales import as_repair, fills
from moeconv.convert.options import (
    DEFAULT_BACKEND,
    DEFAULT_ENGINE,
    DEFAULT_SOURCE,
    ForRelease,
    Options,
)
from moeconv.convert.pad_needs import changes_nothing, refuse_unequal_scales, scale_warnings
from moeconv.convert.padding import padded_at, write_padded
from moeconv.convert.planning import make_plan, output_place
from moeconv.convert.prescan import check_scalars
from moeconv.convert.resume.file_versions import source_versions
from moeconv.convert.shard_store import open_checkpoint, source_shards
from moeconv.convert.verdict import Launched, for_source
from moeconv.convert.workers import launched, sharing
from moeconv.engines.servability import printed_switches
from moeconv.engines.serving import command
from moeconv.errors import let_through, system_errors
from moeconv.launch.reading import LaunchInput
from moeconv.runtime.progress import log, warn
from moeconv.runtime.workers import worker_count
from moeconv.shards.changes import Repair
from moeconv.shards.records import describe_inherited
from moeconv.stores.paths import Location, user_place


@dataclass(frozen=True)
class Padded(ForRelease):
    path: Path | str  # a str in a bucket; the source itself, unless `copied`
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
    copied: bool = True  # False if there was nothing to do
    shared_intermediate: int | None = None  # of a shared expert that has a size of its own
    padded_shared_intermediate: int | None = None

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
    launch: LaunchInput | None = None,
    allow: Iterable[str] = (),
) -> Padded:
    """Write the source again, in its own dialect, so that an engine needs no plugin to be right.

    It puts zeros after the intermediate columns, fills missing input scales and repairs the config.
    With none of that to do, it writes nothing, and its result names the source.

    Args:
        source: A checkpoint or shards: a folder, a bucket's URL or a Hub id.
        out: The folder or bucket URL to write. If that checkpoint is there, it is only checked.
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
    options, file_versions = sharing(model, options), source_versions(model)
    allowed = check_source_files(model, options.allow)
    plan = make_plan(model, options)
    manifest = plan.manifest
    suffix = f"padded-{manifest.backend}-tp{manifest.tp}"
    folder = output_place(store, out, suffix)
    scalars = {prefix: read_scalars(store, layer) for prefix, layer in model.layers.items()}
    allowed = [*allowed, *check_scalars(plan, scalars)]
    refuse_unequal_scales(plan, scalars)
    verdict, filled = launched(plan, folder, scalars), fills(model, scalars)
    sound = bool(verdict and verdict.stock == "right" and align == 1)
    warnings = scale_warnings(scalars) + describe_inherited(manifest.lossy)
    is_new = not (source_shards(store) or padded_at(folder))
    if is_new and (sound or changes_nothing(plan, scalars, filled)):
        warn(warnings := warnings if sound else [*manifest.warnings, *warnings], strict)
        if store.path:  # elsewhere that would fetch all that no copy needs
            damage = examine_weights(model, scalars, set(model.weights.headers), workers)
            allowed = sorted({*allowed, *let_through(damage, plan.options.allow)})
        log.info("Not every weight was read. `moeconv check --scan` does that.")
        return _as_it_is(plan, verdict, warnings, allowed)
    warnings += [f"{as_repair(model, filled).cause}."] if filled else []
    warn(warnings := list(dict.fromkeys([*model.left_out, *manifest.warnings, *warnings])), strict)
    record, written = write_padded(plan, scalars, filled, folder, file_versions, allowed, workers)
    return Padded(
        folder,
        record.source,
        record.intermediate,
        record.padded_intermediate,
        written,
        warnings,
        verdict.serve_command if verdict else _plain_command(plan, str(folder)),
        manifest.unservable,
        verdict,
        record.allowed,
        record.repairs,
        shared_intermediate=shared_size(model.config),
        padded_shared_intermediate=shared_size(plan.config),
        **options.release,
    )


def _as_it_is(
    plan: Plan,
    verdict: Launched | None,
    warnings: list[str],
    allowed: list[str],
) -> Padded:
    """The result if there is nothing to do. Its command serves the source."""
    model, options = plan.model, plan.options
    store, location = model.store, str(options.source)
    if verdict:
        verdict = for_source(plan, verdict)
    size, shared = next(iter(model.layers.values())).intermediate, shared_size(model.config)
    return Padded(
        user_place(location) if store.path or store.streamed else Path(location),
        {"id": store.id, "commit": store.commit},
        *(size, size, 0),
        warnings,
        verdict.serve_command if verdict else _plain_command(plan, location, options.revision),
        plan.manifest.unservable,
        verdict,
        allowed,
        copied=False,
        shared_intermediate=shared,
        padded_shared_intermediate=shared,
        **options.release,
    )


def _plain_command(plan: Plan, location: str, revision: str | None = None) -> str | None:
    if plan.problem:
        return None
    engine, manifest = plan.options.engine, plan.manifest
    more = printed_switches(engine, manifest, plan.model, plan.options.arch)
    return command(engine, manifest, location, revision, more)
