"""Whether a finished output is this very conversion, and so can be kept or added to."""

import os
from contextlib import suppress
from pathlib import Path

from moeconv.checkpoint.model import MANIFEST, Model
from moeconv.checks.bytes import other_small_files
from moeconv.checks.subject import every_expert
from moeconv.checks.verify import compare_bytes, files_needed
from moeconv.convert.plan import Plan
from moeconv.convert.survey import Survey
from moeconv.errors import CheckFailed, Refusal
from moeconv.shards.manifest import Manifest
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
    surveyed.refuse_forbidden(old)
    for name in old.files:
        if damage := output.damage(name, hashed=False):
            raise CheckFailed(
                f"{output.path} is damaged: {damage} Add --overwrite to write it again."
            )
    if _remembered_source(output.path) != stamp:
        groups = every_expert(surveyed.cuts, old.present_ranks)
        plan.model.store.fetch(files_needed(plan.model, groups))
        if (
            other_small_files(output, plan.model)
            or output.source_headers() != plan.model.weights.headers
            or compare_bytes(output, groups, plan.model, workers)
        ):
            raise changed
        remember_source(output.path, stamp)


def _options(manifest: Manifest) -> str:
    return (
        f"{manifest.degree.flags} --backend {manifest.backend} --arch {manifest.arch} --engine "
        f"{manifest.engine}"
    )
