"""Which layer a tensor belongs to: the model's or a draft's, of which tower, and its number."""

import re
from collections.abc import Collection
from itertools import takewhile
from typing import Literal, NamedTuple

from moeconv.checkpoint.experts.names import layer_number

# What checkpoints and engines, each in their own way, wrap a language model's layers in.
_WRAPPERS = frozenset(
    ("model", "language_model", "text_model", "llm", "thinker", "backbone", "transformer")
)
_LISTS = frozenset(("layers", "h", "blocks"))
_STACK = re.compile(r"((?:[^.]*\.)*?)(?:[0-9]+\.|experts$)")


class LayerId(NamedTuple):
    """What a checkpoint and an engine agree on, though their names for a layer differ."""

    role: Literal["model", "draft"]
    tower: tuple[str, ...]
    number: int | None

    @classmethod
    def of(cls, name: str, layers: int | None = None) -> "LayerId":
        """Of any name in it. A draft (MTP) is named so, or numbered after the model's `layers`."""
        number = layer_number(name)
        beyond = layers is not None and number is not None and number >= layers
        return cls("draft" if beyond or ".mtp" in f".{name}" else "model", tower_of(name), number)

    def is_in(self, towers: Collection[str]) -> bool:
        """By their first words: vision_tower and vision_model are both "vision"."""
        return any(word.partition("_")[0] in towers for word in self.tower)


def stack_of(prefix: str) -> str:
    """What the names of all layers beside these experts start with: `thinker.model.layers.`."""
    match = _STACK.match(prefix)
    return match[1] if match else prefix


def tower_of(name: str) -> tuple[str, ...]:
    """The words that tell a layer's tower, such as `talker`. The language model's have none."""
    words = takewhile(lambda word: not word.startswith("mtp"), stack_of(name).split("."))
    return tuple(word for word in words if word and word not in _WRAPPERS | _LISTS)


def is_beside(name: str, prefix: str) -> bool:
    """Whether a tensor is in the same stack of layers as these experts, or in its draft (MTP)."""
    if name.startswith(stack_of(prefix)):
        return True
    layer = LayerId.of(name)
    return layer.role == "draft" and layer.tower in ((), tower_of(prefix))
