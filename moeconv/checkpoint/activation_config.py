"""The experts' activation as a config gives it, which may differ from layer to layer."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from moeconv.checkpoint.experts.names import layer_number
from moeconv.checkpoint.families.family import ACTIVATION_SETTINGS, Family
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.guards.activation_settings import unfollowed
from moeconv.checkpoint.guards.settings import Setting
from moeconv.experts import Activation


@dataclass(frozen=True, eq=False)
class ActivationConfig:
    """One for all the layers that have the same settings."""

    config: Config  # as the first of them sees it
    activation: Activation | None  # None if the config names none that moeconv can compute
    _unfollowed: dict[Activation | None, list[Setting]] = field(default_factory=dict)

    def unfollowed(self, taken: Activation | None) -> list[Setting]:
        """Remembered, as `plan` asks for every layer, backend and size."""
        if taken not in self._unfollowed:
            self._unfollowed[taken] = unfollowed(self.config, taken)
        return self._unfollowed[taken]


def activations_by_layer(
    family: Family, config: Config, prefixes: Iterable[str]
) -> dict[str, ActivationConfig]:
    distinct: dict[str, ActivationConfig] = {}
    found, config = {}, family.view(config)
    for prefix in prefixes:
        view = config.at(layer_number(prefix))
        activation = family.activation(view)
        settings = repr((activation, *map(view.value, ACTIVATION_SETTINGS)))
        found[prefix] = distinct.setdefault(settings, ActivationConfig(view, activation))
    return found
