"""Whether a finished output is this very conversion, and so can be kept or added to."""

import re

from moeconv.convert.resume.streamed_source import StreamedSource
from moeconv.convert.resume.work import Work
from moeconv.convert.shard_store import source_shards
from moeconv.errors import CheckFailed, Refusal, abbreviate
from moeconv.io.writer import record_of
from moeconv.parallel import ParallelConfig
from moeconv.runtime.spans import to_spans
from moeconv.shards.identity import conversion_id, small_files
from moeconv.shards.manifest import Manifest, is_tensor_file, rank_of
from moeconv.shards.reading import Shards
from moeconv.stores.store import read_pieces

_REMEDY = "Give another -o, or add --overwrite to replace it."
_VOCABULARY = re.compile(r"(tokenizer|tekken|vocab|tiktoken)\.|[^/]*\.tiktoken$")


def other_ep(old: Manifest, new: Manifest) -> ParallelConfig | None:
    """The sizes of `old`, if it is whole and has the same slices of experts on other ranks."""
    alike = all(getattr(old, k) == getattr(new, k) for k in ("backend", "arch", "engine", "moe_tp"))
    return old.parallel if alike and old.parallel != new.parallel and not old.absent_ranks else None


def require_same(output: Shards, work: Work, ranks: list[int], memo: bytes | None) -> None:
    """Refuse another conversion. Damage to `ranks`, or to the tensors that all share, fails.

    Objects of a bucket that still have the versions of the output's `memo` are not read.
    """
    old, new, store = output.manifest, work.plan.manifest, work.plan.model.store
    if conversion_id(old) != conversion_id(new):
        other = f"for {_options(old)}, not {_options(new)}"
        if _options(old) == _options(new):
            other = "of another source, or with another --align, --activation or layout"
        raise Refusal(f"{output.label} holds shards {other}.", _REMEDY, code="other_conversion")
    receipts = {name: record for name, record in old.files.items() if is_tensor_file(name)}
    # Those with no digest of the source are compared with it, and damage must not be blamed on it.
    hashed = [n for n, record in receipts.items() if rank_of(n) in ranks or not record.made_from]
    kept = {*old.present_ranks, *ranks}
    which = "" if kept == set(ranks) else f" and --ranks {to_spans(kept)}"
    remedy = f"If it was copied here, copy it again. To write it again, give --overwrite{which}."
    output.require_sound(receipts, hashed=False, remedy=remedy)
    if not output.store.streamed:
        output.require_sound(hashed, work.workers, remedy=remedy)
    elif memo is None:  # the one that this run leaves will vouch for the other ranks too
        output.require_sound(receipts, work.workers, remedy=remedy)
    work.plan.refuse_forbidden(old)
    # The Hub's commit stands for every byte, and spares the download.
    if store.commit and not (store.path or source_shards(store)) and old.source == new.source:
        return
    if changed := work.changed_sources(
        output.path, StreamedSource(work).unconfirmed(receipts, memo)
    ):
        raise Refusal(
            f"{output.label} holds shards of another source, or the source has changed in "
            f"{abbreviate(changed)}.",
            _REMEDY,
            code="other_conversion",
        )


def outdated_files(output: Shards, work: Work) -> list[str]:
    """The small files to write again or to remove. One that was edited in the output is kept."""
    recorded, outdated = small_files(output.manifest), []
    if any(map(_VOCABULARY.match, recorded)) and not any(map(_VOCABULARY.match, work.small)):
        raise Refusal(
            f"The source has lost its tokenizer, which {output.label} still has.",
            "Copy it back into the source. To drop it, add --overwrite.",
            code="file_not_carried",
        )
    for name in sorted({*recorded, *work.small}):
        wanted = work.small[name].record() if name in work.small else None
        there = output.store.size(name) is not None
        found = record_of(read_pieces(output.store, name)) if there else None
        if name in recorded and found not in (None, wanted, recorded[name]):
            raise CheckFailed(
                f"{output.label}/{name} has been edited or damaged.",
                "Delete it, and run the same command again. Make any edit in the source.",
                code="damaged_output",
            )
        if not wanted == found == recorded.get(name):
            outdated.append(name)
    return outdated


def _options(manifest: Manifest) -> str:
    return (
        f"{manifest.parallel.flags} --backend {manifest.backend} --arch {manifest.arch} --engine "
        f"{manifest.engine}"
    )
