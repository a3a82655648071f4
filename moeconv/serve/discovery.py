"""Whether the model that an engine was given is shards, and opening them if it is.

The first is asked of every model, so it loads little of moeconv.
"""

import os
from typing import TYPE_CHECKING

from moeconv.errors import system_errors
from moeconv.stores.open import BUCKET, kind_of, store_class
from moeconv.stores.store import MANIFEST

if TYPE_CHECKING:
    from moeconv.shards.reading import Shards


def named_shards() -> str | None:
    """Those that stand in for the weights of the engine's model."""
    return os.environ.get("MOECONV_SHARDS") or None


def split_revision(location: str) -> tuple[str, str | None]:
    """`org/repo@revision`, unless a folder has that name."""
    name, _, revision = location.partition("@")
    whole = os.path.exists(location) or location.startswith(("/", ".", "~"))
    whole |= "://" in location
    return (name, revision) if revision and not whole else (location, None)


def in_bucket(location: str) -> bool:
    return kind_of(location) is BUCKET


def is_output(location: str, revision: str | None, download_dir: str | None = None) -> bool:
    """It neither raises nor retries.

    If the store does not say, it is none. Shards then stop in the engine's own loader, as it finds
    no weights in their root.
    """
    # vLLM then takes a name to another hub. SGLang has by now turned it into a folder.
    elsewhere = os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true")
    if elsewhere and not (os.path.exists(location) or in_bucket(location)):
        return False
    return store_class(location).shows_manifest(location, revision, download_dir)


@system_errors()
def open_shards(location: str, revision: str | None) -> "Shards":
    """With only the manifest fetched, by which a later start knows them without asking."""
    from moeconv.serve.node_store import for_node
    from moeconv.shards.reading import Shards

    store = store_class(location).open(location, revision, in_engine=True)
    store.fetch([MANIFEST])
    return for_node(Shards.read(store))
