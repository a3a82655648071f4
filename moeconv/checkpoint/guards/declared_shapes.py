"""The model that the config declares, against the tensors that pass through.

An engine builds the first and loads the second. Models vary their layers in many ways, so only
what fits none of them is a problem.
"""

import re
from collections.abc import Iterator

from moeconv.checkpoint.dialects import DIALECTS
from moeconv.checkpoint.experts.names import layer_number, split_layer
from moeconv.checkpoint.experts.towers import tower_of
from moeconv.checkpoint.families import UNKNOWN
from moeconv.checkpoint.guards.crosscheck import sections_in_force
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.modules import matrices
from moeconv.errors import abbreviate
from moeconv.errors.problems import Problem
from moeconv.io.header import Entry

_EMBEDDING = re.compile(r"(?:(?:model|language_model)\.)*embed_tokens\.weight")
_HEADS = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
_NO_LIST = {name for dialect in DIALECTS.values() for name in dialect.exclusions.ignored_under}


def shape_problems(model: Model) -> list[Problem]:
    causes = [*_odd_scales(model)]
    if model.family is not UNKNOWN:
        causes += [*_dense_layers(model), *_vocabulary(model), *_attention(model)]
    remedy = "Get the configs and the weights from one revision."
    return [Problem("module_mismatch", cause, remedy) for cause in causes[:1]]


def _number(model: Model, key: str) -> int:
    value = model.config.text.get(key)
    return value if type(value) is int else 0


def _dense_layers(model: Model) -> Iterator[str]:
    config, root = model.config, model.config.root
    classes = root.get("architectures")
    family, moe, _ = str(root.get("model_type")).partition("moe")
    # Any other class may be a plugin's.
    dense = (f"'{name}for" for name in (family.replace("_", ""), "llama"))
    if moe and any(name in str(classes).lower().replace("_", "") for name in dense):
        yield f"{config.name} gives the architectures {classes!s:.80}, which have no experts."
    listed = config.text.get("mlp_only_layers")
    for prefix in model.layers:
        if (number := layer_number(prefix)) is None:
            continue
        rules = {
            "first_k_dense_replace": number < _number(model, "first_k_dense_replace"),
            "mlp_only_layers": isinstance(listed, list) and number in listed,
            "decoder_sparse_step": (number + 1) % (_number(model, "decoder_sparse_step") or 1),
        }
        for key in filter(rules.__getitem__, rules):
            yield f"By {config.name}'s {key}, layer {number} is dense, but there is a {prefix}."


def _vocabulary(model: Model) -> Iterator[str]:
    size = _number(model, "vocab_size")
    for entry in model.common:
        if size and _EMBEDDING.fullmatch(entry.name) and entry.shape[:1] != (size,):
            yield f"vocab_size is {size}, but {entry.name} has the shape {list(entry.shape)}."


def _attention(model: Model) -> Iterator[str]:
    own = [e for e in model.common if ".self_attn." in e.name and not tower_of(e.name)]
    head = _number(model, "head_dim")
    latent = _number(model, "kv_lora_rank")  # its heads have other sizes
    for projection, key in _HEADS.items():
        found = [e for e in own if re.search(rf"\.{projection}\.weight(_packed)?$", e.name)]
        rows = _number(model, key) * head
        sizes = (rows, 2 * rows) if projection == "q_proj" else (rows,)  # with an output gate
        fits = any(entry.shape[:1] == (size,) for entry in found for size in sizes)
        if found and rows and not latent and not fits:
            yield f"{key} x head_dim is {rows}, but {found[0].name} is {list(found[0].shape)}."
    has_queries = any(".q_proj." in entry.name for entry in own)
    biased = any(entry.name.endswith(".bias") for entry in own)
    if model.config.text.get("attention_bias") is True and has_queries and not biased:
        yield "attention_bias is true, but the attention has no biases."


def _odd_scales(model: Model) -> Iterator[str]:
    """Like matrices have scales of one shape."""
    tensors, first = model.weights.tensors, dict[object, Entry]()
    for kinds in matrices(entry.name for entry in model.common).values():
        if "codes" in kinds and "scales" in kinds and (parts := split_layer(kinds["scales"])):
            codes, scales = tensors[kinds["codes"]], tensors[kinds["scales"]]
            like = first.setdefault((parts[2], codes.dtype, codes.shape, scales.dtype), scales)
            if min(like.nbytes, scales.nbytes) > 4 and like.nbytes != scales.nbytes:
                yield f"{scales.name} is {list(scales.shape)}, and {like.name} {list(like.shape)}."


def unexcluded_experts(model: Model) -> str | None:
    """Of unquantized layers, under a format whose config has no way to leave them out."""
    # Draft layers and a second model, such as a talker, are not loaded by the serve command.
    roots = {parts[0] for parts in map(split_layer, model.layers) if parts}
    plain = [
        prefix
        for prefix, why in model.passed_through.items()
        if why == "unquantized" and prefix.endswith(".experts") and prefix.startswith((*roots,))
    ]
    sections = sections_in_force(model.config)
    if not sections or not plain:
        return None
    file, section = min(sections, key=lambda found: found[0] != model.config.name)
    scheme = str(section.get("quant_algo") or section.get("quant_method"))
    if scheme.lower() not in _NO_LIST:
        return None
    return (
        f"{abbreviate(plain, 2)} is not quantized, but under {file}'s {scheme} an engine takes "
        "every MoE layer to be, whatever is listed. Export the model with all of them quantized."
    )
