"""Digests by which a server knows a checkpoint for the shards' source, having read little of it.

They are part of the format: the same checkpoint must give the same digests in every release.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import xxhash

from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.weights import Weights
from moeconv.io.header import Entry
from moeconv.shards.document import digest
from moeconv.stores.store import TRANSFERS, Store, read

_SAMPLES = 4  # of each kind of tensor in each file
_SAMPLE_BYTES = 2048
_EXPERT = re.compile(r"experts\.[0-9]+\.")


def config_digests(config: Config) -> dict[str, str]:
    return {name: digest(settings) for name, settings in config.files.items()}


def source_digests(store: Store, config: Config, weights: Weights) -> dict[str, str]:
    """By file."""
    kinds = _kinds(weights.tensors.values())

    def digest_file(file: str) -> tuple[str, str]:
        hasher = xxhash.xxh3_128(weights.headers[file])
        for offset, size in _samples(kinds[file].values()):
            hasher.update(read(store, file, offset, size))
        return file, hasher.hexdigest()

    with ThreadPoolExecutor(TRANSFERS, thread_name_prefix="moeconv") as pool:
        return config_digests(config) | dict(pool.map(digest_file, sorted(weights.headers)))


def _kinds(entries: Iterable[Entry]) -> dict[str, dict[str, list[Entry]]]:
    """By file. Tensors are of one kind if their names differ only in the expert's number."""
    kinds: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        kinds[entry.file][_EXPERT.sub("experts.N.", entry.name)].append(entry)
    return kinds


def _samples(kinds: Iterable[list[Entry]]) -> list[tuple[int, int]]:
    """Offsets and sizes. Each kind starts at another place, so that other experts are met."""
    samples = set()
    for number, entries in enumerate(sorted(map(sorted, kinds))):
        for place in range(number * 618 % 1000, _SAMPLES * 1000, 1000):
            index, within = divmod(place * len(entries), _SAMPLES * 1000)
            entry = entries[index]
            size = min(entry.nbytes, _SAMPLE_BYTES)
            samples.add((entry.offset + (entry.nbytes - size) * within // (_SAMPLES * 1000), size))
    return sorted(samples)
