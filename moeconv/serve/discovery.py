"""Whether the model that an engine was given is an output of moeconv."""

import os
from pathlib import Path

_MANIFEST = "moeconv.json"  # not imported, as that would load the rest of moeconv


def is_output(location: str, revision: str | None, download_dir: str | None = None) -> bool:
    """Asked of every model, so it neither raises nor retries.

    If the Hub does not say, it is none. Shards then stop in the engine's own loader, as it finds
    no weights in their root.
    """
    if not _may_be_on_hub(location):
        return os.path.isfile(os.path.join(location, _MANIFEST))
    from moeconv.stores.hub.probe import shows_manifest

    return shows_manifest(location, revision, download_dir)


def find_manifest(location: str, revision: str | None) -> Path | None:
    """The manifest of a folder, or of a Hub repository, in its commit's folder of the cache.

    For a model that is taken for an output. Raises if the Hub does not say whether there is one.
    """
    if not _may_be_on_hub(location):
        path = Path(location, _MANIFEST)
        return path if path.is_file() else None
    from moeconv.stores.hub.probe import find_hub_manifest

    return find_hub_manifest(location, revision)


def _may_be_on_hub(location: str) -> bool:
    # vLLM then takes the name to another hub. SGLang has by now turned it into a folder.
    elsewhere = os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true")
    return not (elsewhere or os.path.exists(location))
