"""What an engine meets beside the experts: an output's configs and its other tensors."""

import dataclasses
import math
from contextlib import suppress
from dataclasses import dataclass, field

from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.sizes import Sizes, with_intermediates
from moeconv.checkpoint.model import Model
from moeconv.convert.copies import Copy
from moeconv.convert.target_choice import Request
from moeconv.convert.widening import widen
from moeconv.engines.configs import quant_config
from moeconv.engines.configs.agreement import agreement
from moeconv.engines.configs.repairs import EXCLUDE_EXPERTS
from moeconv.engines.servability import unservable_reason, unsupported_padded
from moeconv.engines.serving import ENGINES
from moeconv.errors import Refusal
from moeconv.errors.problems import Problem
from moeconv.shards.changes import Repair
from moeconv.shards.manifest import Manifest


@dataclass(frozen=True)
class Served:
    config: Config
    common: list[Copy]
    unservable: str | None  # why the engine could not load it
    repairs: list[Repair] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)  # refused, whatever the backend


def as_served(model: Model, manifest: Manifest, request: Request) -> Served:
    entries, engine = model.common, ENGINES[manifest.engine]
    held = agreement(engine, model, request.engine_args)
    try:  # an engine allocates its experts by config.json, so that must give the padded size
        sizes = padded_sizes(model, manifest)
        config, common = resized(model, held.config, sizes), widen(model, entries, sizes)
    except Refusal as error:
        copies = [Copy(entry, entry.shape) for entry in entries]
        return Served(held.config, copies, str(error), held.repairs, held.problems)
    reason = held.unservable or unservable_reason(
        engine, manifest, model, config, request.engine_args, request.arch
    )
    if quant_config.is_foreign(config):
        common = [
            dataclasses.replace(c, shape=quant_config.served_shape(config, c.entry.name, c.shape))
            for c in common
        ]
    with suppress(Refusal):  # there is no name that the engine knows, as `reason` says
        config = quant_config.renamed(manifest, config, [entry.name for entry in entries])
    return Served(config, common, reason, held.repairs, held.problems)


def as_padded(model: Model, manifest: Manifest, request: Request) -> Served:
    """For `pad`, whose output keeps the source's dialect. It has no common/."""
    engine = ENGINES[request.engine]
    held = agreement(engine, model, request.engine_args)
    config = resized(model, held.config, padded_sizes(model, manifest))
    reason = (
        held.unservable
        or unservable_reason(engine, manifest, model, config, request.engine_args, request.arch)
        or unsupported_padded(engine, config)
    )
    return Served(config, [], reason, held.repairs, held.problems)


def unquantized_layers(model: Model, request: Request) -> list[str]:
    """A warning, if the config promised that more of the experts are quantized than are."""
    repairs = agreement(ENGINES[request.engine], model, request.engine_args).repairs
    return [
        f"{repair.cause}. The output's config excludes them, so they take their full size."
        for repair in repairs
        if repair.step == EXCLUDE_EXPERTS.name
    ]


def padded_sizes(model: Model, manifest: Manifest) -> dict[str, int]:
    """Each layer's intermediate size. Layers that share a setting in the config must agree."""
    padded = {p: manifest.moe_tp * spec.rank_intermediate for p, spec in manifest.layers.items()}
    pairs = {(layer.intermediate, padded[prefix]) for prefix, layer in model.layers.items()}
    if len(pairs) > len(dict(pairs)):
        sizes = Sizes(model.config)
        shared = [p for p, x in model.layers.items() if not sizes.is_by_layer(p, x.intermediate)]
        if len({padded[prefix] for prefix in shared}) > 1:
            raise Refusal(
                f"{model.config.name} has one intermediate size, but these layers are padded to "
                "different ones.",
                f"Add --align {common_alignment(manifest)}.",
                code="unservable",
            )
    return padded


def common_alignment(manifest: Manifest) -> int:
    used = [(manifest.target(prefix), spec) for prefix, spec in manifest.layers.items()]
    return math.lcm(
        *(target.alignment.intermediate(s.activation.gated) for target, s in used),
        *(target.safe_alignment for target, _ in used),
    )


def resized(model: Model, config: Config, sizes: dict[str, int]) -> Config:
    changes = {p: (layer.intermediate, sizes[p]) for p, layer in model.layers.items()}
    return with_intermediates(config, changes)
