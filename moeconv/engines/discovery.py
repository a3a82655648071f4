"""Whether the model that an engine was given is an output of moeconv. Asked of every model."""

import os
from pathlib import Path

_MANIFEST = "moeconv.json"  # not imported, as that would load the rest of moeconv


def find_manifest(location: str, revision: str | None) -> Path | None:
    """The manifest of a folder, or of a Hub repository, in its commit's folder of the cache."""
    if os.path.exists(location):
        path = Path(location, _MANIFEST)
        return path if path.is_file() else None
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(location, _MANIFEST, revision=revision))
    except Exception:  # whichever loader comes next will say what is wrong, if anything is
        return None
