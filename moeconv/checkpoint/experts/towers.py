"""Which part of a multimodal model a tensor belongs to: the language model, or another tower."""

import re
from itertools import takewhile

# What checkpoints and engines, each in their own way, wrap a language model's layers in.
_WRAPPERS = frozenset(
    ("model", "language_model", "text_model", "llm", "thinker", "backbone", "transformer")
)
_LISTS = frozenset(("layers", "h", "blocks"))
_STACK = re.compile(r"((?:[^.]*\.)*?)(?:[0-9]+\.|experts$)")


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
    draft = any(word.startswith("mtp") for word in stack_of(name).split("."))
    return draft and tower_of(name) in ((), tower_of(prefix))
