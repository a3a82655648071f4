"""Finding a checkpoint by what the user typed."""

import shlex

from moeconv.checkpoint.files.weights import UNREADABLE
from moeconv.convert.shard_store import ShardStore
from moeconv.errors import Refusal
from moeconv.shards.manifest import MANIFEST
from moeconv.shards.reading import Shards, refuse_unfinished
from moeconv.stores.paths import Location, is_hub_id, user_path
from moeconv.stores.store import Folder, Store


def open_checkpoint(
    location: Location, revision: str | None = None, workers: int | None = None
) -> Store:
    """A checkpoint; or shards, which are read as the checkpoint that they were made of."""
    store = open_store(location, revision)
    if MANIFEST not in store.names():
        return store
    if not isinstance(store, Folder):
        at = f" --revision {shlex.quote(revision)}" if revision else ""
        raise Refusal(
            f"{store.label} holds shards, which are only read from a folder.",
            f"Get them with `moeconv pull {location}{at} -o shards`, and give that folder.",
            code="unsupported_location",
        )
    return ShardStore(Shards.open(location), workers)


def open_store(location: Location, revision: str | None = None) -> Store:
    """A folder if there is one of that name, or else a repository on the Hub."""
    if is_hub_id(location):
        from moeconv.stores.hub.client import refuse_empty_variable
        from moeconv.stores.hub.store import HubStore

        # The client would put its cache, and so the whole model, in the current folder.
        refuse_empty_variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME")
        return HubStore(str(location), revision)
    path = user_path(location)
    if not path.is_dir():
        kind = f"{UNREADABLE.get(path.suffix.lower(), '')} file".lstrip()
        found = f"is a {kind}" if path.exists() else "does not exist"
        raise Refusal(
            f"{path} {found}.", "Give a folder of safetensors files, or a Hub id.", code="not_found"
        )
    if revision:
        raise Refusal(
            f"--revision is for a Hub id, but {path} is a folder.",
            "Leave it out.",
            code="bad_option",
        )
    if not any(path.glob("*.safetensors")):
        refuse_unfinished(path)
    return Folder(path)
