"""What a new conversion asks of its source, beyond being readable.

`verify` and `merge` ask none of it, so that shards outlive the guards added after them.
"""

from moeconv.checkpoint.config import CONFIG
from moeconv.checkpoint.describe import activation_of
from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.guards.activation_settings import (
    cannot_compute,
    names_a_function,
    surely_changes,
    unfollowed,
)
from moeconv.checkpoint.guards.completeness import completeness_warning
from moeconv.checkpoint.guards.exclusions import unexcluded_experts
from moeconv.checkpoint.guards.quantization import quantization_warnings
from moeconv.checkpoint.model import Model
from moeconv.errors import abbreviate


def source_warnings(model: Model, override: str | None = None) -> list[str]:
    """Whatever may make the output another model; refuses what surely would.

    `override` is what `--activation` said. Only configs and headers are looked at.
    """
    model.require_experts()
    warnings = [
        *quantization_warnings(model.config),
        _activation_warning(model, override),
        completeness_warning(model),
        unexcluded_experts(model),
    ]
    return [warning for warning in warnings if warning]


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
    if any(map(surely_changes, dropped)):
        raise cannot_compute(sorted(dropped, key=surely_changes, reverse=True))
    if dropped:
        return (
            f"{CONFIG} sets {abbreviate(dropped, 20)}, which moeconv does not apply: it takes the "
            f"experts' activation to be {taken.name}. If the setting changes that, the output is "
            "wrong and no check will show it."
        )
    return None
