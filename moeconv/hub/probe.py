"""Whether a repository holds shards. An engine asks this of every model, so it imports little."""

from functools import partial
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from moeconv.errors import MoeconvError, Unavailable
from moeconv.hub import timeouts
from moeconv.hub.cache import cached, holds_checkpoint, is_hash
from moeconv.hub.client import WAITS, call, connect, is_repository_name
from moeconv.runtime.progress import warn

MANIFEST = "moeconv.json"  # not imported, as that would load the rest of moeconv


def find_hub_manifest(repo: str, revision: str | None) -> Path | None:
    """The manifest, in its commit's folder of the cache.

    None needs evidence: a 404, or a checkpoint's weights in the cache. With HF_HUB_OFFLINE set,
    the cache is all there is. Any other failure is raised.
    """
    if not is_repository_name(repo):
        return None
    known = cached(repo, MANIFEST, revision)
    if constants.HF_HUB_OFFLINE:
        return known
    ordinary = not known and holds_checkpoint(repo, revision)
    if is_hash(revision) and ordinary:
        return None
    if not (is_hash(revision) and known):
        try:
            connect(repo)
            # An engine starts a cached checkpoint without the Hub, so that is not kept waiting.
            if not call(repo, partial(_has_manifest, repo, revision), () if ordinary else WAITS):
                return None
        except MoeconvError as error:
            if ordinary:
                warn([f"{repo} is taken for the checkpoint that the Hub cache holds. {error}"])
                return None
            if known and isinstance(error, Unavailable):
                # The branch may have moved, and other nodes may hold another of its commits.
                raise Unavailable(
                    f"{error}",
                    f"To start from the Hub cache, give --revision {known.parent.name}.",
                    code="hub_unavailable",
                ) from None
            raise
    from moeconv.hub.shards import cache_manifest

    return cache_manifest(repo, revision)


def _has_manifest(repo: str, revision: str | None) -> bool:
    """Not `file_exists`, which also says no to a 401."""
    # A limit that was raised for a slow mirror's weights must not hold up every model's start.
    timeout = min(constants.HF_HUB_ETAG_TIMEOUT, timeouts.SILENCE)
    try:
        found = get_hf_file_metadata(hf_hub_url(repo, MANIFEST, revision=revision), timeout=timeout)
    except HfHubHTTPError as reply:
        if reply.response.status_code == 404:
            return False
        raise
    if not found.commit_hash:  # such as a proxy's login page
        raise ConnectionError("the answer names no commit, so it is not the Hub's")
    return True
