"""Whether a finished output is this very conversion, and so can be kept or added to."""

import dataclasses
import os
from contextlib import suppress
from pathlib import Path

import xxhash

from moeconv.checkpoint.model import Model
from moeconv.checkpoint.small_files import is_read_by_engines
from moeconv.checks.bytes import compare_bytes, other_small_files
from moeconv.checks.checksums import check_checksums, check_unlisted
from moeconv.checks.report import Failure
from moeconv.checks.scope import every_expert, files_needed
from moeconv.convert.planning import Plan
from moeconv.convert.prescan import Prescan
from moeconv.convert.stamps import Stamps
from moeconv.errors import CheckFailed, Refusal, abbreviate
from moeconv.experts import LayerSpec, Routing
from moeconv.io.jsonfile import dump
from moeconv.parallel import ParallelConfig
from moeconv.runtime.progress import warn
from moeconv.runtime.spans import select, to_spans
from moeconv.shards.manifest import MANIFEST, Manifest, edit_message, rank_of
from moeconv.shards.output import Output

# The manifest holds nothing local, so the source's stamps are an attribute of its file. Where that
# is lost or cannot be kept, the bytes are compared instead.
_STAMP = "user.moeconv.source"
_REMEDY = "Give another -o, or add --overwrite to replace it."


def remember_source(folder: Path, stamps: Stamps, ranks: set[int]) -> None:
    """Note that these ranks, and the files that all ranks share, fit the source."""
    path = folder / MANIFEST
    with suppress(OSError, AttributeError):
        if not path.is_symlink() and path.stat().st_nlink == 1:  # else it is another output's too
            os.setxattr(path, _STAMP, f"{_digest(stamps)} {to_spans(ranks)}".encode())


def remembered_ranks(folder: Path, stamps: Stamps, count: int) -> set[int]:
    with suppress(OSError, AttributeError, ValueError, Refusal):
        digest, ranks = os.getxattr(folder / MANIFEST, _STAMP).decode().split()
        return set(select(ranks, count, "rank")) if digest == _digest(stamps) else set()
    return set()


def _digest(stamps: Stamps) -> str:
    weights = {name: stamp for name, stamp in stamps.items() if not is_read_by_engines(name)}
    return xxhash.xxh3_128_hexdigest(dump(weights))  # the small files are always compared


def other_ep(folder: Path, new: Manifest) -> ParallelConfig | None:
    """The sizes of whole shards there that hold the same slices of the experts on other ranks."""
    if not (folder / MANIFEST).exists():
        return None
    old = Output.open(folder).manifest
    alike = all(getattr(old, k) == getattr(new, k) for k in ("backend", "arch", "engine", "moe_tp"))
    return old.parallel if alike and old.parallel != new.parallel and not old.absent_ranks else None


def require_same(
    output: Output, plan: Plan, scan: Prescan, stamps: Stamps, ranks: list[int], workers: int
) -> None:
    """Refuse another conversion. Damage to `ranks`, or to what all ranks share, fails."""
    old, new, model = output.manifest, scan.manifest, plan.model
    if _options(old) != _options(new):
        raise Refusal(
            f"{output.path} holds shards for {_options(old)}, not {_options(new)}.",
            _REMEDY,
            code="other_conversion",
        )
    _require_whole(output, ranks, workers)
    if (other := other_small_files(output, model)) or (
        old.source.fingerprint != new.source.fingerprint
    ):
        raise _changed(output, other)
    if _sizes_and_maths(old) != _sizes_and_maths(new):
        raise Refusal(
            f"{output.path} holds shards with another --align, --activation or layout.",
            _REMEDY,
            code="other_conversion",
        )
    scan.refuse_forbidden(old)
    warn_of_unlisted(output)
    known = remembered_ranks(output.path, stamps, old.parallel.ranks)
    if doubtful := sorted(set(old.present_ranks) - known):
        headers = output.source_headers()
        if other := [
            file for file, new in model.weights.headers.items() if headers.get(file) != new
        ]:
            raise _changed(output, other)
        groups = every_expert(scan.sharders, doubtful)
        model.store.fetch(files_needed(model, groups))
        if failures := compare_bytes(output, groups, model, workers).failures:
            _require_whole(output, doubtful, workers)  # the source is not to blame for damage
            raise _changed(output, _files_of(failures[0], model))
        remember_source(output.path, stamps, set(old.present_ranks))


def warn_of_unlisted(output: Output) -> None:
    warn([failure.message for failure in check_unlisted(output.store, output.manifest.files)])


def _require_whole(output: Output, ranks: list[int], workers: int) -> None:
    manifest = output.manifest
    if manifest.edited_keys:
        raise CheckFailed(edit_message(manifest), code="damaged_output")
    hashed = {
        name: file for name, file in manifest.files.items() if rank_of(name) in (None, *ranks)
    }
    problems = [found for name in manifest.files if (found := output.damage(name, hashed=False))]
    problems = problems or [f.message for f in check_checksums(output.store, hashed, workers)]
    if problems:
        kept = {*manifest.present_ranks, *ranks}
        which = f" and --ranks {to_spans(kept)}" * (kept != set(ranks))
        raise CheckFailed(
            f"{output.path} is damaged: {problems[0]}",
            f"To write it again, give --overwrite{which}.",
            code="damaged_output",
        )


def _changed(output: Output, files: list[str]) -> Refusal:
    where = f" in {abbreviate(files)}" if files else ""
    return Refusal(
        f"{output.path} holds shards of another source, or the source has changed{where}.",
        _REMEDY,
        code="other_conversion",
    )


def _files_of(failure: Failure, model: Model) -> list[str]:
    """The source's files that a failure of `bytes` points to."""
    if failure.layer is None:  # its message begins with the tensor's name
        entry = model.weights.tensors.get(failure.message.partition(" ")[0])
        return [entry.file] if entry else []
    groups = model.layers[failure.layer].tensor_groups
    entries = (s.entries.get(0 if s.pattern.stacked else failure.expert or 0) for s in groups)
    return sorted({entry.file for entry in entries if entry})


def _sizes_and_maths(manifest: Manifest) -> dict[str, LayerSpec]:
    """All of each layer but its routing, which changes no byte."""
    unknown = Routing("unknown")
    return {p: dataclasses.replace(spec, routing=unknown) for p, spec in manifest.layers.items()}


def _options(manifest: Manifest) -> str:
    return (
        f"{manifest.parallel.flags} --backend {manifest.backend} --arch {manifest.arch} --engine "
        f"{manifest.engine}"
    )
