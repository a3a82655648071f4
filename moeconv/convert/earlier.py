"""Whether a finished output is this very conversion, and so can be kept or added to."""

import os
from contextlib import suppress
from pathlib import Path

import xxhash

from moeconv.checkpoint.model import MANIFEST, Model
from moeconv.checkpoint.store import read
from moeconv.checks.subject import every_expert
from moeconv.checks.verify import compare_bytes, files_needed
from moeconv.convert.files import verbatim_files
from moeconv.convert.plan import Plan
from moeconv.convert.survey import Survey
from moeconv.errors import CheckFailed, Refusal
from moeconv.shards.manifest import ORIGIN_HEADERS, Manifest
from moeconv.shards.output import Output

# The manifest holds nothing local, so the source's stamp is an attribute of its file. Where that
# is lost or cannot be kept, the bytes are compared instead.
_STAMP = "user.moeconv.source"
_REMEDY = "Give another -o, or add --overwrite to replace it."


def source_stamp(model: Model) -> str:
    return model.store.stamp([*model.weights.headers, *model.small_files])


def remember_source(folder: Path, stamp: str) -> None:
    with suppress(OSError, AttributeError):
        os.setxattr(folder / MANIFEST, _STAMP, stamp.encode())


def _remembered_source(folder: Path) -> str | None:
    with suppress(OSError, AttributeError):
        return os.getxattr(folder / MANIFEST, _STAMP).decode(errors="replace")
    return None


def require_same(
    output: Output, plan: Plan, surveyed: Survey, stamp: str, workers: int | None
) -> None:
    old, new = output.manifest, surveyed.manifest
    if _options(old) != _options(new):
        raise Refusal(
            f"{output.path} holds shards for {_options(old)}, not {_options(new)}. {_REMEDY}"
        )
    changed = Refusal(
        f"{output.path} holds shards of another source, or the source has changed. {_REMEDY}"
    )
    if old.source.fingerprint != new.source.fingerprint:
        raise changed
    if old.layers != new.layers:
        raise Refusal(f"{output.path} holds shards with another --align or --activation. {_REMEDY}")
    for step in old.lossy:
        if step.step in surveyed.forbidden:
            raise Refusal(f"{step.layer}: {surveyed.forbidden[step.step]}")
    for name in old.files:
        if damage := output.damage(name, hashed=False):
            raise CheckFailed(
                f"{output.path} is damaged: {damage} Add --overwrite to write it again."
            )
    if _remembered_source(output.path) != stamp:
        groups = every_expert(surveyed.cuts, old.present_ranks)
        plan.model.store.fetch(files_needed(plan.model, groups))
        if not _same_files(output, plan) or compare_bytes(output, groups, plan.model, workers):
            raise changed


def _options(manifest: Manifest) -> str:
    return (
        f"{manifest.degree.flags} --backend {manifest.backend} --arch {manifest.arch} --engine "
        f"{manifest.engine}"
    )


def _same_files(output: Output, plan: Plan) -> bool:
    """Whether the source's small files and headers are those that the output keeps."""
    store, files = plan.model.store, output.manifest.files
    for name, source in verbatim_files(plan).items():
        digest = xxhash.xxh3_128_hexdigest(read(store, source, 0, store.size(source) or 0))
        if name not in files or files[name].xxh3_128 != digest:
            return False
    return ORIGIN_HEADERS in files and output.source_headers() == plan.model.weights.headers
