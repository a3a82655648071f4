"""What is being checked: an output beside its source, and the experts to look at."""

from dataclasses import dataclass, replace

from moeconv.checkpoint.experts.scalars import layer_input_scales, read_scalars
from moeconv.checkpoint.model import Model
from moeconv.convert.slicing import LayerSharder
from moeconv.experts import InputScales, ceil_div
from moeconv.runtime.spans import select
from moeconv.runtime.workers import worker_count
from moeconv.shards.reading import Shards
from moeconv.targets.rank_tensors import RankTensors


@dataclass(frozen=True)
class ExpertGroup:
    """Experts of one layer, and the ranks at hand that share them."""

    sharder: LayerSharder
    ranks: list[int]
    experts: list[int]

    @property
    def prefix(self) -> str:
        return self.sharder.source.prefix

    @property
    def nbytes(self) -> int:
        return len(self.ranks) * self.sharder.tensors.nbytes(len(self.experts))


def sharders_for(output: Shards, model: Model) -> dict[str, LayerSharder]:
    """What the output should hold. Their input scales come from the source."""
    manifest, sharders = output.manifest, {}
    for prefix, spec in manifest.layers.items():
        layer, target = model.layers[prefix], manifest.target(prefix)
        scalars = read_scalars(model.store, layer)
        scales = (
            layer_input_scales(layer, scalars)[0] if target.epilogue.takes_input_scales else None
        )
        tensors = RankTensors(target, spec, scales or InputScales())
        sharders[prefix] = LayerSharder(model.store, layer, scalars, tensors, manifest.parallel)
    return sharders


def every_expert(sharders: dict[str, LayerSharder], ranks: list[int]) -> list[ExpertGroup]:
    groups = []
    for sharder in sharders.values():
        for ep_rank in sorted({sharder.parallel.ep_rank(rank) for rank in ranks}):
            sharing = [rank for rank in ranks if sharder.parallel.ep_rank(rank) == ep_rank]
            groups.append(
                ExpertGroup(sharder, sharing, sharder.parallel.experts(sharing[0], sharder.spec))
            )
    return groups


def sample(
    output: Shards, sharders: dict[str, LayerSharder], ranks: list[int]
) -> list[ExpertGroup]:
    """A few experts on every rank, from one layer of each kind. A changed one is among them."""
    changes = [change for change in output.manifest.changes if change.rank in ranks]
    kinds = {}
    for prefix, sharder in sharders.items():
        spec, steps = sharder.spec, frozenset(c.step for c in changes if c.layer == prefix)
        kinds[spec.format, spec.experts, spec.hidden, spec.intermediate, spec.biased, steps] = (
            prefix
        )
    groups = []
    for group in every_expert({prefix: sharders[prefix] for prefix in kinds.values()}, ranks):
        chosen = {group.experts[-1]}
        if 0 in group.experts:
            chosen |= {0, group.experts[len(group.experts) // 2]}
        for change in changes:
            if (change.layer, change.rank) == (group.prefix, group.ranks[0]):
                spans = next(iter(change.experts.values()))
                chosen.add(select(spans, group.sharder.spec.experts, "expert")[-1])
        groups += [ExpertGroup(group.sharder, group.ranks, [e]) for e in sorted(chosen)]
    return groups


def one_of_each_layer(groups: list[ExpertGroup]) -> list[ExpertGroup]:
    """Another expert each time, so that they lie on different ranks and in different slots."""
    by_layer: dict[str, list[tuple[ExpertGroup, int]]] = {}
    for group in groups:
        by_layer.setdefault(group.prefix, []).extend((group, e) for e in group.experts)
    picked = (each[n * len(each) // len(by_layer)] for n, each in enumerate(by_layer.values()))
    return [replace(group, experts=[expert]) for group, expert in picked]


def shared_out(groups: list[ExpertGroup], workers: int | None) -> list[ExpertGroup]:
    """In pieces small enough that no worker idles for long."""
    count = worker_count(workers)
    pieces = ceil_div(8 * count, len(groups)) if groups and count > 1 else 1
    return [
        replace(group, experts=group.experts[start : start + size])
        for group in groups
        for size in [ceil_div(len(group.experts), pieces)]
        for start in range(0, len(group.experts), size)
    ]


def files_needed(model: Model, groups: list[ExpertGroup]) -> set[str]:
    """The source's files that hold these experts, or anything that every rank has."""
    files = {entry.file for entry in model.common}
    for group in groups:
        for tensors in group.sharder.source.tensor_groups:
            numbers = [0] if tensors.pattern.stacked else group.experts
            files |= {tensors.entries[n].file for n in numbers if n in tensors.entries}
    return files
