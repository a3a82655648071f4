"""The names of the files that hold a rank's layers."""

from collections.abc import Iterable, Iterator
from itertools import count, takewhile

from moeconv.checkpoint.experts.towers import LayerId
from moeconv.shards.manifest import Manifest, rank_folder


def file_numbers(manifest: Manifest) -> dict[str, int]:
    """By prefix: the layer's own number; or its position, unless every layer has a distinct one.

    A draft's layers follow the model's, whose numbers do not depend on them.
    """
    ids = {prefix: LayerId.of(prefix) for prefix in manifest.layers}
    own = {prefix: each.number for prefix, each in ids.items() if each.role == "model"}
    numbers = {prefix: number for prefix, number in own.items() if number is not None}
    if len(set(numbers.values())) < len(own):
        numbers = {prefix: n for n, prefix in enumerate(own)}
    drafts = enumerate((p for p in ids if p not in own), max(numbers.values(), default=-1) + 1)
    return numbers | {prefix: n for n, prefix in drafts}


def file_names(rank: int, number: int) -> Iterator[str]:
    """A layer's file, and then those in which it would go on if it were too large."""
    stem = f"{rank_folder(rank)}/layer-{number:03}"
    yield f"{stem}.safetensors"
    yield from (f"{stem}-{part}.safetensors" for part in count(2))


def files_holding(manifest: Manifest, layers: Iterable[tuple[int, str]]) -> list[str]:
    """Those that the manifest lists for these ranks and prefixes."""
    numbers, listed = file_numbers(manifest), manifest.files.__contains__
    return [n for rank, p in layers for n in takewhile(listed, file_names(rank, numbers[p]))]
