"""Digests by which a server knows a checkpoint for the shards' source, having read little of it.

They are part of the format: the same checkpoint must give the same digests in every release.
"""

import re
from collections import defaultdict
from functools import partial

import xxhash

from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.weights import Weights
from moeconv.io.header import Entry, parse_header
from moeconv.runtime.processes import Runner
from moeconv.runtime.progress import Advance
from moeconv.runtime.workers import Unit, run_on_threads
from moeconv.shards.document import digest
from moeconv.stores.store import TRANSFERS, Store, read

_SAMPLES = 4  # of each kind of tensor in each file
_SAMPLE_BYTES = 2048
_EXPERT = re.compile(r"experts\.[0-9]+\.")


def config_digests(config: Config) -> dict[str, str]:
    return {name: digest(settings) for name, settings in config.files.items()}


def source_digests(
    store: Store, config: Config, weights: Weights, run: Runner | None = None
) -> dict[str, str]:
    """By file. A caller that has worker processes gives them as `run`."""
    if not (run and store.path):  # requests wait for the network, not for a core
        run = partial(run_on_threads, workers=TRANSFERS)
    headers = dict(sorted(weights.headers.items()))
    units = [Unit(partial(_digest_file, store, *each), len(each[1])) for each in headers.items()]
    return config_digests(config) | dict(zip(headers, run("Sampling", units), strict=True))


def _digest_file(store: Store, file: str, header: bytes, advance: Advance) -> str:
    hasher = xxhash.xxh3_128(header)
    for offset, size in samples_of(file, header):
        hasher.update(read(store, file, offset, size))
    advance(len(header))
    return hasher.hexdigest()


def samples_of(file: str, header: bytes) -> list[tuple[int, int]]:
    """Offsets and sizes. Tensors are of one kind if their names differ only in the expert's number.

    Each kind starts at another place, so that other experts are met.
    """
    kinds: dict[str, list[Entry]] = defaultdict(list)
    for entry in parse_header(header, file, None):
        kinds[_EXPERT.sub("experts.N.", entry.name)].append(entry)
    samples = set()
    for number, entries in enumerate(sorted(map(sorted, kinds.values()))):
        for place in range(number * 618 % 1000, _SAMPLES * 1000, 1000):
            index, within = divmod(place * len(entries), _SAMPLES * 1000)
            entry = entries[index]
            size = min(entry.nbytes, _SAMPLE_BYTES)
            samples.add((entry.offset + (entry.nbytes - size) * within // (_SAMPLES * 1000), size))
    return sorted(samples)
