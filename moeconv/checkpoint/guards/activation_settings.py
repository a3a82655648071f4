"""Settings that look like the experts' activation's, and that the one taken does not follow."""

import re
from collections.abc import Iterator
from typing import Any

from moeconv.checkpoint.families import find_family
from moeconv.checkpoint.families.family import ACTIVATION_KEYS, ACTIVATION_SETTINGS, activation_name
from moeconv.checkpoint.files.config import Config, Json
from moeconv.checkpoint.guards.settings import Setting, as_list, scopes
from moeconv.errors import Refusal, abbreviate
from moeconv.experts import Activation


def _words(pattern: str) -> re.Pattern[str]:
    """Matches any of these as a whole word of a key in snake case."""
    return re.compile(rf"(?<![a-z])(?:{'|'.join(pattern.split())})(?![a-z])")


_FUNCTION = _words("act activations? nonlinearity [a-z]*glu[a-z]* [a-z]*elu silu swish situ")
_CLAMP = _words("clamp[a-z]*")
_CONSTANT = _words("limits? clip(?:s|ping)? alphas? betas? (?:soft)?cap(?:ping)? slope bound")
_EXPERTS = _words("moe experts? mlp ffn")
# These place a key in another part of the model, or in its training.
_ELSEWHERE = _words(
    """attn attention q?kv? q rope yarn beta_fast beta_slow log_scaling index(?:er)? logits? router
    mamba ssm time_step conv kda gd[np] linear_lower_bound hc altup
    (?:layer|rms)?norm mlp_(?:alpha|beta)_factor
    vision visual vit image video audio speech mm projector pooler classifier summary
    loss aux dropout lora gradient init(?:ializer)? checkpoint(?:ing)? scheme dtype"""
)


def unfollowed(config: Config, taken: Activation | None) -> list[Setting]:
    """With no activation taken, those that no choice of one would follow."""
    found, family = [], find_family(config)
    read = family.own_keys if family.own_keys and taken == family.activation(config) else ()
    for path, scope in scopes(config):
        for setting in _candidates(path, scope):
            key = setting.path.removeprefix(path)
            if scope is config.text:
                superseded = key in ACTIVATION_KEYS and key != config.key(*ACTIVATION_KEYS)
                superseded = superseded or (key in read and taken is not None)
                if key in ACTIVATION_SETTINGS:
                    setting = Setting(setting.path, config.value(key))
            else:  # a function that is named around the language model is a projector's
                superseded = isinstance(setting.value, str) and not _EXPERTS.search(_snake(key))
            if not superseded and not _is_followed(key, setting.value, taken):
                found.append(setting)
    return found


def surely_changes(setting: Setting) -> bool:
    """Whether it can hardly be anything but a constant of the experts' activation."""
    key = _snake(setting.path)
    numbers = any(type(item) in (int, float) for item in as_list(setting.value))
    pairs = ((_FUNCTION, _CONSTANT), (_FUNCTION, _CLAMP), (_EXPERTS, _CLAMP))
    return numbers and any(owner.search(key) and what.search(key) for owner, what in pairs)


def names_a_function(setting: Setting) -> bool:
    words = any(isinstance(item, str) for item in as_list(setting.value))
    return words and bool(_FUNCTION.search(_snake(setting.path)))


def require_followed(config: Config, dropped: list[Setting]) -> None:
    if any(map(surely_changes, dropped)):
        raise cannot_compute(config, sorted(dropped, key=surely_changes, reverse=True))


def cannot_compute(config: Config, settings: list[Setting]) -> Refusal:
    return Refusal(
        f"{config.name} sets {abbreviate(settings)}. No activation that moeconv computes follows "
        "that, so it cannot lay this model out for a kernel.",
        "Give --backend portable, which leaves the activation to the engine.",
        code="unknown_activation",
    )


def _snake(key: str) -> str:
    return re.sub("(?<=[a-z]{2})(?=[A-Z][a-z])", "_", key).lower()


def _candidates(path: str, scope: Json) -> Iterator[Setting]:
    for key, value in scope.items():
        words = _snake(key)
        if _ELSEWHERE.search(words) and "swiglu" not in words:
            continue
        if any(pattern.search(words) for pattern in (_FUNCTION, _CLAMP, _CONSTANT)):
            yield Setting(path + key, value)
        elif isinstance(value, dict) and _EXPERTS.search(words):
            yield from _candidates(f"{path}{key}.", value)


def _is_followed(key: str, value: Any, taken: Activation | None) -> bool:
    if isinstance(value, list | dict):  # by layer, or a function's own object
        items = value.values() if isinstance(value, dict) else value
        return all(_is_followed(key, item, taken) for item in items)
    if value is True:  # such as use_swiglu
        value = key.removeprefix("use_")
    if taken and taken.name == "situ" and key.startswith(("hidden_act", "activation_situ_")):
        return bool(value == vars(taken).get(key.removeprefix("activation_situ_"), taken.name))
    if isinstance(value, str) and value:
        name = activation_name(value.strip().lower())
        # Configs call any clamped SwiGLU `silu` too.
        return bool(name) and (
            taken is None or taken.name in (name, f"{name}_clamped", f"{name}_step")
        )
    if key in ("swiglu_alpha", "swiglu_beta", "swiglu_limit") and value is not None:
        if taken is None:
            return key != "swiglu_beta"
        constants = {"alpha": taken.alpha or 1, "beta": taken.beta or 0, "limit": taken.limit or 0}
        return bool(value == constants[key.removeprefix("swiglu_")])
    return not value
