"""The sample that ends `shard`, where the source or the output is in a bucket.

Only the sampled experts are fetched, into files that have holes elsewhere. So the checks are those
of a folder, and what they judge is what the bucket holds.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from moeconv.checks.report import Report
from moeconv.checks.scope import ExpertGroup, sample
from moeconv.checks.values import check_sample
from moeconv.convert.draft import Plan
from moeconv.convert.jobs import staged
from moeconv.convert.resume.source_digest import expert_spans
from moeconv.convert.shard_store import source_shards
from moeconv.convert.streamed import files_of, spans_read
from moeconv.convert.write_layer import rank_files
from moeconv.io.header import build_header, parse_header
from moeconv.io.ranges import Span, bytes_in, merged
from moeconv.io.scratch import Scratch
from moeconv.runtime.progress import ignore
from moeconv.shards.reading import Shards
from moeconv.stores.store import Folder, Store, read


def check_staged_sample(output: Shards, plan: Plan, ranks: list[int], workers: int) -> Report:
    groups, source = sample(output, plan.sharders, ranks), plan.model.store
    absent = output.manifest.absent_ranks
    with ExitStack() as stack:

        def stage(store: Store, spans: list[Span]) -> Store:
            spans = merged(spans)
            return stack.enter_context(staged(store, spans, Scratch(bytes_in(spans)), ignore))

        if source_shards(source) and source.streamed:
            source = stage(source, [*spans_read(source, partial(_read_experts, groups))])
        elif source.streamed:
            source = Folder(files_of(stage(source, [*_source_spans(plan, groups)])).folder)
        if output.store.streamed:
            spans = [*_output_spans(output, groups, ranks)]
            folder = files_of(stage(output.store, spans)).folder
            files = {name: output.manifest.files[name] for name, _, _ in spans}
            output = Shards(folder, replace(output.manifest, files=files))
        sharders = {p: replace(sharder, store=source) for p, sharder in plan.sharders.items()}
        return replace(check_sample(output, sharders, ranks, workers), absent_ranks=absent)


def _read_experts(groups: list[ExpertGroup], store: Store) -> None:
    for group in groups:
        for file, start, stop in expert_spans(group.sharder.source, group.experts):
            read(store, file, start, stop - start)


def _source_spans(plan: Plan, groups: list[ExpertGroup]) -> Iterator[Span]:
    """With the headers and scalars, which the safetensors library reads."""
    for group in groups:
        layer, (expert,) = group.sharder.source, group.experts
        yield from expert_spans(layer, group.experts)
        for tensors in layer.tensor_groups:
            if entry := tensors.entries.get(0 if tensors.pattern.stacked else expert):
                yield entry.file, 0, len(plan.model.weights.headers[entry.file])
                if tensors.kind in ("global_scale", "input_scale"):
                    yield entry.file, entry.offset, entry.offset + entry.nbytes


def _output_spans(output: Shards, groups: list[ExpertGroup], ranks: list[int]) -> Iterator[Span]:
    layers = dict(rank_files(output.manifest, ranks))
    for group in groups:
        for rank in group.ranks:
            experts = output.experts(rank, group.prefix)
            slot = experts.index(group.experts[0])
            for name, tensors in layers[group.prefix][rank].items():
                yield name, 0, len(header := build_header(tensors))
                for entry in parse_header(header, name, None):
                    size = entry.nbytes // len(experts) if entry.shape else entry.nbytes
                    start = entry.offset + (slot * size if entry.shape else 0)
                    yield name, start, start + size
