"""The Hugging Face Hub. Importing this package does not import its client."""

from collections.abc import Sequence
from pathlib import Path


def fetch_ranks(repo: str, ranks: Sequence[int], revision: str | None = None) -> Path:
    """Put what an engine needs to serve these ranks in the Hub cache, and return its folder.

    All files are of one commit, and are checked against the manifest. That still lists the other
    ranks. With no ranks, only the manifest, the small files and common/ are fetched.
    """
    from moeconv.hub.shards import cache_ranks

    return cache_ranks(repo, ranks, revision)
