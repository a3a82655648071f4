"""What is being checked: an output beside its source, and the experts to look at."""

from dataclasses import dataclass

from moeconv.checkpoint.model import Model
from moeconv.checkpoint.scalars import layer_input_scales, read_scalars
from moeconv.convert.slicing import LayerCut
from moeconv.experts import InputScales
from moeconv.runtime.spans import select
from moeconv.shards.output import Output
from moeconv.targets.rank_tensors import RankTensors


@dataclass(frozen=True)
class Group:
    """Experts of one layer, and the ranks at hand that share them."""

    cut: LayerCut
    ranks: list[int]
    experts: range

    @property
    def prefix(self) -> str:
        return self.cut.source.prefix

    @property
    def nbytes(self) -> int:
        return len(self.ranks) * self.cut.tensors.nbytes(len(self.experts))


def cuts_for(output: Output, model: Model) -> dict[str, LayerCut]:
    """The cuts that the output should hold. Their input scales come from the source."""
    manifest, cuts = output.manifest, {}
    for prefix, spec in manifest.layers.items():
        layer, target = model.layers[prefix], manifest.target(prefix)
        scalars = read_scalars(model.store, layer)
        scales = layer_input_scales(layer, scalars)[0] if target.needs_input_scales else None
        tensors = RankTensors(target, spec, scales or InputScales())
        cuts[prefix] = LayerCut(model.store, layer, scalars, tensors, manifest.degree)
    return cuts


def every_expert(cuts: dict[str, LayerCut], ranks: list[int]) -> list[Group]:
    groups = []
    for cut in cuts.values():
        for ep_rank in sorted({cut.degree.ep_rank(rank) for rank in ranks}):
            sharing = [rank for rank in ranks if cut.degree.ep_rank(rank) == ep_rank]
            groups.append(Group(cut, sharing, cut.degree.experts(sharing[0], cut.spec)))
    return groups


def sample(output: Output, cuts: dict[str, LayerCut], ranks: list[int]) -> list[Group]:
    """A few experts on every rank, from one layer of each kind. A changed one is among them."""
    changes = [change for change in output.manifest.changes if change.rank in ranks]
    kinds = {}
    for prefix, cut in cuts.items():
        spec, steps = cut.spec, frozenset(c.step for c in changes if c.layer == prefix)
        kinds[spec.format, spec.experts, spec.hidden, spec.intermediate, spec.biased, steps] = (
            prefix
        )
    groups = []
    for group in every_expert({prefix: cuts[prefix] for prefix in kinds.values()}, ranks):
        chosen = {group.experts[-1]}
        if group.experts.start == 0:
            chosen |= {0, len(group.experts) // 2}
        for change in changes:
            if (change.layer, change.rank) == (group.prefix, group.ranks[0]):
                spans = next(iter(change.experts.values()))
                chosen.add(select(spans, group.experts.stop, "expert")[-1])
        groups += [Group(group.cut, group.ranks, range(e, e + 1)) for e in sorted(chosen)]
    return groups
