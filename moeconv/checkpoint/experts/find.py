"""Finding the routed experts among a checkpoint's tensors.

They usually lie under `<block>.experts.`. Any other module counts only on evidence: its projections
are stacks, or they are numbered and its name speaks of experts.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from moeconv.checkpoint.experts.names import parse, split_layer, split_projection
from moeconv.io.header import Entry

_USUAL = ".experts"
_NOT_ROUTED = re.compile("share|lora|conv")


def find_experts(entries: Iterable[Entry]) -> tuple[dict[str, list[Entry]], list[Entry]]:
    """Each layer's tensors by its prefix, and all other tensors."""
    blocks: dict[str, list[Entry]] = defaultdict(list)
    others: list[Entry] = []
    for entry in entries:
        block, found, _ = entry.name.partition(".experts.")
        (blocks[block] if found else others).append(entry)
    layers = {block + _USUAL: tensors for block, tensors in blocks.items()}
    modules = {m for m in map(_module_of_experts, others) if m and prefix_of(m) not in layers}
    rest = []
    for entry in others:
        if module := modules and _holder(entry.name, modules):
            layers.setdefault(prefix_of(module), []).append(entry)
        else:
            rest.append(entry)
    return layers, rest


def within(prefix: str, name: str) -> str:
    """What follows the prefix in the name of one of its tensors."""
    module = prefix if name.startswith(f"{prefix}.") else block_of(prefix)
    return name[len(module) + 1 :]


def by_rest(prefix: str, entries: list[Entry]) -> dict[str, Entry]:
    """One layer's tensors, by what follows the prefix in their names."""
    start = len(name := entries[0].name) - len(within(prefix, name))
    return {entry.name[start:]: entry for entry in entries}


def block_of(prefix: str) -> str:
    """The module that holds the experts and their router."""
    return prefix.rpartition(".")[0]


def _module_of_experts(entry: Entry) -> str | None:
    if not (parts := split_projection(entry.name)) or not (parsed := parse(parts[1])):
        return None
    module, pattern = parts[0], parsed[0]
    own = in_layer[2] if (in_layer := split_layer(f"{module}.")) else module
    if pattern.kind != "codes" or _NOT_ROUTED.search(own):
        return None
    if pattern.stacked:
        return module if len(entry.shape) == 3 and min(entry.shape) > 1 else None
    return module if "expert" in own or "moe" in own else None


def prefix_of(module: str) -> str:
    """Step's stacks lie directly under `.moe`. The engines call their module `.moe.experts`."""
    return module if "expert" in module.rpartition(".")[2] else module + _USUAL


def _holder(name: str, modules: set[str]) -> str | None:
    """A block has its router too, so of a block only projections and numbered children count."""
    if (parts := split_projection(name)) and parts[0] in modules:
        return parts[0]
    for dot in re.finditer(r"\.([0-9]+\.)?", name):
        if (module := name[: dot.start()]) in modules and (dot[1] or prefix_of(module) == module):
            return module
    return None
