"""A checkpoint's configs. They are a cross-check: the tensors decide."""

import copy
import math
from dataclasses import dataclass
from typing import Any

from moeconv.checkpoint.store import Store
from moeconv.checkpoint.weights import find_name, read_json_bytes
from moeconv.errors import Refusal
from moeconv.jsonfile import parse_object

CONFIG = "config.json"
QUANT_CONFIG = "hf_quant_config.json"

EXPERTS_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")
HIDDEN_KEYS = ("moe_latent_size", "hidden_size")
INTERMEDIATE_KEYS = ("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")

Json = dict[str, Any]


def _lowered(value: Any) -> Json:
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}


@dataclass(frozen=True)
class Config:
    files: dict[str, Json]  # config.json, and hf_quant_config.json if there is one

    @classmethod
    def read(cls, store: Store) -> "Config":
        names = {wanted: find_name(store, wanted) for wanted in (CONFIG, QUANT_CONFIG)}
        if not names[CONFIG]:
            raise Refusal(f"{store.label} has no {CONFIG}. Put the model's beside its weights.")
        return cls({k: parse_object(read_json_bytes(store, n), n) for k, n in names.items() if n})

    @property
    def text(self) -> Json:
        """The language model's settings, which a multimodal model nests."""
        nested = self.files[CONFIG].get("text_config")
        return nested if isinstance(nested, dict) else self.files[CONFIG]

    @property
    def model_types(self) -> list[str]:
        """The whole model's type, then its language model's."""
        types = (scope.get("model_type") for scope in (self.files[CONFIG], self.text))
        return list(dict.fromkeys(t.strip().lower() for t in types if isinstance(t, str)))

    def key(self, *keys: str) -> str | None:
        """The first of these keys that is set."""
        return next((key for key in keys if self.text.get(key) is not None), None)

    def integer(self, *keys: str) -> int | None:
        value = self.number(*keys)
        if value is not None and value != int(value):
            raise self._bad(keys, "a whole number")
        return None if value is None else int(value)

    def number(self, *keys: str) -> float | None:
        value = self.text.get(self.key(*keys) or "")
        if value is not None and not (type(value) in (int, float) and 0 <= value < 2**31):
            raise self._bad(keys, "a number, from 0 to 2**31")
        return None if value is None or math.isnan(value) else float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.text.get(key)
        if value not in (None, True, False):
            raise self._bad((key,), "true or false")
        return default if value is None else bool(value)

    def word(self, *keys: str) -> str | None:
        key = self.key(*keys)
        return str(self.text[key]).strip().lower() if key else None

    def quantization(self) -> list[tuple[str, Json]]:
        """Each section that describes the quantization, with the file that it is in."""
        separate = _lowered(self.files.get(QUANT_CONFIG))
        sections = [
            (QUANT_CONFIG, separate.get("quantization", separate)),
            (CONFIG, _lowered(self.files[CONFIG]).get("quantization_config")),
            (CONFIG, _lowered(self.text).get("quantization_config")),
        ]
        return [(file, _lowered(section)) for file, section in sections if _lowered(section)]

    def with_intermediate(self, size: int) -> "Config":
        """A copy that gives the experts this intermediate size."""
        key = self.key(*INTERMEDIATE_KEYS)
        if key is None:
            raise Refusal(f"{CONFIG} does not give the experts' size. Add {INTERMEDIATE_KEYS[0]}.")
        changed = Config(copy.deepcopy(self.files))
        for name in {key, *(alias for alias in INTERMEDIATE_KEYS[:2] if self.key(alias))}:
            changed.text[name] = size
        return changed

    def _bad(self, keys: tuple[str, ...], wanted: str) -> Refusal:
        key = self.key(*keys) or ""
        return Refusal(f"{CONFIG}: {key} is {str(self.text[key])[:60]!r}; it must be {wanted}.")
