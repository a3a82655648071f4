"""A model that came from shards cannot be filled again, so nothing may empty or overwrite it.

Each engine's hooks refuse such a request while the weights are whole. What gets past them is
refused here, when some may be gone, and the model then answers no more.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

from moeconv.errors import Refusal

_OR_PAD = "or serve the output of `moeconv pad`, which is an ordinary checkpoint."


def refuse_reload(*_: object, **__: object) -> NoReturn:
    raise reload_refusal()


def reload_refusal() -> Refusal:
    return Refusal(
        "Weights that came from moeconv's shards cannot be reloaded or updated in place.",
        f"Restart the server, {_OR_PAD}",
        code="unsupported_feature",
    )


def discard_refusal(request: str, remedy: str) -> Refusal:
    return Refusal(
        f"{request} would discard weights that came from moeconv's shards, which cannot be "
        "reloaded. Nothing was changed.",
        f"{remedy}, {_OR_PAD}",
        code="unsupported_feature",
    )


def stop_if_reloaded(model: Any, expert_layers: Iterable[Any]) -> None:
    """Once it is loaded."""
    reference = weakref.ref(model)  # a cycle would keep its GPU memory until the next collection

    def refuse_and_stop(*_: object, **__: object) -> NoReturn:
        if (model := reference()) is not None:
            # vLLM computes logits outside its CUDA graphs. SGLang looks here before each batch.
            model.forward = model.compute_logits = refuse_reload
            model._weights_invalid_error = str(reload_refusal())
        refuse_reload()

    model.load_weights = refuse_and_stop
    for layer in expert_layers:
        if hasattr(layer, "quant_method"):  # one that lays out as it loads has none
            layer.quant_method.process_weights_after_loading = refuse_and_stop
