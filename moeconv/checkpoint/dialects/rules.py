"""How a dialect says which values of a config key are harmless.

Harmless means that an expert is still its codes times its scales, applied to the layer's input as
it is. Keys that only state sizes take any value, since the tensors decide those. A null or empty
value is harmless under any key, and a list is harmless if each of its items is.

A key's rule is one of:
- a tuple of its harmless values, in lower case;
- a function that tests its value;
- a dict with the rules of its own keys;
- `ByModule`, or `FORMAT_NAME`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

FORMAT_NAME = object()  # any dialect's name for a format


@dataclass(frozen=True)
class ByModule:
    """An object whose keys name modules, or groups of them."""

    each: dict[str, Any]


def any_value(keys: str) -> dict[str, Any]:
    """Rules for these space-separated keys."""
    return dict.fromkeys(keys.split(), _always)


def object_with(key: str, *values: str) -> Callable[[Any], bool]:
    """An object is harmless if this key has one of these values, whatever else it holds."""
    return lambda value: isinstance(value, dict) and value.get(key) in values


def _always(value: Any) -> bool:
    return True
