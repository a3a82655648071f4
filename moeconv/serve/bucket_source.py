"""The check of a source that lies in a bucket, where each sample costs a request."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import cast

import numpy as np

from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.weights import Weights
from moeconv.io.header import read_header
from moeconv.serve.held_ranges import HeldRanges, Range
from moeconv.shards.source_digests import source_digests
from moeconv.stores.store import Store

_FILES = 8  # the most that are sampled
_GAP = 2**14  # bytes: samples that are closer share a request


def sampled_digests(store: Store, config: Config, recorded: Mapping[str, str]) -> dict[str, str]:
    """Of the configs, and of weight files from the first to the last. The rest need only exist."""
    files = sorted(n for n in recorded if n.endswith(".safetensors") and store.size(n) is not None)
    spread = {n * (len(files) - 1) // (_FILES - 1) for n in range(_FILES)}
    chosen = [name for number, name in enumerate(files) if number in spread]
    with ThreadPoolExecutor(_FILES) as pool:
        headers = dict(zip(chosen, pool.map(partial(read_header, store), chosen), strict=True))
    weights, asked, held = Weights({}, headers, None, []), _Asked(store), HeldRanges(store)
    source_digests(cast(Store, asked), config, weights)
    held.hold(asked.ranges, _GAP)
    found = source_digests(cast(Store, held), config, weights)
    return {name: recorded[name] for name in files} | found


class _Asked(HeldRanges):
    """Reads nothing, and notes what it was asked for."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.ranges: list[Range] = []

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        self.ranges.append(Range(name, offset, offset + buffer.nbytes))
