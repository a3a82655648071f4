"""Which of a checkpoint's expert layers an engine's layer is. Their names differ."""

from collections.abc import Iterable, Sequence

from moeconv.checkpoint.experts.names import layer_number, split_layer
from moeconv.checkpoint.experts.towers import tower_of
from moeconv.serve.layers import EngineLayer
from moeconv.shards.manifest import Manifest


def source_prefixes(manifest: Manifest, layers: Sequence[EngineLayer]) -> list[str | None]:
    """By tower and number: Qwen3-Omni has a layer 0 in its thinker, and another in its talker."""
    in_common = [p for p, why in manifest.passed_through.items() if why not in ("draft", "shared")]
    known = {(tower_of(p), layer_number(p)): p for p in (*in_common, *manifest.layers)}
    built = _towers(layer.name for layer in layers)
    # One tower that only the engine has, and one that it lacks, are one under two names.
    unknown, unbuilt = built - {tower for tower, _ in known}, _towers(manifest.layers) - built
    renamed = {unknown.pop(): unbuilt.pop()} if len(unknown) == len(unbuilt) == 1 else {}
    towers = (tower_of(layer.name) for layer in layers)
    return [
        known.get((renamed.get(tower, tower), layer.number))
        for tower, layer in zip(towers, layers, strict=True)
    ]


def stage_prefixes(
    manifest: Manifest, layers: Sequence[EngineLayer], matrices: Iterable[str]
) -> list[str]:
    """Those whose decoder layers a pipeline stage has built, by the names of its matrices."""
    splits = filter(None, map(split_layer, matrices))
    stacks = {(stack, n) for stack, n, _ in splits if ".mtp" not in f".{stack}"}
    held = {(tower_of(f"{stack}{n}."), n) for stack, n in stacks}
    built, renamed = {tower for tower, _ in held}, {(), *_towers(x.name for x in layers)}

    def is_held(prefix: str) -> bool:
        towers = {tower_of(prefix)} & built or renamed
        return any((tower, layer_number(prefix)) in held for tower in towers)

    return list(filter(is_held, manifest.layers))


def _towers(names: Iterable[str]) -> set[tuple[str, ...]]:
    return {tower_of(name) for name in names}
