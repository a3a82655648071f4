"""What a new conversion asks of its source, beyond being readable.

`verify` and `merge` ask none of it, so that shards outlive the guards added after them.
"""

from moeconv.checkpoint.config import CONFIG
from moeconv.checkpoint.describe import activation_of, unread
from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.guards.activation_settings import (
    names_a_function,
    require_followed,
    surely_changes,
    unfollowed,
)
from moeconv.checkpoint.guards.completeness import completeness_warning
from moeconv.checkpoint.guards.exclusions import unexcluded_experts
from moeconv.checkpoint.guards.quantization import quantization_warnings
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
        _activation_warning(model, override) if kernel_ready or override else None,
        completeness_warning(model),
        unexcluded_experts(model),
    ]
    return [warning for warning in warnings if warning]


def unknown_activation(model: Model) -> str:
    """For shards that leave the activation to the engine."""
    dropped = unfollowed(model.config, model.activation)
    dropped = dropped or ([] if model.activation else unread(model.config))
    cause = f"{CONFIG} sets {abbreviate(dropped)}"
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
    taken = activation_of(model, next(iter(model.layers.values())), override)
    other = f"An engine would compute this model's own activation, not {taken.name}"
    beyond = unfollowed(model.config, model.activation or taken)
    if any(surely_changes(s) or names_a_function(s) for s in beyond):
        return f"{other}: {CONFIG} sets {abbreviate(beyond)}."
    if model.family is not UNKNOWN and model.activation not in (None, taken):
        return f"{other}. Leave out --activation."
    return None


def _activation_warning(model: Model, override: str | None) -> str | None:
    own = model.activation
    taken = activation_of(model, next(iter(model.layers.values())), override)
    dropped = unfollowed(model.config, taken)
    if override is not None and (dropped or own not in (None, taken)):
        what = (
            f"{CONFIG}'s {abbreviate(dropped, 20)}" if dropped or not own else f"its own {own.name}"
        )
        return (
            f"--activation {taken.name} drops {what}. If the model's experts follow that, the "
            "output is wrong and no check will show it."
        )
    require_followed(model.config, taken)
    if dropped:
        return (
            f"{CONFIG} sets {abbreviate(dropped, 20)}, which moeconv does not apply: it takes the "
            f"experts' activation to be {taken.name}. If the setting changes that, the output is "
            "wrong and no check will show it."
        )
    return None
