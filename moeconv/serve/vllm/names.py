"""How vLLM's configs name a model, in a bucket or on the Hub."""

from typing import Any

BUCKET_KEY = "bucket"  # in the loader's extra config: the URL of shards that are the model


def model_name(config: Any) -> str:
    """For a source in a bucket, `model` is only a folder of its configs."""
    return str(config.model_weights or config.model)


def pinned_revision(config: Any) -> str | None:
    """Newer releases resolve a branch once, to a string that reads as it did but has the commit."""
    revision: str | None = getattr(config.revision, "resolved", config.revision)
    return revision
