"""What a family of models declares: the things that its tensors do not say."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from moeconv.checkpoint.files.config import Config
from moeconv.experts import Activation, Routing

ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act")
ACTIVATION_SETTINGS = (*ACTIVATION_KEYS, "swiglu_alpha", "swiglu_limit")
TOP_K_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "experts_per_token",
    "moe_top_k",
)

_PLAIN = {
    "swiglu": ("swiglu", "silu", "swish"),
    "geglu": ("geglu", "gelu"),
    "geglu_tanh": ("geglu_tanh", "gelu_tanh", "gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
    "relu2": ("relu2", "relu_squared", "squared_relu"),
}
_CLAMPED = ("swiglu_clamped", "swigluoai")
_BY_NAME = {word: Activation(name) for name, words in _PLAIN.items() for word in words}  # type: ignore[arg-type]


@dataclass(frozen=True)
class Stacking:
    """How a tensor that holds all experts, with gate and up fused, is ordered."""

    interleaved: bool = False  # gate in even rows and up in odd ones; else gate, then up
    transposed: bool = False  # [experts, in, out]


def activation_name(word: str) -> str | None:
    """moeconv's name for the function that a config means by this word."""
    return (
        "swiglu_clamped" if word in _CLAMPED else _BY_NAME[word].name if word in _BY_NAME else None
    )


def named_activation(word: str, config: Config) -> Activation | None:
    """The activation that a config or `--activation` means by this word."""
    if word in _CLAMPED:
        alpha, limit = config.number("swiglu_alpha"), config.number("swiglu_limit")
        return Activation("swiglu_clamped", alpha or 1.702, 1.0, limit or 7.0)
    return _BY_NAME.get(word)


def stated_activation(config: Config, default: str = "") -> Activation | None:
    """None if the config names no activation that moeconv can compute."""
    if unread_settings(config):
        return None
    activation = named_activation(config.word(*ACTIVATION_KEYS) or default, config)
    alpha, limit = config.number("swiglu_alpha"), config.number("swiglu_limit")
    if activation == _BY_NAME["swiglu"] and limit:  # DeepSeek-V4 clamps, but adds nothing to up
        return Activation("swiglu_clamped", alpha or 1.0, 0.0, limit)
    return activation


def unread_settings(config: Config) -> list[str]:
    """Keys that change the SwiGLU in ways that are not read, such as a limit for each layer."""
    settings = {key: value for key, value in config.text.items() if "swiglu" in key}
    for key in ("swiglu_alpha", "swiglu_limit"):  # read, unless no entry is plainly this layer's
        if type(value := config.value(key)) is not list or value == value[:1] * len(value):
            settings.pop(key, None)
    return [
        key
        for key, value in settings.items()
        if (any(value) if type(value) is list else type(value) is not bool and value)
    ]


def stepped_activation(config: Config, key: str) -> Activation | None:
    """SwiGLU, clamped after the SiLU in the layers that have a limit in the list under `key`."""
    limits, layer = config.text.get(key) or [], config.layer or 0
    plain = config.word(*ACTIVATION_KEYS) in (None, *_PLAIN["swiglu"])
    if not plain or not isinstance(limits, list):
        return None
    limit = limits[layer] if layer < len(limits) else None
    if limit is not None and not (type(limit) in (int, float) and 0 <= limit < 2**31):
        return None
    return Activation("swiglu_step", limit=float(limit)) if limit else Activation("swiglu")


def top_k(config: Config) -> int | None:
    return config.integer(*TOP_K_KEYS) or None


def unknown_routing(config: Config, block: str) -> Routing:
    stated = config.value(*TOP_K_KEYS)
    return Routing("unknown", stated if type(stated) is int and stated > 0 else None)


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    # Given the config and the name of the block that holds `.experts` and the router.
    routing: Callable[[Config, str], Routing]
    activation: Callable[[Config], Activation | None] = lambda c: stated_activation(c, "silu")
    stacking: Stacking | None = Stacking()
    either_way: bool = False  # its stacks may be transposed or not, and the shapes tell which
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of its config class
    # Keys that look like the activation's: the one that `activation` reads, then other modules'.
    own_keys: tuple[str, ...] = ()
    tied: bool = False  # whether lm_head may be the embedding, if the config does not say

    def view(self, config: Config, layer: int | None = None) -> Config:
        """What `routing` and `activation` are to be given."""
        return dataclasses.replace(config, defaults=self.defaults, layer=layer)


def usual(top_k: int, intermediate: int | None = None, **others: Any) -> dict[str, Any]:
    """A config class's defaults."""
    size = {"moe_intermediate_size": intermediate} if intermediate else {}
    return {"num_experts_per_tok": top_k, **size, **others}
