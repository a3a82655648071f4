"""What a new conversion asks of its source, beyond being readable.

`verify` and `merge` ask none of it, so that shards outlive the guards added after them.
"""

from moeconv.checkpoint.describe import activation_of, unread
from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.guards.activation_settings import (
    names_a_function,
    require_followed,
    surely_changes,
)
from moeconv.checkpoint.guards.completeness import completeness_warning
from moeconv.checkpoint.guards.crosscheck import unstated_sizes
from moeconv.checkpoint.guards.exclusions import unexcluded_experts
from moeconv.checkpoint.guards.quantization import quantization_warnings
from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.model import Model
from moeconv.errors import abbreviate


def source_warnings(
    model: Model, override: str | None = None, kernel_ready: bool = True
) -> list[str]:
    """Whatever may make the output another model; refuses what surely would.

    `override` is what `--activation` said. Unless the output is `kernel_ready`, the engine
    computes the activation. Only configs and headers are looked at.
    """
    model.require_experts()
    warnings = [
        *quantization_warnings(model.config),
        *(
            _activation_warning(model, x, override)
            for x in unlike(model)
            if kernel_ready or override
        ),
        unstated_sizes(model.config, model.layers.values()),
        completeness_warning(model),
        unexcluded_experts(model),
    ]
    return [warning for warning in dict.fromkeys(warnings) if warning]


def unlike(model: Model) -> list[SourceLayer]:
    """One layer for each set of activation settings."""
    return list({model.maths[p]: layer for p, layer in model.layers.items()}.values())


def unknown_activation(model: Model, prefix: str) -> str:
    """For shards that leave the activation to the engine."""
    maths = model.maths[prefix]
    dropped = maths.unfollowed(maths.activation)
    dropped = dropped or ([] if maths.activation else unread(maths.config))
    cause = f"{model.config.name} sets {abbreviate(dropped)}"
    if not dropped:
        cause = f"the model_type {next(iter(model.config.model_types), '')[:60]!r} is unknown"
    return (
        f"moeconv does not know the experts' activation: {cause}. The engine computes it, and the "
        "values are checked by bytes alone."
    )


def unsupported_source(model: Model, override: str | None = None) -> str | None:
    """Why no engine could serve this source's output, whatever the target and the TP size."""
    return other_activation(model, override) or unexcluded_experts(model)


def other_activation(model: Model, override: str | None) -> str | None:
    """An engine computes the model's own activation, whatever `--activation` said."""
    if override is None:
        return None
    return next(filter(None, (_other_activation(model, x, override) for x in unlike(model))), None)


def _other_activation(model: Model, layer: SourceLayer, override: str) -> str | None:
    maths, taken = model.maths[layer.prefix], activation_of(model, layer, override)
    other = f"An engine would compute this model's own activation, not {taken.name}"
    beyond = maths.unfollowed(maths.activation or taken)
    if any(surely_changes(s) or names_a_function(s) for s in beyond):
        return f"{other}: {model.config.name} sets {abbreviate(beyond)}."
    if model.family is not UNKNOWN and maths.activation not in (None, taken):
        return f"{other}. Leave out --activation."
    return None


def _activation_warning(model: Model, layer: SourceLayer, override: str | None) -> str | None:
    maths, taken = model.maths[layer.prefix], activation_of(model, layer, override)
    own, dropped = maths.activation, maths.unfollowed(taken)
    if override is not None and (dropped or own not in (None, taken)):
        what = (
            f"{model.config.name}'s {abbreviate(dropped, 20)}"
            if dropped or not own
            else f"its own {own.name}"
        )
        return (
            f"--activation {taken.name} drops {what}. If the model's experts follow that, the "
            "output is wrong and no check will show it."
        )
    require_followed(model.config, dropped)
    if dropped:
        return (
            f"{model.config.name} sets {abbreviate(dropped, 20)}, which moeconv does not "
            f"apply: it takes the experts' activation to be {taken.name}. If the setting changes "
            "that, the output is wrong and no check will show it."
        )
    return None
