"""A layer that lacks a module which a like layer has, and has nothing in its place."""

import re
from collections import defaultdict
from collections.abc import Iterator

from moeconv.checkpoint.experts.names import split_layer
from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.model import Model

_WEIGHT = re.compile(r"(.+)\.(?:weight|weight_packed|qweight)")
_SCALE = re.compile(r"scale|zero_point|weight_shape|g_idx")  # the format decides on these
# Hybrid models vary their layers in many ways, so only what no layer does without is asked for.
_ALWAYS = re.compile(
    r"\.(?:(?:input|post_attention)_layernorm|(?:attn|attention|ffn)_norm|norm"
    r"|\w*(?:attn|attention|mixer|mamba)\."
    r"(?:(?:q|q_[ab]|kv_b|qkv|o|in|out)_proj|kv_a_proj_with_mqa|wq(?:_[ab])?|wo(?:_[ab])?"
    r"|q_norm|sinks|[qo]_proj\.bias)"
    r"|(?:mlp|feed_forward)\.(?:gate|up|down)_proj)"
)
_KEYS_AND_VALUES = re.compile(
    r"\.\w*(?:attn|attention|mixer)\.(?:[kv]_proj(?:\.bias)?|w[kv]|k_norm)"
)
_SHARES_THEM = re.compile("k_eq_v|kv_shar|share[d]?_kv")
_BESIDE_EXPERTS = re.compile(
    r".*\.(?:shared?_experts?\.(?:\w+_proj|w[123])|gate|router(?:\.bias)?|e_score_correction_bias)"
)
_ATTENTION = re.compile(r"\.\w*(?:attn|attention)\.")
_FEED_FORWARD = re.compile(r"\.\w*(?:mlp|moe|ffn|feed_forward|experts)(?:\.|$)")
_EXPERTS = ".experts"
_SHARED_EXPERT_KEYS = ("n_shared_experts", "shared_expert_intermediate_size")


def lost_modules(model: Model) -> Iterator[str]:
    kinds: dict[frozenset[str], str] = {}
    for layer, modules in _modules_by_layer(model).items():
        kinds.setdefault(frozenset(modules), layer)
    shared = any(_SHARES_THEM.search(key) and value for key, value in model.config.text.items())
    own_keys = model.family is not UNKNOWN and not shared
    yield from _lost_everywhere(model, frozenset().union(*kinds))
    for held, layer in kinds.items():
        lacking = sorted(
            {
                module
                for other in kinds
                if any("norm" in module for module in other)
                for module in _beyond(held, other)
            }
        )
        lost = [
            module
            for module in lacking
            if _ALWAYS.fullmatch(module)
            or (own_keys and _KEYS_AND_VALUES.fullmatch(module))
            or (_EXPERTS in held and _BESIDE_EXPERTS.fullmatch(module))
        ]
        if any(map(_ATTENTION.match, held)) and not any(map(_FEED_FORWARD.match, held)):
            lost += filter(_FEED_FORWARD.match, lacking)
        if lost:
            yield f"{layer} has no {lost[0][1:]}, as its like have"


def _lost_everywhere(model: Model, in_layers: frozenset[str]) -> Iterator[str]:
    """No layer can show these. A checkpoint with no attention is only a sample of a model."""
    if len({layer.has("bias") for layer in model.layers.values()}) > 1:
        yield "only some layers' experts have biases"
    if not any(map(_ATTENTION.match, in_layers)) or not any("norm" in m for m in in_layers):
        return
    outside = [entry.name for entry in model.common if not split_layer(entry.name)]
    if not any("norm" in name or "ln_f" in name for name in outside):
        yield "it has no final norm"
    if not any(re.search(r"\.w?gate\b|router", module) for module in in_layers):
        yield "no layer has a router"
    declared = [key for key in _SHARED_EXPERT_KEYS if model.config.text.get(key)]
    if declared and not any("share" in module for module in in_layers):
        yield f"no layer has the shared expert that {declared[0]} declares"


def _beyond(held: frozenset[str], other: frozenset[str]) -> frozenset[str]:
    """What another layer has besides, if it has all of these, or else all of their attention."""
    if other > held:
        return other - held
    own, its = (frozenset(filter(_ATTENTION.match, modules)) for modules in (held, other))
    return its - own if own and its > own else frozenset()


def _modules_by_layer(model: Model) -> dict[str, set[str]]:
    """Of the layers beside the converted experts, less the drafts."""
    roots = {parts[0] for parts in map(split_layer, model.layers) if parts}
    found: dict[str, set[str]] = defaultdict(set)
    for entry in model.common:
        if ".experts." in entry.name or not (parts := split_layer(entry.name)):
            continue
        root, number, rest = parts
        if root in roots and not _SCALE.search(rest.rpartition(".")[2]):
            found[f"{root}{number}"].add(match[1] if (match := _WEIGHT.fullmatch(rest)) else rest)
    for prefix, why in (dict.fromkeys(model.layers) | model.passed_through).items():
        if why == "shared" or not (parts := split_layer(prefix)) or parts[0] not in roots:
            continue
        found[f"{parts[0]}{parts[1]}"].add(_EXPERTS)
        if why == "draft":
            del found[f"{parts[0]}{parts[1]}"]
    return found
