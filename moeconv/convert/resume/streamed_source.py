"""What a run knows of a source in a bucket, which it fetches once, a job at a time.

A folder's stamp proves nothing from one run to the next, but an object's version does. So what was
made of the same versions is kept unread. For any other store, these methods know nothing.
"""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, cached_property

import xxhash

from moeconv.checkpoint.guards.common_values import damaged_common
from moeconv.convert.jobs import Done, Job, Looks, sample_of
from moeconv.convert.prescan import has_samples
from moeconv.convert.resume.source_digest import joined_samples
from moeconv.convert.resume.work import Work
from moeconv.convert.shard_store import source_shards
from moeconv.convert.streamed import at_once, through
from moeconv.errors import let_through
from moeconv.errors.problems import Problem, first_of_each
from moeconv.io.jsonfile import dump
from moeconv.io.ranges import Sampled, Span
from moeconv.io.writer import FileRecord
from moeconv.shards.manifest import ORIGIN, ORIGIN_HEADERS, Manifest, Source, is_tensor_file
from moeconv.shards.output_dir import Receipt
from moeconv.shards.source_digests import config_digests, samples_of
from moeconv.stores.store import Store


class StreamedSource:
    def __init__(self, work: Work) -> None:
        self._work, self._plan, self._model = work, work.plan, work.plan.model
        self._store, self._probed = work.store, dict[Span, bytes]()
        self._version, self._versions = cache(self._store.version), cache(self._find_versions)

    def damaged_common(self) -> list[Problem]:
        model = self._model
        return first_of_each(
            at_once(model.store, lambda s: damaged_common(replace(model, store=s)))
        )

    def looking(self, job: Job) -> Job:
        """The job, with what it is to look at."""
        if not self._store.streamed:
            return job
        name, headers = job.names[0], self._model.weights.headers
        # Shards have their source's digests, and that was scanned.
        files = set() if source_shards(self._store) else {e.file for e in job.share.entries}
        looks = Looks(
            {} if name.startswith(ORIGIN) else {f: len(headers[f]) for f in sorted(files)},
            [span for file in files for span in self._probes[file]],
            has_samples(self._plan.manifest),
            self._plan.options.allow,
            self._versions_of(name),
        )
        return replace(job, looks=looks)

    def learn(self, done: list[Done]) -> None:
        problems = first_of_each(problem for each in done for problem in each.problems)
        let_through(problems, self._plan.options.allow)
        for each in done:
            self._probed |= each.probes

    def with_probes(self) -> Store:
        """The source, with all that `source_digests` reads at hand."""
        spans = (span for own in self._probes.values() for span in own)
        return through(self._store, Sampled(self._store, spans, self._probed))

    def with_samples(self, receipts: Mapping[str, Receipt], earlier: Manifest | None) -> Source:
        """What the manifest says of the source, now that every layer has been seen."""
        source = self._plan.manifest.source
        if not (self._store.streamed and has_samples(self._plan.manifest)):
            return source
        if earlier and not receipts:
            return replace(source, samples=earlier.source.samples)
        known = {
            self._work.prefix_of(name): receipt.seen.sample
            for name, receipt in receipts.items()
            if receipt.seen and self.made(name, receipt)
        }
        each = (known.get(p) or sample_of(self._store, x) for p, x in self._model.layers.items())
        return replace(source, samples=joined_samples(map(bytes.fromhex, each)))

    def made(self, name: str, receipt: Receipt) -> bool:
        """Whether a finished file was made of the very objects that are there."""
        seen = self._store.streamed and receipt.seen
        return bool(seen and seen.versions == self._versions_of(name))

    def memo(self, manifest: Manifest) -> bytes:
        """A word for each folder of an output that this source has been found to give."""
        return b" ".join(self._words(manifest.files).values())

    def unconfirmed(
        self, files: Mapping[str, FileRecord], memo: bytes | None
    ) -> dict[str, FileRecord]:
        """The tensor files that a memo does not show to be made of these very objects."""
        words = set((memo or b"").split())
        known = {folder for folder, word in self._words(files).items() if word in words}
        return {name: file for name, file in files.items() if posixpath.dirname(name) not in known}

    def is_unchanged(self, earlier: Manifest, memo: bytes | None) -> bool:
        """Since that output was written. Its copy of the headers is made of every weight file."""
        files = {name: file for name, file in earlier.files.items() if is_tensor_file(name)}
        return ORIGIN_HEADERS in files.keys() - self.unconfirmed(files, memo)

    def _words(self, files: Mapping[str, FileRecord]) -> dict[str, bytes]:
        if not self._store.streamed:
            return {}
        held = defaultdict(list)
        for name in sorted(filter(is_tensor_file, files)):
            held[posixpath.dirname(name)].append([files[name].xxh3_128, self._versions_of(name)])
        return {folder: _digest(own).encode() for folder, own in held.items()}

    def _versions_of(self, name: str) -> str:
        prefix = self._work.prefix_of(name)
        return self._versions(prefix, "" if prefix else name)

    def _find_versions(self, prefix: str | None, shared: str) -> str:
        """Of a layer; or of a file that every rank has, whose tensors the whole model decides."""
        if prefix:
            files: Iterable[str] = {entry.file for entry in self._model.layers[prefix].entries()}
            settings: object = self._configs
        else:
            files = self._work.sources([shared]).get(shared, ())
            settings = self._plan.manifest.source.fingerprint
        return _digest([self._store.label, settings, {f: self._version(f) for f in sorted(files)}])

    @cached_property
    def _configs(self) -> dict[str, str]:
        return config_digests(self._model.config)

    @cached_property
    def _probes(self) -> dict[str, list[Span]]:
        return {
            file: [(file, at, at + size) for at, size in samples_of(file, header)]
            for file, header in self._model.weights.headers.items()
        }


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(dump(value))
