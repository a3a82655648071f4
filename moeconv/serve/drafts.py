"""Whether an engine's draft (MTP) takes the slices that shards have of its experts."""

import logging
from collections.abc import Callable, Sequence

from moeconv.errors import Refusal
from moeconv.serve.binding import LayerBinding
from moeconv.serve.layers import EngineLayer
from moeconv.serve.matching import own_layers
from moeconv.serve.rank_load import give_back_step
from moeconv.serve.startup import Startup
from moeconv.serve.undo import Mismatched, require_undoable
from moeconv.shards.manifest import Manifest


def is_whole_model(manifest: Manifest, expert_layers: int) -> bool:
    """Whether a draft with so many is the checkpoint's model, and not its few MTP layers."""
    in_common = list(manifest.passed_through.values()).count("draft")
    return expert_layers >= len(own_layers(manifest)) > len(manifest.drafts) + in_common


def draft_bindings(
    startup: Startup, describe: Callable[[], Sequence[EngineLayer]], log: logging.Logger
) -> list[LayerBinding] | None:
    """None if the engine's own weight loader must be given the checkpoint's tensors instead."""
    startup.require_servable()
    if not startup.manifest.drafts:  # they are in common/
        return []
    try:
        return _bind(startup, describe())
    except Refusal as error:
        _announce(error.cause, log)
        return None


def give_up_slices(bindings: Sequence[LayerBinding], error: Exception, log: logging.Logger) -> None:
    """Some drafts' own code insists on having been given every weight."""
    for binding in bindings:
        give_back_step(binding.engine.module)
    _announce(f"Without them: {str(error)[:200]}", log)


def _announce(why: str, log: logging.Logger) -> None:
    log.warning(
        "moeconv: putting the draft's experts together from all ranks, at some cost. %s", why
    )


def _bind(startup: Startup, layers: Sequence[EngineLayer]) -> list[LayerBinding]:
    """In order, as the engines name and number a draft's layers each in their own way."""
    prefixes = startup.manifest.drafts
    if len(layers) != len(prefixes):
        raise Refusal(
            f"It has {len(layers)} of the {len(prefixes)} layers of experts.",
            code="engine_mismatch",
        )
    for layer in layers:
        weight = layer.get("w2_weight")
        if weight is not None and weight.is_floating_point() and weight.itemsize > 1:
            raise Refusal(f"{layer.name} is not quantized here.", code="engine_mismatch")
    bindings = startup.bind(dict(zip(prefixes, layers, strict=True)))
    for binding in bindings:
        if isinstance(binding, Mismatched):
            require_undoable(binding)
    return bindings
