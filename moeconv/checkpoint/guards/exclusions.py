"""Unquantized layers of experts under a format whose config has no way to leave them out."""

from moeconv.checkpoint.dialects import DIALECTS
from moeconv.checkpoint.experts.names import split_layer
from moeconv.checkpoint.guards.crosscheck import sections_in_force
from moeconv.checkpoint.model import Model
from moeconv.errors import abbreviate

_NO_LIST = {name for dialect in DIALECTS.values() for name in dialect.exclusions.ignored_under}


def unexcluded_experts(model: Model) -> str | None:
    """What is wrong and how to fix it, if there are such layers."""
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
