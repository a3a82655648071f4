"""The input scales that calibration left out, and what `pad` gives those experts."""

from collections.abc import Iterable, Mapping

import numpy as np

from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.scalars import Scalars, is_usable, scalar_name
from moeconv.checkpoint.model import Model
from moeconv.convert.copies import Copy
from moeconv.errors import abbreviate
from moeconv.shards.changes import Repair

_STEP = "fill_input_scales"


def unusable_names(layer: SourceLayer, scalars: Scalars) -> list[str]:
    """Those that are missing, zero, negative, denormal or not finite, in a layer that has any."""
    names = (
        scalar_name(layer, gemm, "input_scale", *at)
        for gemm, values in scalars.input_scale.items()
        for at in np.argwhere(~is_usable(values))
    )
    return list(dict.fromkeys(names)) if layer.has("input_scale") else []


def can_fill(layer: SourceLayer, scalars: Scalars) -> bool:
    """It takes a tensor for each expert, and one usable scale in each GEMM."""
    stacked = any(group.pattern.stacked for group in layer.tensor_groups)
    return not stacked and all(is_usable(values).any() for values in scalars.input_scale.values())


def fills(model: Model, scalars: Mapping[str, Scalars]) -> dict[str, Copy]:
    """By name, each unusable scale as a copy of the largest usable one of its layer's GEMM.

    Most kernels give every expert that one, which this leaves as it is. In the others it clips
    nothing that calibration saw. Gate and up read the same input, so one of them comes first.
    """
    found = {}
    for prefix, layer in model.layers.items():
        if not can_fill(layer, scalars[prefix]):
            continue
        for gemm, values in scalars[prefix].input_scale.items():
            usable, groups = np.where(is_usable(values), values, 0), layer.find(gemm, "input_scale")
            largest = divmod(int(usable.argmax()), len(gemm.roles))
            for expert, role in np.argwhere(usable == 0).tolist():
                own = expert, int(usable[expert].argmax())
                giver, its_role = own if usable[own] else largest
                (group,) = (g for g in groups if gemm.roles[its_role] in g.pattern.roles)
                name = scalar_name(layer, gemm, "input_scale", expert, role)
                entry = group.entries[giver]._replace(name=name)
                found[name] = Copy(entry, entry.shape)
    return found


def as_repair(model: Model, filled: Mapping[str, Copy]) -> Repair:
    replaced = sum(name in model.weights.tensors for name in filled)
    cause = (
        f"{len(filled) - replaced} input scales are missing, and {replaced} unusable: "
        f"{abbreviate([*filled])}. Each now has its other half's, or else its layer's largest"
    )
    return Repair(_STEP, cause, "unknown")


def is_filled(repairs: Iterable[Repair]) -> bool:
    return any(repair.step == _STEP for repair in repairs)
