"""A source, read as it was when an output was made of it.

What moeconv knows of models grows from release to release. So the manifest, not today's rules,
says which layers were converted and how their tensors are ordered.
"""

from collections.abc import Mapping

from moeconv.checkpoint.experts.find import by_rest, find_experts
from moeconv.checkpoint.experts.layer import SourceLayer
from moeconv.checkpoint.experts.recognise import recognise
from moeconv.checkpoint.families import find_family
from moeconv.checkpoint.families.family import Stacking
from moeconv.checkpoint.files.config import Config
from moeconv.checkpoint.files.small_files import find_small_files
from moeconv.checkpoint.files.weights import find_name, read_weights
from moeconv.checkpoint.model import Model, unconverted
from moeconv.errors import Refusal
from moeconv.formats import FORMATS
from moeconv.io.header import Entry
from moeconv.shards.compat import first_stacking
from moeconv.shards.reading import Shards
from moeconv.stores.store import Store


def shadow_name(entry: Entry) -> str:
    """In origin/, of a copy of a tensor that the source's index does not choose."""
    return f"{entry.file}:{entry.name}"


def stacking_of(output: Shards) -> Stacking:
    return output.manifest.stacking or first_stacking(output.source_config().model_types)


def read_source(store: Store, output: Shards) -> Model:
    main = output.config_name if find_name(store, output.config_name) else None
    weights, config = read_weights(store), Config.read(store, main)
    try:
        layers = source_layers(weights.tensors, output)
    except Refusal as error:
        raise Refusal(
            f"{store.label} is not the source of {output.label}: {error}", code="other_source"
        ) from None
    family, passed_through = find_family(config), output.manifest.passed_through
    small_files, uncarried = find_small_files(store, weights, config)
    return Model(
        store,
        config,
        weights,
        family,
        layers,
        passed_through,
        unconverted(*find_experts(weights.tensors.values()), layers),
        small_files,
        uncarried,
        stacking_of(output),
        tuple(output.manifest.drafts),
    )


def source_layers(tensors: Mapping[str, Entry], output: Shards) -> dict[str, SourceLayer]:
    """The layers that the manifest lists, among a checkpoint's tensors."""
    groups, _ = find_experts(tensors.values())
    layers, stacking = {}, stacking_of(output)
    for prefix, spec in output.manifest.layers.items():
        if prefix not in groups:
            raise Refusal(
                f"only one of them has quantized experts in {prefix}.", code="other_source"
            )
        layer = layers[prefix] = recognise(
            prefix, by_rest(prefix, groups[prefix]), stacking, FORMATS[spec.format]
        )
        for key, found, recorded in (
            ("experts", layer.experts, spec.experts),
            ("hidden", layer.hidden, spec.hidden),
            ("intermediate", layer.intermediate, spec.intermediate),
            ("biased", layer.has("bias"), spec.biased),
            ("gated", layer.gated, spec.activation.gated),
        ):
            if found != recorded:
                raise Refusal(f"{prefix} has {key} {found}, not {recorded}.", code="other_source")
    return layers
