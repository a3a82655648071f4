"""A whole source checkpoint, described from its configs and headers."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from moeconv.checkpoint.activation_config import ActivationConfig, activations_by_layer
from moeconv.checkpoint.dialects.dialect import WHOLE_MATRIX_KINDS
from moeconv.checkpoint.experts.diagnosis import UnknownLayout, explained, no_experts
from moeconv.checkpoint.experts.find import by_rest, find_experts
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.names import Kind
from moeconv.checkpoint.experts.recognise import is_unquantized, recognise
from moeconv.checkpoint.experts.stacks import find_stacking, is_fused
from moeconv.checkpoint.experts.towers import LayerId
from moeconv.checkpoint.families import Family, find_family
from moeconv.checkpoint.families.family import Stacking
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.small_files import find_small_files
from moeconv.checkpoint.files.weights import Weights, read_weights
from moeconv.checkpoint.guards.crosscheck import cross_check
from moeconv.errors import Refusal, abbreviate, collecting
from moeconv.errors.problems import Problem
from moeconv.formats.dtypes import FLOATS
from moeconv.io import limits
from moeconv.io.header import Entry
from moeconv.stores.store import Store


@dataclass(frozen=True)
class Model:
    store: Store
    config: Config
    weights: Weights
    family: Family
    layers: dict[str, SourceLayer]  # those to convert, in order, by prefix
    passed_through: dict[str, str]  # the other experts, by prefix: why they are not converted
    common: list[Entry]  # every tensor that is not converted
    small_files: list[str]  # configs, tokenizer, licence; subfolders that an engine reads
    uncarried: Mapping[str, Problem]  # the files beside the weights that an output cannot have
    stacking: Stacking | None = None  # None if nothing says how a stack would be ordered
    drafts: tuple[str, ...] = ()  # those of `layers` that are a draft's; `read_model` takes none

    def without_drafts(self) -> "Model":
        """With their experts among the tensors that are not converted."""
        if not self.drafts:
            return self
        return replace(
            self,
            layers={p: layer for p, layer in self.layers.items() if p not in self.drafts},
            passed_through=self.passed_through | dict.fromkeys(self.drafts, "draft"),
            common=[*self.common, *(e for p in self.drafts for e in self.layers[p].entries())],
            drafts=(),
        )

    @cached_property
    def activations(self) -> dict[str, ActivationConfig]:
        """By prefix."""
        return activations_by_layer(self.family, self.config, self.layers)

    @property
    def left_out(self) -> list[str]:
        """Warnings about the files that an output will not have."""
        warnings = [f"Left out: {problem.cause}" for problem in self.uncarried.values()]
        if extra := self.weights.extra_files:
            warnings.append(f"Left out, as no part of the model's weights: {abbreviate(extra)}.")
        return warnings

    @property
    def small_expert_tensors(self) -> list[Entry]:
        """The converted layers' scalars and biases, which kernels take only in derived forms."""
        return self.entries(*WHOLE_MATRIX_KINDS, "bias")

    def entries(self, *kinds: Kind) -> list[Entry]:
        """The converted layers' tensors of these kinds, or all of them."""
        return [entry for layer in self.layers.values() for entry in layer.entries(*kinds)]

    def require_experts(self) -> None:
        """Refuse a model that has nothing to convert."""
        if self.layers:
            return
        if "unquantized" not in self.passed_through.values():
            raise Refusal(
                no_experts(self.store.label, self.config, self.common), code="unknown_layout"
            )
        prefix = next(p for p, reason in self.passed_through.items() if reason == "unquantized")
        found = find_experts(self.common)[0].get(prefix)
        entry = found[0] if found else self.weights.tensors[f"{prefix}.weight"]
        raise Refusal(
            f"{self.store.label} is not quantized: {entry.name} in {entry.file} is {entry.dtype}. "
            "moeconv does not quantize.",
            "Export the model to an FP4, FP8 or INT4 format first, for example with NVIDIA "
            "ModelOpt, or take a quantized release of it.",
            code="not_quantized",
        )


def read_model(store: Store, found: list[Problem] | None = None) -> Model:
    """Given `found`, what is wrong with a file or a layer goes there, and the rest is read."""
    weights = read_weights(store, found)
    config = Config.read(store)
    family = find_family(config)
    groups, others = find_experts(weights.tensors.values())
    quantized, passed_through = _sort_experts(groups, others, config)
    layers, stacking = _recognise_all(quantized, config, family, found)
    common = unconverted(groups, others, quantized)
    count = len(common) if layers else 0
    limits.require(count, limits.COMMON_TENSORS, f"{count:,} tensors would go to common/")
    with collecting(found):
        cross_check(config, layers.values())
    small_files, uncarried = find_small_files(store, weights, config)
    return Model(
        store,
        config,
        weights,
        family,
        layers,
        passed_through,
        common,
        small_files,
        uncarried,
        stacking,
    )


def unconverted(
    groups: dict[str, list[Entry]], others: list[Entry], layers: Container[str]
) -> list[Entry]:
    """Of what `find_experts` gives."""
    return [*others, *(e for prefix, own in groups.items() if prefix not in layers for e in own)]


_SHARED = re.compile(r"\.shared?_(?:experts?|mlp)\.")
# Granite's routed experts, before a quantizer gives each its own tensors.
_UNQUANTIZED_STACKS = (".input_linear.weight", ".output_linear.weight")


def _recognise_all(
    groups: dict[str, list[Entry]], config: Config, family: Family, found: list[Problem] | None
) -> tuple[dict[str, SourceLayer], Stacking | None]:
    layers: dict[str, SourceLayer] = {}
    stacking = family.stacking
    for prefix, entries in groups.items():
        tensors = by_rest(prefix, entries)
        with collecting(found):
            try:
                if not layers:
                    stacking = find_stacking(family, config, prefix, tensors)
                ordered = family.stacking or not is_fused(tensors)
                layers[prefix] = recognise(prefix, tensors, stacking if ordered else None)
            except UnknownLayout as error:
                raise explained(error, config, entries) from None
    experts = sum(layer.experts for layer in layers.values())
    limits.require(experts, limits.ALL_EXPERTS, f"There are {experts:,} experts in all")
    return layers, stacking


def _sort_experts(
    groups: dict[str, list[Entry]], others: list[Entry], config: Config
) -> tuple[dict[str, list[Entry]], dict[str, str]]:
    """The layers to convert, in order; and the other experts, with the reason."""
    passed_through = {}
    for name, dtype, shape, *_ in others:
        if match := _SHARED.search(name):
            passed_through[name[: match.end() - 1]] = "shared"
        elif name.endswith(_UNQUANTIZED_STACKS) and len(shape) == 3 and dtype in FLOATS:
            passed_through[name.removesuffix(".weight")] = "unquantized"
    for what, count in (("", len(groups)), ("shared or other ", len(passed_through))):
        limits.require(count, limits.LAYERS, f"There are {count:,} {what}expert layers")
    layers, drafts = {}, _numbered_drafts(config)
    for prefix in sorted(groups, key=_by_number):
        if _is_draft(prefix, drafts, config):
            passed_through[prefix] = "draft"
        elif is_unquantized(prefix, groups[prefix]):
            passed_through[prefix] = "unquantized"
        elif LayerId.of(prefix).is_in(config.other_towers):
            passed_through[prefix] = "other_tower"
        else:
            layers[prefix] = groups[prefix]
    return layers, {p: passed_through[p] for p in sorted(passed_through, key=_by_number)}


def _by_number(prefix: str) -> tuple[int, str]:
    return LayerId.of(prefix).number or 0, prefix


def _numbered_drafts(config: Config) -> range | None:
    """The numbers after the last layer's that multi-token-prediction layers may have."""
    count = config.integer("num_hidden_layers")
    if count is None:
        return None
    # People set the count to 0 to turn drafting off, and keep the layer.
    stated = [
        max(value, 1) if type(value) is int else 1
        for key, value in config.text.items()
        if "nextn" in key or "mtp" in key
    ]
    return range(count, count + max(stated, default=0))


def _is_draft(prefix: str, drafts: range | None, config: Config) -> bool:
    role, _, number = LayerId.of(prefix)
    if role == "draft":
        return True
    if number is None or drafts is None or number < drafts.start:
        return False
    if number not in drafts:
        raise Refusal(
            f"In {config.name}, {config.spelling('num_hidden_layers')} is {drafts.start}, but "
            f"there is a {prefix}.",
            "If it is a draft layer, count it in num_nextn_predict_layers.",
            code="bad_config",
        )
    return True
