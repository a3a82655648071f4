"""The Hugging Face Hub. Importing this package does not import its client."""

from collections.abc import Collection
from pathlib import Path


def fetch_shared(repo: str, revision: str | None = None) -> Path:
    """Put the manifest, the small files and common/ in the Hub cache, and return their folder.

    All are of one commit. Small files are checked against the manifest, and so is a large one that
    was written to since its download. The others are left to the load, whose ranks share that work.
    """
    from moeconv.stores.hub.shards import cache_shared

    return cache_shared(repo, revision)


def fetch_layers(repo: str, commit: str, layers: Collection[tuple[int, str]]) -> list[str]:
    """Add the files that hold these ranks' layers, by prefix, and return their names.

    A file that the cache has kept as it was downloaded is not read: loading it checks it.
    """
    from moeconv.stores.hub.shards import cache_layers

    return cache_layers(repo, commit, layers)
