"""A config as one engine reads it: the section that counts, and which modules that leaves out."""

import functools
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeVar

from moeconv.checkpoint.dialects import autoround, modelopt, openai
from moeconv.checkpoint.experts.names import split_layer
from moeconv.checkpoint.experts.towers import LayerId, tower_of
from moeconv.checkpoint.files.config import CONFIG, QUANT_CONFIG, Config, Json
from moeconv.checkpoint.guards.settings import as_list, as_object, scopes
from moeconv.checkpoint.module_lists import ModuleList, Rule
from moeconv.checkpoint.modules import Module
from moeconv.engines.configs.facts import ModelTypes
from moeconv.engines.engine import Engine

T = TypeVar("T")
Place = tuple[str, ...]  # a file, and the keys that lead to an object in it

SECTION = "quantization_config"
MODELOPT, AUTO_ROUND = modelopt.DIALECT.methods[0], autoround.DIALECT.methods[0]

# The linears that a model's code builds by the config, in any family.
_LINEARS = re.compile(
    r"""[0-9](\.(self_attn(\.indexer)?|attention|attn|linear_attn|mixer|mlp|feed_forward|ffn|moe
                |block_sparse_moe))?
        (\.shared?_(experts?|mlp))?
        \.((q|k|v|o|qkv|q_a|q_b|kv_b|fused_qkv_a|gate|up|down|gate_up|in|out|fc[12]_latent)_proj
           |kv_a_proj_with_mqa|in_proj_(qkvz|ba)|query_key_value|dense|w2|wq_b|wo_b|fused_wqa_wkv)$
    """,
    re.VERBOSE,
)
_HEAD = re.compile(r"(language_model\.|thinker\.)?lm_head")
# The engines translate a list's names between these, as they do the tensors'.
_ROOTS = ("model.", "language_model.model.", "model.language_model.", "")


def edited(config: Config, place: Place, changes: Json) -> Config:
    """A copy in which the object at that place has these values. None takes a key out."""

    def edit(scope: Json, keys: Place) -> Json:
        if keys:
            return scope | {keys[0]: edit(scope[keys[0]], keys[1:])}
        return {k: v for k, v in (scope | changes).items() if changes.get(k, True) is not None}

    return Config(edit(config.files, place))


def text_place(config: Config) -> Place:
    return CONFIG, *scopes(config)[-1][0].split(".")[:-1]


def is_head(name: str) -> bool:
    return bool(_HEAD.fullmatch(name))


class Reading:
    def __init__(self, engine: Engine, config: Config) -> None:
        self.engine, self.facts, self.config = engine, engine.configs, config
        self._types = config.model_types or [""]
        # An engine picks the model's code by this. A config without it is only a fragment.
        self.names_model = bool(config.root.get("architectures"))
        self.place = self._find_section()
        self.section: Json = self._at(self.place) if self.place else {}
        self.file = self.place[0] if self.place else config.name
        self.algorithm = str(self.section.get("quant_algo") or "").lower()
        self.method = self._method()
        self.exclusion = self.facts.exclusions.get(self.method)

    def is_a(self, types: ModelTypes) -> bool:
        return any(name.startswith(types) for name in self._types)

    def with_settings(self, **changes: Any) -> Config:
        return edited(self.config, self.place, changes)

    def follows_config(self, module: Module) -> bool:
        """Whether the model's code is known to let the config say if this module is quantized."""
        name = module.name
        if module.experts:
            return not tower_of(name)
        if any(re.search(pattern, name) for pattern in self._own(self.facts.spares)):
            return False
        if is_head(name) or (not tower_of(name) and _LINEARS.search(name)):
            return True
        more = self._own(self.facts.also_quantizes) if self.names_model else []
        return any(re.search(pattern, name) for pattern in more)

    def own_name(self, name: str) -> str:
        """The engine's name for a module."""
        for renames in self._own(self.facts.renames):
            for old, new in renames.items():
                name = name.replace(old, new)
        return name

    def spellings(self, name: str) -> list[str]:
        """Every name by which a config could mean this module."""
        names = [name, self.own_name(name)]
        return list(dict.fromkeys(other for each in names for other in _rerooted(each)))

    @cached_property
    def list_key(self) -> str:
        """The one list that the engine reads, or would."""
        assert self.exclusion
        if self.file == QUANT_CONFIG and len(self.place) > 1:
            return "exclude_modules"
        keys = self.exclusion.keys
        filled = (key for key in keys if self.section.get(key))
        return next(filled, next((key for key in keys if key in self.section), keys[0]))

    @cached_property
    def excluded(self) -> ModuleList:
        listed = self.section.get(self.list_key)
        if self.method != AUTO_ROUND:
            return ModuleList(as_list(listed))
        wide = [k for k, own in as_object(listed).items() if as_object(own).get("bits") in (16, 32)]
        return ModuleList(
            f"re:.*{key.removeprefix('.*')}" if re.search(r"[*+?^$(\[\\]", key) else key
            for key in wide
        )

    def leaves_out(self, module: Module) -> bool:
        """Whether the list excludes all of this module, by any name that the engine may map."""
        whole, each = self._rules(module)
        own = self.own_name(module.name)
        names = _rerooted(own) if module.experts else self.spellings(module.name)
        if self.excluded.find(names, whole):
            return True
        return all(self.excluded.find(self.spellings(piece), each) for piece in module.pieces)

    def entry_against(self, module: Module) -> str | None:
        """An entry that excludes any of this module, under the checkpoint's own names."""
        whole, each = self._rules(module)
        return self.excluded.find([module.name], whole) or self.excluded.find(module.pieces, each)

    def _rules(self, module: Module) -> tuple[tuple[Rule, ...], tuple[Rule, ...]]:
        """For the module's name, and for its pieces'."""
        assert self.exclusion
        more: tuple[Rule, ...] = ("suffix",) if self.is_a(self.facts.by_suffix) else ()
        if module.experts and self.exclusion.experts:
            return self.exclusion.experts + more, ()
        return () if module.experts else self.exclusion.linear + more, self.exclusion.piece + more

    def _own(self, table: Mapping[ModelTypes, T]) -> list[T]:
        return [value for types, value in table.items() if self.is_a(types)]

    def _at(self, place: Place) -> Json:
        return functools.reduce(lambda at, key: as_object(at.get(key)), place, self.config.files)

    def _find_section(self) -> Place:
        """Empty if there is none, or in Mistral's format, whose names the engines translate."""
        if self.config.name != CONFIG:
            return ()
        places = [(CONFIG, SECTION), (QUANT_CONFIG, "quantization"), (QUANT_CONFIG,)]
        places.append((*text_place(self.config), SECTION))
        first = self._at(places[0])
        mixed = str(first.get("quant_algo")).upper() == "MIXED_PRECISION"
        mixed = mixed and str(first.get("quant_method")).startswith(MODELOPT)
        if mixed and "quantized_layers" not in first and QUANT_CONFIG in self.config.files:
            del places[0]  # older exports list the layers only in their own file
        return next(filter(self._at, places), ())

    def _method(self) -> str:
        method = str(self.section.get("quant_method") or "").lower().replace("d_t", "d-t")
        if self.algorithm and (not method or method.startswith(MODELOPT)):
            own = f"{MODELOPT}_{self.algorithm}"
            return own if own in self.facts.exclusions else MODELOPT
        if self.is_a(self.facts.only_experts.get(str(self.section.get("format")), ())):
            return openai.DIALECT.methods[0]
        return method


def _rerooted(name: str) -> list[str]:
    if is_head(name):
        return [name, "lm_head", "language_model.lm_head"]
    role, tower, _ = LayerId.of(name)
    if role == "model" and not tower and (parts := split_layer(name)):
        return [name, *(f"{root}layers.{parts[1]}{parts[2]}" for root in _ROOTS)]
    return [name, name.removeprefix("model.")]
