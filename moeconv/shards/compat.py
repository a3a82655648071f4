"""Reading what earlier releases wrote. The tables here describe those releases: never change them.

Release 0.1 has no digest, and release 0.2 has a seal in its place: a digest for each key.
"""

import json
from collections.abc import Iterable
from typing import Any

import xxhash

from moeconv.checkpoint.families.family import Stacking
from moeconv.shards.document import DIGEST, digest, plain_number

SEAL = "seal"

_FIRST_STACKINGS = {
    "gpt_oss": Stacking(interleaved=True, transposed=True),
    **dict.fromkeys(
        ("llama4", "llama4_text", "qwen3_vl_moe", "qwen3_vl_moe_text"), Stacking(transposed=True)
    ),
}


def _keys(names: str, **nested: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split()) | nested


# What the seal covers; "*" stands for any name. Format version 1 has it, so it is still written.
SEALED = _keys(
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


def first_stacking(model_types: Iterable[str]) -> Stacking:
    """For a manifest of the first release, which did not record it."""
    return next(filter(None, map(_FIRST_STACKINGS.get, model_types)), Stacking())


def is_edited(document: dict[str, Any], known: dict[str, Any]) -> bool:
    """`known` is the document as it was understood. Other keys tell which release wrote it."""
    if document.keys() & {DIGEST, "allowed"}:
        return document.get(DIGEST) != digest(document)
    if document.keys() & {SEAL, "stacking"}:
        return not seal(known).items() <= document.get(SEAL, {}).items()
    return False


def seal(document: dict[str, Any]) -> dict[str, str]:
    return {
        key: xxhash.xxh3_64_hexdigest(
            json.dumps(_covered(document[key], covered), sort_keys=True).encode()
        )
        for key, covered in SEALED.items()
    }


def _covered(value: Any, keys: dict[str, Any] | None) -> Any:
    if isinstance(value, float):
        return plain_number(value)
    if keys is None or value is None:
        return value
    if isinstance(value, list):
        return [_covered(item, keys) for item in value]
    if "*" in keys:
        return {name: _covered(item, keys["*"]) for name, item in value.items()}
    return {key: _covered(_with_placeholders(value)[key], below) for key, below in keys.items()}


def _with_placeholders(value: dict[str, Any]) -> dict[str, Any]:
    """An unknown routing as the first release wrote it, and as it reads one without these keys."""
    if value.get("method") != "unknown":
        return value
    usual = {"renormalize": False, "groups": 1, "top_groups": 1, "scale": 1.0}
    return value | usual | {"weight_on_input": False}
