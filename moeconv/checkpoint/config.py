"""A checkpoint's configs. They are a cross-check: the tensors decide."""

import copy
import reprlib
from dataclasses import dataclass
from typing import Any

from moeconv.checkpoint.weights import find_name, read_json_bytes
from moeconv.errors import Refusal
from moeconv.io import limits
from moeconv.io.jsonfile import parse_object
from moeconv.io.store import Store, leads_elsewhere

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
        raise Refusal(f"{name} is a link to an unrelated file elsewhere. If it is right, copy it.")
    return parse_object(
        data, name, most_bytes=limits.CONFIG_BYTES, most_values=limits.CONFIG_VALUES
    )


@dataclass(frozen=True)
class Config:
    files: dict[str, Json]  # config.json, and hf_quant_config.json if there is one

    @classmethod
    def read(cls, store: Store) -> "Config":
        names = {wanted: find_name(store, wanted) for wanted in (CONFIG, QUANT_CONFIG)}
        if not names[CONFIG]:
            raise Refusal(f"{store.label} has no {CONFIG}. Put the model's beside its weights.")
        return cls({wanted: _read(store, name) for wanted, name in names.items() if name})

    @property
    def text(self) -> Json:
        """The language model's settings, which a multimodal model nests."""
        scope = self.files[CONFIG]
        for key in _NESTING_KEYS:
            if scope.get(key) and isinstance(scope[key], dict):
                scope = scope[key]
        return scope

    @property
    def model_types(self) -> list[str]:
        """The whole model's type, then its language model's."""
        types = (scope.get("model_type") for scope in (self.files[CONFIG], self.text))
        return list(dict.fromkeys(_word(t) for t in types if isinstance(t, str)))

    @property
    def other_towers(self) -> set[str]:
        """The parts that have settings of their own: `talker`, given a `talker_config`."""
        scopes = (self.files[CONFIG], self.files[CONFIG].get(_NESTING_KEYS[0]))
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
        """The first of these keys that is set."""
        return next((key for key in keys if self.text.get(key) is not None), None)

    def integer(self, *keys: str) -> int | None:
        value = self.number(*keys)
        if value is not None and value != int(value):
            raise self._bad(keys, "a whole number")
        return None if value is None else int(value)

    def number(self, *keys: str) -> float | None:
        key = self.key(*keys)
        value = self.text[key] if key else None
        if isinstance(value, list) and 0 < len(value) <= limits.LAYERS:  # Hunyuan's are by layer
            value = value[0] if value.count(value[0]) == len(value) else value
        if value is not None and not (type(value) in (int, float) and 0 <= value < 2**31):
            raise self._bad(keys, "a number, from 0 to 2**31")
        return None if value is None else float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.text.get(key)
        if value not in (None, True, False):
            raise self._bad((key,), "true or false")
        return default if value is None else bool(value)

    def word(self, *keys: str) -> str | None:
        key = self.key(*keys)
        return _word(self.text[key]) if key else None

    def quantization(self) -> list[tuple[str, Json]]:
        """Each section that describes the quantization, with the file that it is in."""
        separate = _lowered(self.files.get(QUANT_CONFIG))
        sections = [
            (QUANT_CONFIG, separate.get("quantization", separate)),
            (CONFIG, _lowered(self.files[CONFIG]).get("quantization_config")),
            (CONFIG, _lowered(self.text).get("quantization_config")),
        ]
        return [(file, lowered) for file, section in sections if (lowered := _lowered(section))]

    def with_intermediate(self, size: int) -> "Config":
        """A copy that gives the experts this intermediate size."""
        key = self.key(*INTERMEDIATE_KEYS)
        if key is None:
            raise Refusal(f"{CONFIG} does not give the experts' size. Add {INTERMEDIATE_KEYS[0]}.")
        changed = Config(copy.deepcopy(self.files))
        for name in {key, *(alias for alias in INTERMEDIATE_KEYS[:-1] if self.key(alias))}:
            changed.text[name] = size
        if self.repeats_shared_size:
            changed.text[SHARED_SIZE_KEY] = size * self.shared_experts
        return changed

    def _bad(self, keys: tuple[str, ...], wanted: str) -> Refusal:
        key = self.key(*keys) or ""
        return Refusal(
            f"{CONFIG}: {key} is {reprlib.repr(self.text[key])[:60]}; it must be {wanted}."
        )
