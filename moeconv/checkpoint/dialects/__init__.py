"""How each producer names tensors and config settings. One file a dialect.

Published checkpoints mix dialects, so none is picked for a checkpoint: the reader uses the union
of their tables. Two dialects may share a suffix only if they mean the same by it.
"""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

from moeconv.checkpoint.dialects.dialect import Dialect, Suffix

_FILES = (
    "modelopt",
    "compressed_tensors",
    "minimax",
    "deepseek",
    "openai",
    "quark",
    "autoround",
    "mistral",
)
DIALECTS: dict[str, Dialect] = {
    name: import_module(f"{__name__}.{name}").DIALECT for name in _FILES
}


def union(tables: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Under a key that recurs, tuples and tables are joined. Any other values must be equal."""
    joined: dict[str, Any] = {}
    for table in tables:
        for key, value in table.items():
            earlier = joined.setdefault(key, value)
            if isinstance(earlier, tuple) and isinstance(value, tuple):
                joined[key] = tuple(dict.fromkeys(earlier + value))
            elif isinstance(earlier, dict) and isinstance(value, dict):
                joined[key] = union((earlier, value))
            elif earlier != value:
                raise ValueError(f"Two dialects disagree on {key!r}: {earlier} and {value}.")
    return joined


_ALL = DIALECTS.values()

SUFFIXES: dict[str, Suffix] = union(d.suffixes for d in _ALL)
FORMAT_NAMES: dict[str, tuple[str, ...]] = union(d.format_names for d in _ALL)
EXPERT_FORMAT_KEYS = tuple(key for d in _ALL for key in d.expert_format_keys)
# The first of these that is set gives the experts' format.
FORMAT_KEYS = (*EXPERT_FORMAT_KEYS, *(key for d in _ALL for key in d.format_keys), "quant_method")
SETTINGS = union(d.rules for d in _ALL)
