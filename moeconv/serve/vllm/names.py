"""How vLLM's configs name a model that lies in a bucket."""

from typing import Any

BUCKET_KEY = "bucket"  # in the loader's extra config: the URL of shards that are the model


def model_name(config: Any) -> str:
    """For a source in a bucket, `model` is only a folder of its configs."""
    return str(config.model_weights or config.model)
