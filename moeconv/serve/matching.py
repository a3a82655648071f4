"""Which of a checkpoint's expert layers an engine's layer is. Their names differ."""

from collections.abc import Iterable, Sequence

from moeconv.checkpoint.experts.towers import LayerId, tower_of
from moeconv.serve.layers import EngineLayer
from moeconv.shards.manifest import Manifest


def own_layers(manifest: Manifest) -> list[str]:
    """The model's, and not its draft's."""
    return [prefix for prefix in manifest.layers if prefix not in manifest.drafts]


def source_prefixes(manifest: Manifest, layers: Sequence[EngineLayer]) -> list[str | None]:
    """By id: Qwen3-Omni has a layer 0 in its thinker and in its talker, and a draft has one too."""
    in_common = [p for p, why in manifest.passed_through.items() if why not in ("draft", "shared")]
    known = {LayerId.of(prefix): prefix for prefix in (*in_common, *own_layers(manifest))}
    ids = [LayerId.of(layer.name)._replace(number=layer.number) for layer in layers]
    built = {each.tower for each in ids}
    # One tower that only the engine has, and one that it lacks, are one under two names.
    unknown = built - {each.tower for each in known}
    unbuilt = set(map(tower_of, own_layers(manifest))) - built
    renamed = {unknown.pop(): unbuilt.pop()} if len(unknown) == len(unbuilt) == 1 else {}
    return [known.get(each._replace(tower=renamed.get(each.tower, each.tower))) for each in ids]


def stage_prefixes(
    manifest: Manifest, layers: Sequence[EngineLayer], matrices: Iterable[str]
) -> list[str]:
    """Those whose decoder layers a pipeline stage has built, by the names of its matrices."""
    held = {each for each in map(LayerId.of, matrices) if each.number is not None}
    built, renamed = {each.tower for each in held}, {(), *(tower_of(x.name) for x in layers)}

    def is_held(prefix: str) -> bool:
        own = LayerId.of(prefix)
        return any(own._replace(tower=tower) in held for tower in {own.tower} & built or renamed)

    return list(filter(is_held, own_layers(manifest)))
