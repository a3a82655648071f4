"""Which keys of a config give the experts' sizes, and the config once they are padded."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass

from moeconv.checkpoint.experts.names import layer_number
from moeconv.checkpoint.families import UNKNOWN, find_family
from moeconv.checkpoint.files.config import (
    EXPERTS_KEYS,
    HIDDEN_KEYS,
    INTERMEDIATE_KEYS,
    SHARED_SIZE_KEY,
    Config,
)
from moeconv.errors import Refusal

_OF_EXPERTS = re.compile("moe|expert|routed")
_SHARED_SIZE = re.compile("share.*(?:size|dim)|intermediate_size.*share")
_OF_OTHERS = re.compile(
    "share|dense|mtp|nextn|draft|dspark|vis|audio|router|zero|group|top|per_tok"
)


@dataclass(frozen=True)
class Size:
    keys: tuple[str, ...]  # in order of precedence
    general: str | None  # the one of them that a model may mean for its other layers
    words: re.Pattern[str]  # of a key that is not listed

    def may_be(self, key: str) -> bool:
        if key in self.keys:
            return True
        taken = key in (*EXPERTS_KEYS, *HIDDEN_KEYS, *INTERMEDIATE_KEYS) or _OF_OTHERS.search(key)
        return bool(not taken and _OF_EXPERTS.search(key) and self.words.search(key))


EXPERTS = Size(EXPERTS_KEYS, None, re.compile("(^|_)(n|num|count|number)(_|$)|^moe_experts$"))
HIDDEN = Size(HIDDEN_KEYS, "hidden_size", re.compile("^(?!.*(inter|ff)).*(size|dim|width)"))
INTERMEDIATE = Size(
    INTERMEDIATE_KEYS, "intermediate_size", re.compile("^(?!.*latent).*(size|dim|width|d_ff)")
)


class Sizes:
    """A config's sizes, read with the help of the tensors."""

    def __init__(self, config: Config) -> None:
        self._family = find_family(config)
        self._config = self._family.view(config)
        self._unlisted = [key for key in config.text if _OF_EXPERTS.search(key)][:100]

    def at(self, prefix: str) -> Config:
        return self._config.at(layer_number(prefix))

    def keys_giving(self, size: Size, prefix: str, value: int) -> list[str]:
        """The most specific keys that have this value."""
        config = self.at(prefix)
        usual = config.key(*size.keys)
        if self._family is not UNKNOWN:  # whose keys are all listed, and have defaults
            others = [k for k in size.keys if usual == size.general and k in config.defaults]
        else:
            others = [key for key in self._unlisted if size.may_be(key) and key != usual]

        def gives(key: str) -> bool:
            stated = config.value(key)
            return value in stated if isinstance(stated, list) else stated == value

        specific = [key for key in others if gives(key)]
        if usual and gives(usual) and not (specific and usual == size.general):
            return [usual]
        return specific

    def is_by_layer(self, prefix: str, intermediate: int) -> bool:
        keys = self.keys_giving(INTERMEDIATE, prefix, intermediate)
        return any(map(self.at(prefix).is_by_layer, keys))

    def shared_follows(self, prefix: str) -> bool:
        """Whether an engine sizes the shared expert by the routed ones."""
        return self.at(prefix).repeats_shared_size or not _shared_keys(self._config)

    def stated(self, size: Size, prefix: str, value: int) -> int | None:
        """What an engine would take the size to be, given that the tensors have `value`."""
        config = self.at(prefix)
        if self.keys_giving(size, prefix, value):
            return value
        key = config.key(*size.keys)
        unsure = self._family is UNKNOWN and key == size.general
        return None if unsure or not key or key not in config.text else config.integer(key)


def stated_intermediate(config: Config, prefix: str, stored: int) -> int | None:
    """The size that an engine would give a layer whose tensors have `stored`; None if unknown."""
    return Sizes(config).stated(INTERMEDIATE, prefix, stored)


def with_intermediates(config: Config, sizes: Mapping[str, tuple[int, int]]) -> Config:
    """A copy in which each of these layers has a new size in place of its old one."""
    if all(old == new for old, new in sizes.values()):
        return config
    reader, changed = Sizes(config), Config(copy.deepcopy(config.files))
    for prefix, (old, new) in sizes.items():
        if old == new:
            continue
        keys, before = reader.keys_giving(INTERMEDIATE, prefix, old), reader.at(prefix)
        listed = before.value(*keys) if keys else None
        uniform = not isinstance(listed, list) or set(listed) == {old}
        if len(keys) != 1 or not uniform:
            raise Refusal(
                f"moeconv cannot tell which key of {config.name} gives the experts' intermediate "
                f"size, {old}, so it cannot write the padded one.",
                "Choose a TP size that needs no padding: `moeconv plan` lists them.",
                code="bad_config",
            )
        aliases = [key for key in INTERMEDIATE_KEYS[:-1] if config.key(key)]
        for key in {*keys, *(key for key in aliases if before.value(key) == old)}:
            value = before.value(key)
            changed.at(before.layer).put(key, [new] * len(value) if type(value) is list else new)
        if before.repeats_shared_size:
            changed.at(before.layer).put(SHARED_SIZE_KEY, new * config.shared_experts)
    return changed


def _shared_keys(config: Config) -> list[str]:
    return [key for key in config.text if _SHARED_SIZE.search(key) and config.key(key)]


def shared_size(config: Config) -> int | None:
    """The shared expert's, if one key gives that and nothing else."""
    keys = _shared_keys(config)
    if len(keys) != 1 or config.repeats_shared_size or type(config.value(*keys)) is not int:
        return None
    return config.integer(*keys)


def with_shared_size(config: Config, size: int | None) -> Config:
    if size is None or shared_size(config) in (None, size):
        return config
    changed = Config(copy.deepcopy(config.files))
    changed.put(_shared_keys(config)[0], size)
    return changed
