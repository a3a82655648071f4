"""One run of `pad`: an ordinary checkpoint is written, or the one that is there is checked."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import xxhash

from moeconv.checkpoint.describe import fingerprint
from moeconv.checkpoint.experts.scalars import Scalars
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.sizes import shared_size
from moeconv.checkpoint.model import read_model
from moeconv.checks.padded import check_padded_bytes, check_padded_files
from moeconv.checks.source import examine_weights
from moeconv.convert.copies import Copy
from moeconv.convert.draft import Plan, padded_sizes
from moeconv.convert.input_scales import as_repair, is_filled
from moeconv.convert.padded import PaddedCheckpoint
from moeconv.convert.resume.file_versions import (
    FileVersions,
    changed_under_run,
    is_as_planned,
    source_versions,
    touched_files,
)
from moeconv.convert.write import write_checkpoint
from moeconv.errors import CheckFailed, Refusal, let_through
from moeconv.io.jsonfile import dump
from moeconv.runtime.progress import ignore
from moeconv.shards.bucket_checkpoint import FILES_AT_ONCE
from moeconv.shards.new_checkpoint import clear_unfinished, files_at, new_checkpoint
from moeconv.shards.records import PAD_RECORD, PadRecord
from moeconv.stores.store import FileStore, Folder


def write_padded(
    plan: Plan,
    scalars: dict[str, Scalars],
    filled: dict[str, Copy],
    folder: Path | str,
    file_versions: FileVersions,
    allowed: Iterable[str],
    workers: int,
) -> tuple[PadRecord, int]:
    """Its record, and the bytes that were written. `allowed`: the codes let through so far."""
    model, store, manifest = plan.model, plan.model.store, plan.manifest
    sizes, first = padded_sizes(model, manifest), next(iter(model.layers.values()))
    old, size = first.intermediate, sizes[first.prefix]
    origin = {"id": store.id, "commit": store.commit}
    repairs = [*manifest.repairs, *([as_repair(model, filled)] if filled else [])]
    record = PadRecord(origin, old, size, fingerprint(model, scalars), repairs=repairs)
    differences = partial(
        check_padded_bytes, source=model, scalars=scalars, workers=workers, filled=bool(filled)
    )

    def examine() -> list[str]:
        damage = examine_weights(model, scalars, set(model.weights.headers), workers)
        return sorted({*allowed, *let_through(damage, plan.options.allow)})

    clear_unfinished(folder)
    if held := padded_at(folder):
        _require_same(held, record, sizes, shared_size(plan.config), workers)
        allowed = examine()
        if failures := differences(held):
            raise _other(
                held, f"was padded from another source, or the source has changed ({failures[0]})"
            )
        written = 0
    else:
        padded = PaddedCheckpoint(model, scalars, plan.config, sizes, filled)
        file_sizes, local = padded.sizes(), isinstance(folder, Path)
        written = sum(file_sizes.values())
        identity = xxhash.xxh3_128_hexdigest(dump([record.fingerprint, sizes, written]))
        with new_checkpoint(folder, file_sizes | {PAD_RECORD: 0}, identity, store) as output_dir:
            allowed = examine()
            count = workers if local else min(workers, FILES_AT_ONCE)
            files = write_checkpoint(padded, output_dir, "Padding", count)
            if touched := touched_files(file_versions, source_versions(model)):
                planned = local and is_as_planned(model, record.fingerprint or "")
                if not planned or differences(Folder(output_dir.root)):
                    raise changed_under_run(model, touched)
            record = dataclasses.replace(record, files=files, allowed=allowed)
            output_dir.write_bytes(PAD_RECORD, record.to_bytes(), ignore)
    return dataclasses.replace(record, allowed=allowed), written


def padded_at(folder: Path | str) -> FileStore | None:
    """What an earlier `pad` finished there."""
    held = files_at(folder)
    return held if held and held.size(PAD_RECORD) is not None else None


def _require_same(
    held: FileStore, record: PadRecord, sizes: dict[str, int], shared: int | None, workers: int
) -> None:
    earlier = PadRecord.read(held)
    if earlier.files and (failures := check_padded_files(held, earlier, workers)):
        raise CheckFailed(
            f"{held.label} is damaged: {failures[0].message}",
            "Delete it, or give another -o.",
            code="damaged_output",
        )
    if earlier.fingerprint not in (None, record.fingerprint):
        raise _other(held, "was padded from another source, or the source has changed")
    if earlier.padded_intermediate != record.padded_intermediate:
        old, new = earlier.padded_intermediate, record.padded_intermediate
        raise _other(held, f"is padded to {old}, not to {new}")
    if is_filled(earlier.repairs) != is_filled(record.repairs):
        raise _other(held, "does not have the same input scales filled")
    if (theirs := shared_size(Config.read(held))) != shared:
        raise _other(held, f"has a shared expert of {theirs}, not of {shared}")
    if len(set(sizes.values())) > 1:  # the record has only the first layer's
        layers = read_model(held).layers
        if sizes != {prefix: layer.intermediate for prefix, layer in layers.items()}:
            raise _other(held, "is padded to other sizes")


def _other(held: FileStore, how: str) -> Refusal:
    return Refusal(
        f"{held.label} {how}.", "Give -o a new or empty folder.", code="other_conversion"
    )
