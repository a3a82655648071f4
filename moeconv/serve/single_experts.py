"""The experts that a load reads by themselves: the probe's, and those of the known answer."""

from collections.abc import Iterator, Sequence

from moeconv.serve.binding import LayerBinding
from moeconv.serve.held_ranges import Range
from moeconv.serve.known_answer import asked_layers
from moeconv.serve.known_answer_tokens import likely_slots
from moeconv.serve.node_store import hold
from moeconv.serve.slots import Slots


def ask_for_single_experts(bindings: Sequence[LayerBinding]) -> None:
    """From a bucket they then arrive together, and are not fetched again with their layer."""
    if bindings:
        hold(bindings[0].output, _ranges(bindings))


def _ranges(bindings: Sequence[LayerBinding]) -> Iterator[Range]:
    output = bindings[0].output
    wanted = [(each, slot) for each in asked_layers(bindings) for slot in likely_slots(each)]
    if output.manifest.kernel_ready:
        wanted += [(first, 0) for first in {b.kind: b for b in reversed(bindings)}.values()]
    for binding, slot in wanted:
        engine = binding.engine
        (run,) = Slots(binding.prefix, engine.tp_rank, (engine.experts[slot],)).runs(
            output.manifest
        )
        for entry in output.layer_entries(run.rank, binding.prefix).values():
            if len(entry.shape) > 1:
                start = entry.offset + run.stored * (size := entry.nbytes // entry.shape[0])
                yield Range(entry.file, start, start + size)
