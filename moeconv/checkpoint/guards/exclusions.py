"""Unquantized layers of experts that the config calls quantized. An engine believes the config.

The lists of modules are matched as vLLM 0.35 matches them, which differs between dialects.
"""

import re
from fnmatch import fnmatchcase

from moeconv.checkpoint.config import QUANT_CONFIG, Json
from moeconv.checkpoint.dialects import DIALECTS
from moeconv.checkpoint.guards.crosscheck import sections_in_force
from moeconv.checkpoint.guards.settings import as_list, as_object
from moeconv.checkpoint.model import Model
from moeconv.checkpoint.names import split_layer
from moeconv.errors import abbreviate

_LISTS = {key for dialect in DIALECTS.values() for key in dialect.exclusions.keys}
_NO_LIST = {name for dialect in DIALECTS.values() for name in dialect.exclusions.ignored_under}
_BY_MATRIX = {name for d in DIALECTS.values() if d.exclusions.by_matrix for name in d.methods}
_CLASSES = ("Linear", "FusedMoE", "RoutedExperts")


def unexcluded_experts(model: Model) -> str | None:
    """What is wrong and how to fix it, if there are such layers."""
    sections = sections_in_force(model.config)
    # Draft layers and a second model, such as a talker, are not loaded by the serve command.
    roots = {parts[0] for parts in map(split_layer, model.layers) if parts}
    plain = [
        prefix
        for prefix, why in model.passed_through.items()
        if why == "unquantized" and prefix.endswith(".experts") and prefix.startswith((*roots,))
    ]
    if not sections or not plain:
        return None
    file, section = min(
        sections, key=lambda found: found[0] == QUANT_CONFIG
    )  # as the engines prefer
    scheme = str(section.get("quant_algo") or section.get("quant_method"))
    if scheme.lower() in _NO_LIST:
        return (
            f"{abbreviate(plain, 2)} is not quantized, but under {file}'s {scheme} an engine takes "
            "every MoE layer to be, whatever is listed. Export the model with all of them "
            "quantized."
        )
    by_matrix = str(section.get("quant_method")).lower() in _BY_MATRIX
    wrong = [
        prefix
        for prefix in plain
        if (_targets_matrices(section, model, prefix) if by_matrix else _covers(section, prefix))
    ]
    if not wrong:
        return None
    entry = rf"re:{wrong[0]}[.].*" if by_matrix else wrong[0]
    return (
        f"{file} calls {abbreviate(wrong, 2)} quantized, but the tensors are not, so an engine "
        f'would fail to load them. Add "{entry}"{" and the like" if wrong[1:] else ""} to its '
        f"{_list_key(section, file)} list."
    )


def _list_key(section: Json, file: str) -> str:
    """The one list that the engine reads."""
    if section.get("quant_algo"):
        return "exclude_modules" if file == QUANT_CONFIG else "ignore"
    if "global_quant_config" in section:
        return "exclude"
    if "config_groups" in section:
        return "ignore"
    return "ignored_layers" if section.get("ignored_layers") else "modules_to_not_convert"


def _excluded(section: Json) -> list[str]:
    return [entry for key in _LISTS for entry in as_list(section.get(key)) if type(entry) is str]


def _aliases(name: str) -> set[str]:
    """A multimodal model's lists may name its layers as the language model alone would."""
    parts = split_layer(name)
    return {name, f"model.layers.{parts[1]}{parts[2]}"} if parts else {name}


def _covers(section: Json, prefix: str) -> bool:
    """Whether a config that names whole layers quantizes this one."""
    names = _aliases(prefix)

    def is_within(entry: str) -> bool:
        return any(name in entry for name in names)

    def is_around(entry: str) -> bool:
        return any(entry in name or fnmatchcase(name, entry) for name in names)

    if "quantized_layers" in section and not any(
        map(is_within, as_object(section["quantized_layers"]))
    ):
        return False
    kept = _excluded(section) + [  # AutoRound gives a module's own width
        module.replace("\\", "")
        for module, own in as_object(section.get("extra_config")).items()
        if as_object(own).get("bits") in (16, 32)
    ]
    has_globs = any(key in section for key in ("quant_algo", "global_quant_config", "extra_config"))
    return not any(is_within(entry) or (has_globs and is_around(entry)) for entry in kept)


def _targets_matrices(section: Json, model: Model, prefix: str) -> bool:
    """Whether compressed-tensors quantizes a layer. It goes by the first expert's matrices."""
    stored = ("w1", "w2", "w3") if f"{prefix}.0.w2.weight" in model.weights.tensors else ()
    groups = as_object(section.get("config_groups")).values()
    targets = [str(t) for group in groups for t in as_list(as_object(group).get("targets"))]
    ignored = _excluded(section)

    def is_named(entries: list[str], matrix: str) -> bool:
        return any(_matches(e, name) for name in _aliases(f"{prefix}.0.{matrix}") for e in entries)

    return any(
        (any(t in _CLASSES for t in targets) or is_named(targets, matrix))
        and not is_named(ignored, matrix)
        for matrix in stored or ("gate_proj", "up_proj", "down_proj")
        if matrix != "gate_proj" or next(iter(model.layers.values())).gated
    )


def _matches(entry: str, name: str) -> bool:
    if not entry.startswith("re:"):
        return entry == name
    # An untrusted pattern is not run if it could backtrack for ever. Exporters write none such.
    repeats, choices = sum(map(entry.count, "*+{")), sum(map(entry.count, "(?"))
    if repeats > 5 or choices > 10 or re.search(r"\)[*+{]", entry):
        return False
    try:
        return bool(re.match(entry[3:], name))
    except (re.error, OverflowError):
        return False
