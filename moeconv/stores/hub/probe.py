"""Whether a repository holds shards. An engine asks this of every model."""

from functools import partial

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from moeconv.errors import MoeconvError
from moeconv.runtime.progress import warn
from moeconv.stores.hub import timeouts
from moeconv.stores.hub.cache import cached, holds_checkpoint
from moeconv.stores.hub.client import call, connect, is_repository_name
from moeconv.stores.store import MANIFEST


def shows_manifest(repo: str, revision: str | None, download_dir: str | None) -> bool:
    """By the cache if that tells, and else by one request. No answer counts as no."""
    if not is_repository_name(repo):
        return False
    try:
        # The engine has just read the config, so the cache knows the commit that a branch is at.
        if cached(repo, MANIFEST, revision):
            return True
        if constants.HF_HUB_OFFLINE or holds_checkpoint(repo, revision, download_dir):
            return False
        connect(repo)
        return call(repo, partial(_has_manifest, repo, revision), waits=())
    except (MoeconvError, OSError) as error:
        warn([f"{repo} is taken for an ordinary checkpoint, and not for shards. {error}"])
        return False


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
