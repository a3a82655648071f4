"""A unit of work whose source or output is in a bucket: fetch, examine, convert and send.

Its share of the source is fetched once, into scratch space, where the guards, the samples and the
conversion all read it. Jobs take turns at the link and at the cores, so that while some are
converted, the next are fetched and the last are sent.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Protocol

from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.files.weights import read_small
from moeconv.checkpoint.guards.magnitudes import implausible_size
from moeconv.checkpoint.guards.zero_runs import (
    PROBE,
    ZeroRuns,
    find_zero_runs_in,
    middles,
    probes_of,
)
from moeconv.checkpoint.guards.zero_scales import zeroed_block_scales
from moeconv.convert.copies import SMALL
from moeconv.convert.resume.source_digest import expert_spans, sample_layer
from moeconv.convert.shard_store import ShardStore, source_shards
from moeconv.convert.slicing import LayerSharder
from moeconv.convert.streamed import at_once, files_of, spans_read, through
from moeconv.errors import let_through
from moeconv.errors.problems import Problem, first_of_each
from moeconv.io.header import Entry
from moeconv.io.ranges import IN_FLIGHT, Span, Staged, bytes_in, holder, merged
from moeconv.io.scratch import Scratch
from moeconv.io.writer import FileRecord
from moeconv.runtime.progress import Advance, ignore
from moeconv.runtime.workers import worker_count
from moeconv.shards.manifest import ORIGIN
from moeconv.shards.output_dir import OutputDir, Receipt, Seen, in_scratch
from moeconv.shards.reading import Shards
from moeconv.stores.store import FileDiffers, Folder, Store, read

_LITTLE = 2**20  # bytes that are fetched out of turn
SENDING = 2  # jobs at once: one fills the link while the other waits for answers
IN_TRANSIT = 3  # jobs beyond those that are being converted

Write = Callable[[Store, OutputDir, Advance], object]


class Destination(Protocol):
    """An `OutputDir`, or something that takes the files from a scratch folder."""

    def local(
        self, names: list[str], scratch: Scratch, advance: Advance
    ) -> AbstractContextManager[OutputDir]:
        """Where to write these files. They have arrived once the block is left."""


@dataclass(frozen=True)
class Expected:
    """A `Destination` that keeps nothing. It raises `FileDiffers` for a file that is another."""

    records: Mapping[str, FileRecord]

    @contextmanager
    def local(self, names: list[str], scratch: Scratch, advance: Advance) -> Iterator[OutputDir]:
        with in_scratch(scratch, advance) as output_dir:
            yield output_dir
            for name, receipt in output_dir.receipts(names).items():
                if receipt.record != self.records[name]:
                    raise FileDiffers(Path(name))


@dataclass(frozen=True)
class Share:
    """What a job reads: tensors that it copies, or experts of one layer."""

    copied: list[Entry] = field(default_factory=list)
    sharder: LayerSharder | None = None
    experts: list[int] = field(default_factory=list)

    @property
    def entries(self) -> list[Entry]:
        return (
            self.sharder.source.entries("codes", "scales", "bias") if self.sharder else self.copied
        )

    def spans(self, store: Store) -> list[Span]:
        """Of `files_of(store)`. Shards' files are taken whole, to be held to their checksums."""
        if isinstance(store, ShardStore):
            names = [entry.name for entry in self.entries if entry.name in store.tensors]
            whole = [name for name in store.inputs(names) if not name.startswith(ORIGIN)]
            kept = (store.copies[name].entry for name in names if name in store.copies)
            return merged([*((n, 0, store.origin.size(n) or 0) for n in whole), *map(_span, kept)])
        if self.sharder:
            return merged(expert_spans(self.sharder.source, self.experts))
        small = [entry for entry in self.copied if entry.nbytes <= SMALL]
        neighbours = spans_read(store, lambda view: read_small(view, small))
        return merged(chain(map(_span, self.copied), neighbours))


@dataclass(frozen=True)
class Looks:
    """What a job looks at while it holds its share of a bucket, on behalf of the whole run."""

    starts: dict[str, int]  # where the tensors start in each file to scan for zeros
    probes: list[Span]  # to bring back, if they lie in its share
    samples: bool  # whether the manifest has samples of the experts
    allow: frozenset[str]
    versions: str  # of its source, for the receipts


@dataclass(frozen=True)
class Job:
    store: Store
    write: Write
    names: list[str]
    nbytes: int  # that it writes
    share: Share
    looks: Looks | None = None


@dataclass(frozen=True)
class Done:
    result: object
    receipts: dict[str, Receipt]
    problems: list[Problem]  # that were let through
    probes: dict[Span, bytes]


def scratch_for(jobs: list[Job], sent: bool, workers: int | None) -> Scratch:
    """`sent`: whether the files that they write pass through it too."""
    shares = (job.share.spans(job.store) for job in jobs if job.store.streamed)
    fetched = max(map(bytes_in, shares), default=0)
    return Scratch(fetched + max((job.nbytes for job in jobs if sent), default=0), workers)


def run_job(job: Job, destination: Destination, scratch: Scratch, advance: Advance) -> Done:
    store, seen, problems, probes = job.store, None, list[Problem](), dict[Span, bytes]()
    with ExitStack() as output, ExitStack() as source:  # the source goes before the files are sent
        if store.streamed:
            store = source.enter_context(staged(store, job.share.spans(store), scratch, advance))
        output_dir = output.enter_context(destination.local(job.names, scratch, advance))
        with scratch.turn("convert", worker_count(scratch.workers), advance):
            if store.streamed:
                _require_sound(store)
            if job.looks:
                seen, problems, probes = _look(store, job.share, job.looks)
            result = job.write(store, replace(output_dir, seen=seen), advance)
            return Done(result, output_dir.receipts(job.names), problems, probes)


@contextmanager
def staged(store: Store, spans: list[Span], scratch: Scratch, advance: Advance) -> Iterator[Store]:
    """One job fetches at a time, or none would be ready to convert until all were."""
    left = bytes_in(spans)
    tail = min(IN_FLIGHT, 0.7 * left)

    def arrived(nbytes: int) -> None:
        nonlocal left
        advance(0)
        if (left := left - nbytes) <= tail:  # the next job's requests set out under the last ones
            turn.close()

    with scratch.room("source", advance) as room, closing(Staged(files_of(store), room)) as files:
        with ExitStack() as turn:
            if left > _LITTLE:
                turn.enter_context(scratch.turn("fetch", 1, advance))
            files.stage(spans, arrived)
        yield through(store, files)


def _require_sound(store: Store) -> None:
    """Shards are only read once they match their checksums."""
    if shards := source_shards(store):
        files: Staged = files_of(store)
        copy = Shards(files.folder, shards.manifest, Folder(files.folder))
        copy.label = shards.label
        copy.require_sound({name for name, _, _ in files.spans if not name.startswith(ORIGIN)}, 1)


def _look(
    store: Store, share: Share, looks: Looks
) -> tuple[Seen, list[Problem], dict[Span, bytes]]:
    problems, sample = first_of_each(_damage(store, share, looks)), None
    let_through((p for p in problems if p.code not in looks.allow), looks.allow)
    if share.sharder and looks.samples:
        whole = len(share.experts) == share.sharder.source.experts
        sample = sample_of(store, share.sharder.source, whole)
    held = (span for span in looks.probes if holder(files_of(store).spans, span))
    probes = {(f, start, stop): read(store, f, start, stop - start) for f, start, stop in held}
    return Seen(looks.versions, sorted({p.code for p in problems}), sample), problems, probes


def sample_of(store: Store, layer: SourceLayer, held: bool = False) -> str:
    """A sample of shards takes whole experts, which are too many to hold in memory."""
    look = partial(sample_layer, layer=layer, advance=ignore)
    return (look(store) if held or source_shards(store) else at_once(store, look)).hex()


def _damage(store: Store, share: Share, looks: Looks) -> Iterator[Problem | None]:
    """As `examine_weights` finds it in whole files, with the same probes."""
    sharder = share.sharder
    layers = {sharder.source.prefix: sharder.source} if sharder else {}
    scalars = {sharder.source.prefix: sharder.scalars} if sharder else {}
    zero_runs = ZeroRuns(store, share.entries, layers, scalars, looks.starts)
    spans, more = files_of(store).spans, middles(share.copied)
    for file, start in looks.starts.items():
        probes = (*probes_of(start, store.size(file) or 0), *more.get(file, ()))
        own = [at for at in probes if holder(spans, (file, at, at + PROBE))]
        yield zero_runs.first_unexplained(file, find_zero_runs_in(store, file, start, own))
    if sharder:
        if looks.starts:  # shards have none: their source was scanned
            yield zeroed_block_scales(store, sharder.source, sharder.scalars, share.experts)
        yield implausible_size(store, sharder.source, sharder.scalars, share.experts)


def _span(entry: Entry) -> Span:
    return entry.file, entry.offset, entry.offset + entry.nbytes
