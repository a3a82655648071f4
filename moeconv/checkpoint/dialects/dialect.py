"""What a dialect declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from moeconv.checkpoint.dialects.rules import FORMAT_NAME, any_value
from moeconv.experts import Part

# "shape" is a packed matrix's [rows, columns].
Kind = Part | Literal["global_scale", "input_scale", "shape"]
WHOLE_MATRIX_KINDS = ("global_scale", "input_scale", "shape")  # no row or column axis to slice


@dataclass(frozen=True)
class Suffix:
    """What a tensor holds, told by what follows the projection in its name."""

    kind: Kind  # in a format with no blocks, "scales" is the global scale
    reciprocal: bool = False  # a scalar that divides, where others multiply
    transposable: bool = True  # False: [experts, out, in], even where the family transposes stacks
    block: int | None = None  # shaped [..., in / block, bytes of a block]


@dataclass(frozen=True)
class Example:
    """How the producer writes one format. `moeconv.testing.synthetic` imitates it."""

    section: Mapping[str, Any]  # the quantization_config
    suffixes: Mapping[Kind, str]
    model_type: str | None = None  # if this is the model's usual dialect


@dataclass(frozen=True)
class Exclusions:
    """How a config names the modules that are not quantized."""

    keys: tuple[str, ...] = ()
    ignored_under: tuple[str, ...] = ()  # format names under which the list never covers experts


@dataclass(frozen=True)
class Dialect:
    """Config values are in lower case."""

    methods: tuple[str, ...]  # its values of `quant_method`
    suffixes: Mapping[str, Suffix] = field(default_factory=dict)
    # The formats that each name can mean. With none, the name is known but not cross-checked.
    format_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    format_keys: tuple[str, ...] = ()  # the keys, besides `quant_method`, that hold such a name
    expert_format_keys: tuple[str, ...] = ()  # those that override it for the experts
    settings: Mapping[str, Any] = field(default_factory=dict)  # its other keys: see rules.py
    exclusions: Exclusions = Exclusions()
    examples: Mapping[str, Example] = field(default_factory=dict)  # by format

    @property
    def rules(self) -> dict[str, Any]:
        """The rule of every key that the dialect declares."""
        return {
            "quant_method": self.methods,
            **dict.fromkeys((*self.format_keys, *self.expert_format_keys), FORMAT_NAME),
            **any_value(" ".join(self.exclusions.keys)),
            **self.settings,
        }
