"""A checkpoint's configs. They are a cross-check: the tensors decide."""

import dataclasses
import functools
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from moeconv.checkpoint.dialects import mistral
from moeconv.checkpoint.files.weights import find_name, is_consolidated
from moeconv.errors import Refusal
from moeconv.io import limits
from moeconv.io.jsonfile import parse_object, read_json_bytes
from moeconv.stores.store import Store, leads_elsewhere

CONFIG = "config.json"
QUANT_CONFIG = "hf_quant_config.json"

# Each in order of precedence.
EXPERTS_KEYS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
HIDDEN_KEYS = ("moe_latent_size", "routed_expert_hidden_size", "hidden_size")
INTERMEDIATE_KEYS = (
    "moe_intermediate_size",
    "expert_intermediate_size",
    "expert_ffn_hidden_size",
    "intermediate_size",
)
SHARED_SIZE_KEY = "shared_intermediate_size"
_NESTING_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")

Json = dict[str, Any]


def _lowered(value: Any) -> Json:
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}


def _word(value: Any) -> str:
    return (value if isinstance(value, str) else reprlib.repr(value))[:100].strip().lower()


def _read(store: Store, name: str) -> Json:
    data = read_json_bytes(store, name)
    if leads_elsewhere(store, name):
        raise Refusal(
            f"{name} is a link to an unrelated file elsewhere.",
            "If it is right, copy it.",
            code="unsafe_path",
        )
    return parse_object(
        data, name, most_bytes=limits.CONFIG_BYTES, most_values=limits.CONFIG_VALUES
    )


@dataclass(frozen=True)
class Config:
    files: dict[str, Json]  # config.json or params.json, and hf_quant_config.json if there is one
    # These two make it a view. They bear on `key`, `value` and the typed readers, not on `text`.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for omitted keys
    layer: int | None = None  # whose entry to take of a setting that is given by layer

    @classmethod
    def read(cls, store: Store, main: str | None = None) -> "Config":
        """`main` is the file to read; by default, the one that goes with the weights."""
        if main is None:
            native = find_name(store, mistral.PARAMS) and is_consolidated(store)
            main = mistral.PARAMS if native else CONFIG
        names = {wanted: find_name(store, wanted) for wanted in (main, QUANT_CONFIG)}
        if not names[main]:
            absent = f"{CONFIG} or {mistral.PARAMS}" if is_consolidated(store) else main
            raise Refusal(
                f"{store.label} has no {absent}.",
                "Put the model's beside its weights.",
                code="bad_config",
            )
        return cls({wanted: _read(store, name) for wanted, name in names.items() if name})

    @property
    def name(self) -> str:
        """Of the main file."""
        return mistral.PARAMS if mistral.PARAMS in self.files else CONFIG

    @property
    def weights_stem(self) -> str:
        """What an engine expects the names of the weight files to start with."""
        return "model" if self.name == CONFIG else mistral.STEM

    @cached_property
    def root(self) -> Json:
        """The main file, with its settings under transformers' names."""
        return (
            self.files[CONFIG] if self.name == CONFIG else mistral.as_config(self.files[self.name])
        )

    @property
    def text(self) -> Json:
        """The language model's settings, which a multimodal model nests."""
        scope = self.root
        for key in _NESTING_KEYS:
            if scope.get(key) and isinstance(scope[key], dict):
                scope = scope[key]
        return scope

    @property
    def model_types(self) -> list[str]:
        """The whole model's type, then its language model's."""
        types = (scope.get("model_type") for scope in (self.root, self.text))
        return list(dict.fromkeys(_word(t) for t in types if isinstance(t, str)))

    def at(self, layer: int | None) -> "Config":
        view = dataclasses.replace(self, layer=layer)
        vars(view)["root"] = self.root
        return view

    @property
    def other_towers(self) -> set[str]:
        """The parts that have settings of their own: `talker`, given a `talker_config`."""
        scopes = (self.root, self.root.get(_NESTING_KEYS[0]))
        keys = (key for scope in scopes for key, value in _lowered(scope).items() if value)
        own = (key for key in keys if key.endswith("_config") and key not in _NESTING_KEYS)
        return {key.removesuffix("_config") for key in own}

    @property
    def shared_experts(self) -> int:
        return self.integer("n_shared_experts", "num_shared_experts") or 1

    @property
    def repeats_shared_size(self) -> bool:
        """Whether the shared expert's size is stated twice, so that both must change together.

        transformers sizes MiniMax-M3's by its own key, and the engines by the routed experts'.
        Granite has that key alone, and its shared MLP is sized by nothing else.
        """
        return (
            self.key(*INTERMEDIATE_KEYS) == "intermediate_size"
            and self.key("n_shared_experts", "dense_intermediate_size") is not None
            and self.integer(SHARED_SIZE_KEY)
            == self.shared_experts * (self.integer("intermediate_size") or 0)
        )

    def key(self, *keys: str) -> str | None:
        """The first of these keys that is set; or, if all are omitted, that has a default."""
        own, text = self._overrides(), self.text
        if any(key in own or key in text for key in keys):
            return next((key for key in keys if own.get(key, text.get(key)) is not None), None)
        return next((key for key in keys if key in self.defaults), None)

    def value(self, *keys: str) -> Any:
        if (key := self.key(*keys)) is None:
            return None
        holder, place = self._place(key)
        return holder[place] if isinstance(holder, list) or key in holder else self.defaults[key]

    def is_by_layer(self, key: str) -> bool:
        return self._place(key)[0] is not self.text

    def put(self, key: str, value: Any) -> None:
        """Change `files`, at the place from which `value` reads this key."""
        holder, place = self._place(key)
        holder[place] = value
        if self.name != CONFIG and holder is self.text:  # which is only a translation
            *owners, own = mistral.PLACES.get(key, (key,))
            functools.reduce(dict.__getitem__, owners, self.files[self.name])[own] = value

    def _overrides(self) -> Json:
        """What transformers' `per_layer_config` gives this layer. Its keys have leading zeros."""
        blocks = self.text.get("block_configs")  # as Nemotron's pruned models have it
        if self.layer is not None and isinstance(blocks, list) and self.layer < len(blocks):
            return blocks[self.layer] if isinstance(blocks[self.layer], dict) else {}
        by_layer = self.text.get("per_layer_config")
        if self.layer is None or not isinstance(by_layer, dict):
            return {}
        found = (by_layer.get(f"{self.layer:0{width}}") for width in (1, 2, 3, 4))
        return next((own for own in found if isinstance(own, dict)), {})

    def _place(self, key: str) -> tuple[Any, Any]:
        if key in (own := self._overrides()):
            return own, key
        value, count = self.text.get(key), self.text.get("num_hidden_layers")
        # A shorter list counts something else: the MoE layers alone, or Ernie's two modalities.
        whole = isinstance(value, list) and type(count) is int and count <= len(value)
        if whole and self.layer is not None and self.layer < len(self.text[key]):
            return value, self.layer
        return self.text, key

    def integer(self, *keys: str) -> int | None:
        value = self.number(*keys)
        if value is not None and value != int(value):
            raise self._bad(keys, "a whole number")
        return None if value is None else int(value)

    def number(self, *keys: str) -> float | None:
        value = self.value(*keys)
        if isinstance(value, list) and 0 < len(value) <= limits.LAYERS:
            value = value[0] if value.count(value[0]) == len(value) else value
        if isinstance(value, list) and self.layer is None and keys[-1] in INTERMEDIATE_KEYS:
            return None  # the model has no one size: sizes.py reads each layer's
        if value is not None and not (type(value) in (int, float) and 0 <= value < 2**31):
            raise self._bad(keys, "a number, from 0 to 2**31")
        return None if value is None else float(value)

    def flag(self, *keys: str, default: bool) -> bool:
        value = self.value(*keys)
        if value not in (None, True, False):
            raise self._bad(keys, "true or false")
        return default if value is None else bool(value)

    def word(self, *keys: str) -> str | None:
        value = self.value(*keys)
        return None if value is None else _word(value)

    def quantization(self) -> list[tuple[str, Json]]:
        """Each section that describes the quantization, with the file that it is in."""
        separate = _lowered(self.files.get(QUANT_CONFIG))
        sections = [
            (QUANT_CONFIG, separate.get("quantization", separate)),
            (self.name, _lowered(self.root).get("quantization_config")),
            (self.name, _lowered(self.text).get("quantization_config")),
        ]
        return [(file, lowered) for file, section in sections if (lowered := _lowered(section))]

    def _bad(self, keys: tuple[str, ...], wanted: str) -> Refusal:
        shown = reprlib.repr(self.value(*keys))[:60]
        return Refusal(
            f"{self.name}: {self.spelling(self.key(*keys) or '')} is {shown}; it must be {wanted}.",
            code="bad_config",
        )

    def spelling(self, key: str) -> str:
        """A key of `text` as its file has it."""
        return key if self.name == CONFIG else ".".join(mistral.PLACES.get(key, (key,)))
