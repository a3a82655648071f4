"""The check of a source that lies in a bucket, where each sample costs a request."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import cast

from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.weights import Weights
from moeconv.io.header import read_header
from moeconv.serve.held_ranges import HeldRanges, Range
from moeconv.shards.source_digests import samples_of, source_digests
from moeconv.stores.store import Store

_HEADERS_AT_ONCE = 32
_GAP = 2**14  # bytes: samples that are closer share a request


def sampled_digests(store: Store, config: Config, recorded: Mapping[str, str]) -> dict[str, str]:
    """As `source_digests`, but all headers, and then all samples, are asked for at once."""
    files = [n for n in recorded if n.endswith(".safetensors") and store.size(n) is not None]
    with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        headers = dict(zip(files, pool.map(partial(read_header, store), files), strict=True))
    samples = ((file, *each) for file in files for each in samples_of(file, headers[file]))
    held = HeldRanges(store)
    held.hold([Range(file, offset, offset + size) for file, offset, size in samples], _GAP)
    return source_digests(cast(Store, held), config, Weights({}, headers, None, []))
