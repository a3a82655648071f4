"""Shards that differ from their source build a model that no other checkpoint fits."""

import itertools
import weakref
from typing import Any, NoReturn

from moeconv.errors import Refusal


class FromShards(itertools.chain[Any]):
    """Marks the weights of a reload from the model's own shards."""


def refuse_reload(*_: object, **__: object) -> NoReturn:
    raise Refusal(
        "This model came from moeconv's shards, and can only be reloaded from them, as they were.",
        "Reload with the path that the server was started with. For other weights, restart it.",
        code="unsupported_feature",
    )


def stop_if_updated(model: Any) -> None:
    """Weights may be gone by the time that an update is noticed, so the model answers no more."""
    reference = weakref.ref(model)  # a cycle would keep its GPU memory until the next collection

    def load_weights(weights: Any, *arguments: Any, **options: Any) -> Any:
        model: Any = reference()
        if isinstance(weights, FromShards):
            return type(model).load_weights(model, weights, *arguments, **options)
        model.forward = model.compute_logits = refuse_reload  # the second is in no CUDA graph
        refuse_reload()

    model.load_weights = load_weights
