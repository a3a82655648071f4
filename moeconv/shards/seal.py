"""The manifest's seal: a digest of each of its keys, which shows an edit made by hand.

It guards against accidents, not against a forger, who can compute it too.
"""

import json
from typing import Any

import xxhash

SEAL = "seal"


def _keys(names: str, **nested: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split()) | nested


# What each digest covers; "*" stands for any name. Never change an entry: every release must get
# the same digest. A key that is added later needs a top-level entry of its own, or goes unsealed.
_SEALED = _keys(
    "backend arch engine tp dp moe_tp moe_ep activation_override passed_through widened "
    "unservable warnings",
    source=_keys("id commit fingerprint model_type"),
    layers={
        "*": _keys(
            "format experts hidden padded_hidden intermediate rank_intermediate biased "
            "layout_version",
            activation=_keys("name alpha beta limit"),
            routing=_keys(
                "method top_k renormalize groups top_groups scale weight_on_input bias expert_scale"
            ),
        )
    },
    input_scales={"*": _keys("a1 a2")},
    lossy=_keys("layer step relative_error"),
    changes=_keys("layer rank step lossy parts experts squared_error squared_norm"),
    verification=_keys("method scope ranks gpu libraries"),
    files={"*": _keys("bytes xxh3_128")},
    stacking=_keys("interleaved transposed"),
)

# An edit of one of these fails `verify`, but cannot make a reader misread the tensors.
RECORDS = ("source", "lossy", "changes", "unservable", "verification", "files", "warnings")


def seal(document: dict[str, Any]) -> dict[str, str]:
    return {
        key: xxhash.xxh3_64_hexdigest(
            json.dumps(_covered(document[key], covered), sort_keys=True).encode()
        )
        for key, covered in _SEALED.items()
    }


def is_sealed(key: str) -> bool:
    return key in _SEALED


def _covered(value: Any, keys: dict[str, Any] | None) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)  # tools disagree on whether to write 1.0 or 1
    if keys is None or value is None:
        return value
    if isinstance(value, list):
        return [_covered(item, keys) for item in value]
    if "*" in keys:
        return {name: _covered(item, keys["*"]) for name, item in value.items()}
    return {key: _covered(with_placeholders(value)[key], below) for key, below in keys.items()}


def with_placeholders(value: dict[str, Any]) -> dict[str, Any]:
    """An unknown routing as the first release wrote it, and as it reads one without these keys."""
    if value.get("method") != "unknown":
        return value
    usual = {"renormalize": False, "groups": 1, "top_groups": 1, "scale": 1.0}
    return value | usual | {"weight_on_input": False}
