"""Which of a checkpoint's expert layers an engine's layer is. Their names differ."""

from collections.abc import Iterable, Sequence

from moeconv.checkpoint.names import layer_number
from moeconv.checkpoint.towers import tower_of
from moeconv.engines.loader.layers import EngineLayer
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


def _towers(names: Iterable[str]) -> set[tuple[str, ...]]:
    return {tower_of(name) for name in names}
