"""Whether the model that an engine was given is an output of moeconv. Asked of every model."""

import os
from pathlib import Path

_MANIFEST = "moeconv.json"  # not imported, as that would load the rest of moeconv


def find_manifest(location: str, revision: str | None) -> Path | None:
    """The manifest of a folder, or of a Hub repository, in its commit's folder of the cache.

    Raises if the Hub does not say whether there is one.
    """
    if os.path.exists(location):
        path = Path(location, _MANIFEST)
        return path if path.is_file() else None
    # vLLM then takes the name to another hub. SGLang has by now turned it into a folder.
    if os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true"):
        return None
    from moeconv.hub.probe import find_hub_manifest

    return find_hub_manifest(location, revision)
