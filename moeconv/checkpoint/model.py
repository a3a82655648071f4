"""A whole source checkpoint, described from its configs and headers."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from moeconv import limits
from moeconv.checkpoint.config import CONFIG, Config
from moeconv.checkpoint.crosscheck import cross_check
from moeconv.checkpoint.families import Family, find_family
from moeconv.checkpoint.header import Entry
from moeconv.checkpoint.layer import SourceLayer
from moeconv.checkpoint.names import Kind, layer_number, split_prefix
from moeconv.checkpoint.recognise import is_unquantized, recognise
from moeconv.checkpoint.store import Folder, Store, is_inner_path
from moeconv.checkpoint.weights import Weights, holds_weights, read_weights
from moeconv.errors import Refusal, some

MANIFEST = "moeconv.json"

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Model:
    store: Store
    config: Config
    weights: Weights
    family: Family
    layers: dict[str, SourceLayer]  # those to convert, in order, by prefix
    passed_through: dict[str, str]  # the other experts, by prefix: why they are not converted
    small_files: list[str]  # configs, tokenizer, licence
    left_out: list[str]  # warnings about files that are neither weights nor small files

    @property
    def common(self) -> list[Entry]:
        """Every tensor that is not converted."""
        return [
            entry
            for name, entry in self.weights.tensors.items()
            if (split_prefix(name) or ("",))[0] not in self.layers
        ]

    @property
    def small_expert_tensors(self) -> list[Entry]:
        """The converted layers' scalars and biases, which kernels take only in derived forms."""
        return self.entries("global_scale", "input_scale", "bias")

    def entries(self, *kinds: Kind) -> list[Entry]:
        """The converted layers' tensors of these kinds, or all of them."""
        return [entry for layer in self.layers.values() for entry in layer.entries(*kinds)]

    def require_experts(self) -> None:
        """Refuse a model that has nothing to convert."""
        if self.layers:
            return
        if "unquantized" not in self.passed_through.values():
            raise Refusal(
                f"{self.store.label} has no routed experts: no tensor of "
                f"{some(list(self.weights.headers), 1)} "
                "is named like `<layer>.experts.<n>.up_proj.weight`. Give a quantized "
                "Mixture-of-Experts checkpoint."
            )
        prefix = next(p for p, reason in self.passed_through.items() if reason == "unquantized")
        entry = next(e for name, e in self.weights.tensors.items() if name.startswith(prefix))
        raise Refusal(
            f"{self.store.label} is not quantized: {entry.name} in {entry.file} is {entry.dtype}. "
            "moeconv does not quantize. Export the model to NVFP4, MXFP4, MXFP8 or FP8 first, "
            "for example with NVIDIA ModelOpt, or take a quantized release of it."
        )


def is_hub_id(location: Location) -> bool:
    looks_like_one = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(location), re.ASCII)
    return isinstance(location, str) and bool(looks_like_one) and not os.path.lexists(location)


def open_store(location: Location, revision: str | None = None) -> Store:
    """A folder if there is one of that name, or else a repository on the Hub."""
    if is_hub_id(location):
        from moeconv.checkpoint.hub import HubStore

        return HubStore(str(location), revision)
    path = Path(location).expanduser()
    if not path.is_dir():
        kind = {".gguf": "a GGUF file", ".bin": "a pickle file"}.get(path.suffix, "a file")
        found = f"is {kind}" if path.exists() else "does not exist"
        raise Refusal(f"{path} {found}. Give a folder of safetensors files, or a Hub id.")
    if revision:
        raise Refusal(f"--revision is for a Hub id, but {path} is a folder. Leave it out.")
    return Folder(path)


def read_model(store: Store) -> Model:
    if MANIFEST in store.names():
        raise Refusal(
            f"{store.label} is an output of moeconv, not a checkpoint. Give the source, or rebuild "
            "it with `moeconv merge`."
        )
    weights = read_weights(store)
    config = Config.read(store)
    family = find_family(config)
    layers, passed_through = _sort_experts(weights, config, family)
    for layer in layers.values():
        cross_check(config, layer)
    small_files, left_out = _small_files(store)
    if weights.strays:
        left_out.append(f"Left out, as no part of the model's weights: {some(weights.strays)}.")
    return Model(store, config, weights, family, layers, passed_through, small_files, left_out)


# Modules beside the routed experts, and routed experts under names that only BF16 models use.
_OTHER_EXPERTS = re.compile(r"(.*\.(?:(shared_experts?|shared_mlp)|(?:in|out)put_linear))\..*")


def _sort_experts(
    weights: Weights, config: Config, family: Family
) -> tuple[dict[str, SourceLayer], dict[str, str]]:
    groups: dict[str, dict[str, Entry]] = {}
    passed_through = {}
    for name, entry in weights.tensors.items():
        if parts := split_prefix(name):
            groups.setdefault(parts[0], {})[parts[1]] = entry
        elif match := _OTHER_EXPERTS.fullmatch(name):
            passed_through[match[1]] = "shared" if match[2] else "unquantized"
    if len(groups) > limits.LAYERS:
        raise Refusal(f"There are {len(groups):,} expert layers; the limit is {limits.LAYERS:,}.")
    layers = {}
    for prefix in sorted(groups, key=_by_number):
        if _is_draft(prefix, config):
            passed_through[prefix] = "draft"
        elif is_unquantized(groups[prefix]):
            passed_through[prefix] = "unquantized"
        else:
            layers[prefix] = recognise(prefix, groups[prefix], family.stacking)
    return layers, {
        prefix: passed_through[prefix] for prefix in sorted(passed_through, key=_by_number)
    }


def _by_number(prefix: str) -> tuple[int, str]:
    return layer_number(prefix) or 0, prefix


def _is_draft(prefix: str, config: Config) -> bool:
    """Multi-token-prediction layers lie under `mtp`, or are numbered on from the last layer."""
    if any(word.startswith("mtp") for word in prefix.split(".")):
        return True
    number, count = layer_number(prefix), config.integer("num_hidden_layers")
    if number is None or count is None or number < count:
        return False
    if not any("nextn" in key or "mtp" in key for key in config.text):
        raise Refusal(
            f"{CONFIG} contradicts the tensors: num_hidden_layers is {count}, but there is a "
            f"{prefix}. If that is a draft layer, add num_nextn_predict_layers."
        )
    return True


def _small_files(store: Store) -> tuple[list[str], list[str]]:
    kept, warnings = [], []
    for name in store.names():
        if name.startswith(".") or holds_weights(name):
            continue
        size = store.size(name)
        if size is None or not is_inner_path(name):
            warnings.append(f"Left out {name!a}: it is not a regular file with a plain name.")
        elif size > limits.SMALL_FILE_BYTES:
            warnings.append(f"Left out {name}: it has more than {limits.SMALL_FILE_BYTES:,} bytes.")
        elif isinstance(store, Folder) and store.leads_elsewhere(name):
            warnings.append(f"Left out {name}: it is a link to an unrelated file elsewhere.")
        else:
            kept.append(name)
    return kept, warnings
