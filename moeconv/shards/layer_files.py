"""The names of the files that hold a rank's layers."""

from collections.abc import Iterable, Iterator
from itertools import count, takewhile

from moeconv.checkpoint.experts.names import layer_number
from moeconv.shards.manifest import Manifest, rank_folder


def file_numbers(manifest: Manifest) -> dict[str, int]:
    """By prefix: the layer's own number; or its position, unless every layer has a distinct one."""
    numbers = {p: number for p in manifest.layers if (number := layer_number(p)) is not None}
    distinct = len(set(numbers.values())) == len(manifest.layers)
    return numbers if distinct else {prefix: n for n, prefix in enumerate(manifest.layers)}


def file_names(rank: int, number: int) -> Iterator[str]:
    """A layer's file, and then those in which it would go on if it were too large."""
    stem = f"{rank_folder(rank)}/layer-{number:03}"
    return (f"{stem}{f'-{part}' * (part > 1)}.safetensors" for part in count(1))


def files_holding(manifest: Manifest, layers: Iterable[tuple[int, str]]) -> list[str]:
    """Those that the manifest lists for these ranks and prefixes."""
    numbers, listed = file_numbers(manifest), manifest.files.__contains__
    return [n for rank, p in layers for n in takewhile(listed, file_names(rank, numbers[p]))]
