"""What a new conversion asks of its source, beyond being readable.

`verify` and `merge` ask none of it, so that shards outlive the guards added after them.
"""

from moeconv.checkpoint.describe import activation_of, unread
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.guards.activation_settings import (
    names_a_function,
    require_followed,
    surely_changes,
)
from moeconv.checkpoint.guards.completeness import incomplete, numbering_warning
from moeconv.checkpoint.guards.crosscheck import unstated_sizes
from moeconv.checkpoint.guards.declared_shapes import shape_problems
from moeconv.checkpoint.guards.quantization import quantization_problems, quantization_warnings
from moeconv.checkpoint.model import Model
from moeconv.errors import abbreviate
from moeconv.errors.problems import Problem


def source_problems(model: Model) -> list[Problem]:
    """What is refused whatever the target. Only configs and headers are looked at."""
    model.require_experts()
    return [
        *quantization_problems(model.config),
        *filter(None, [incomplete(model)]),
        *shape_problems(model),
    ]


def source_warnings(model: Model, override: str | None = None) -> list[str]:
    """What leaves the output the source's model, unless `override`, from `--activation`, errs."""
    warnings = [
        *quantization_warnings(model.config),
        *(_override_warning(model, x, override) for x in unlike(model) if override is not None),
        unstated_sizes(model.config, model.layers.values()),
        numbering_warning(model),
    ]
    return [warning for warning in dict.fromkeys(warnings) if warning]


def doubtful_activation(model: Model, layer: SourceLayer) -> Problem | None:
    """For a kernel, with no `--activation`. Refuses a setting that surely changes it."""
    taken = activation_of(model, layer, None)
    dropped = model.activations[layer.prefix].unfollowed(taken)
    require_followed(model.config, dropped)
    if not dropped:
        return None
    return Problem(
        "doubtful_setting",
        f"{model.config.name} sets {abbreviate(dropped)}, which moeconv does not apply: it takes "
        f"the experts' activation to be {taken.name}. If the setting changes that, a kernel's "
        "shards are wrong and no check will show it.",
        "Give --backend portable, which leaves the activation to the engine.",
    )


def unlike(model: Model) -> list[SourceLayer]:
    """One layer for each set of activation settings."""
    return list({model.activations[p]: layer for p, layer in model.layers.items()}.values())


def unknown_activation(model: Model, prefix: str) -> str:
    """For shards that leave the activation to the engine."""
    settings = model.activations[prefix]
    dropped = settings.unfollowed(settings.activation)
    dropped = dropped or ([] if settings.activation else unread(settings.config))
    cause = f"{model.config.name} sets {abbreviate(dropped)}"
    if not dropped:
        cause = f"the model_type {next(iter(model.config.model_types), '')[:60]!r} is unknown"
    return (
        f"moeconv does not know the experts' activation: {cause}. The engine computes it, and the "
        "values are checked by bytes alone."
    )


def other_activation(model: Model, override: str | None) -> str | None:
    """An engine computes the model's own activation, whatever `--activation` said."""
    if override is None:
        return None
    return next(filter(None, (_other_activation(model, x, override) for x in unlike(model))), None)


def _other_activation(model: Model, layer: SourceLayer, override: str) -> str | None:
    settings, taken = model.activations[layer.prefix], activation_of(model, layer, override)
    other = f"An engine would compute this model's own activation, not {taken.name}"
    beyond = settings.unfollowed(settings.activation or taken)
    if any(surely_changes(s) or names_a_function(s) for s in beyond):
        return f"{other}: {model.config.name} sets {abbreviate(beyond)}."
    if model.family is not UNKNOWN and settings.activation not in (None, taken):
        return f"{other}. Leave out --activation."
    return None


def _override_warning(model: Model, layer: SourceLayer, override: str) -> str | None:
    settings, taken = model.activations[layer.prefix], activation_of(model, layer, override)
    own, dropped = settings.activation, settings.unfollowed(taken)
    if not dropped and own in (None, taken):
        return None
    what = (
        f"{model.config.name}'s {abbreviate(dropped, 20)}"
        if dropped or not own
        else f"its own {own.name}"
    )
    return (
        f"--activation {taken.name} drops {what}. If the model's experts follow that, the "
        "output is wrong and no check will show it."
    )
