"""What an engine's choice of kernel depends on: the model, the GPU and the launch command."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

from moeconv.errors import Refusal
from moeconv.experts import LayerSpec
from moeconv.formats import FORMATS, FP8_BLOCK
from moeconv.formats.format import WHOLE_ROW
from moeconv.parallel import ParallelConfig

AUTO = "auto"

# Of a source's scalars: gate's and up's global scales differ; an expert has no input scale; a
# layer's largest input scale is not usable; or a smaller one is zero, negative or denormal.
ScaleFault = Literal["untied", "input_missing", "input_largest", "input_zero"]


Changes = dict[str, Any]  # to a command, by long name: True adds a switch, None takes a flag out


@dataclass(frozen=True)
class Settings:
    """A command's flags by their long names, with its config file's beneath them.

    `flag.key` names a member of a JSON object. No message quotes a value: it may be a secret.
    """

    values: Mapping[str, Any]  # with each object parsed, and also each dotted flag as it was given
    # Those whose value has a shell variable, each with what a message may show of it.
    unexpanded: Mapping[str, str] = field(default_factory=dict)

    def get(self, name: str, default: Any = None) -> Any:
        self._require_expanded(name)
        return self.written(name, default)

    def written(self, name: str, default: Any = None) -> Any:
        """With any shell variable left in it. A config file's null reaches an engine as "None"."""
        found = _member(self.values, name)
        return default if found in (None, "None") else found

    def count(self, name: str, default: int = 1) -> int:
        text = self._text(name, default)
        if not text.isdecimal() or len(text) > 9:
            raise Refusal(
                f"In --launch, --{name} must be a whole number.", "Correct it.", code="bad_launch"
            )
        return int(text)

    def choice(self, name: str, default: str) -> str:
        """The name of a backend, a format or a mode. A message may show it."""
        text = self._text(name, default)
        if not re.fullmatch(r"[A-Za-z][\w-]{0,59}", text, re.ASCII):
            raise Refusal(
                f"In --launch, --{name} must be one of the engine's names for it.",
                "Correct it.",
                code="bad_launch",
            )
        return text

    def setting(self, name: str, value: str) -> Changes:
        """The changes that give a flag, or a member of an object, this value."""
        flag, _, key = name.partition(".")
        if not key or self._dotted(flag):
            return {name: value}
        return {flag: json.dumps(self.get(flag, {}) | {key: value})}

    def cutting(self, flag: str, kept: dict[str, Any]) -> Changes:
        """The changes that leave an object with only this part of it."""
        names = self._dotted(flag) or [flag]
        parts = {name: _member({flag: kept}, name) for name in names}
        return {
            name: json.dumps(part) if part is not None else None
            for name, part in parts.items()
            if part != self.written(name)
        }

    def _text(self, name: str, default: object) -> str:
        self._require_expanded(name)
        found = _member(self.values, name)
        return str(default if found is None else found)

    def _require_expanded(self, name: str) -> None:
        for flag, shown in self.unexpanded.items():
            if f"{name}.".startswith(f"{flag}.") or flag.startswith(f"{name}."):
                raise Refusal(
                    f"--launch gives --{flag} as {shown}, which moeconv does not expand.",
                    "Write its value.",
                    code="bad_launch",
                )

    def _dotted(self, flag: str) -> list[str]:
        return [name for name in self.values if name.startswith(f"{flag}.")]


def _member(found: Any, name: str) -> Any:
    for key in name.split("."):
        found = found.get(key) if isinstance(found, Mapping) else None
    return found


@dataclass(frozen=True)
class EngineArgs:
    """What a command asks of the experts."""

    parallel: ParallelConfig
    backend: str = AUTO
    all_to_all: str | None = None  # as the engine names it; None if tokens stay on their rank
    balanced: bool = False  # by EPLB
    redundant_experts: int | None = 0  # None: as many as the ranks need to hold equal numbers
    lora: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class LayerContext:
    """Of one kind of layer."""

    spec: LayerSpec
    method: str  # the config's `quant_method`, or "modelopt" for any of ModelOpt's
    model_types: frozenset[str]
    calibrated: bool  # it has input scales
    mixed_precision: bool  # its config gives each module a format
    beside_unquantized: bool  # other layers' experts are not quantized
    arch: str | None  # or the one whose kernels it runs; None if any
    engine_args: EngineArgs
    kernel_ready: bool = False
    scale_faults: frozenset[ScaleFault] = frozenset()  # those that are known

    @property
    def format(self) -> str:
        return self.spec.format

    @property
    def activation(self) -> str:
        return self.spec.activation.name

    @property
    def is_renamed_block_fp8(self) -> bool:
        """ModelOpt's, for which moeconv writes a config that lists each layer."""
        return (
            self.method == "modelopt" and self.format == FP8_BLOCK.name and not self.mixed_precision
        )

    @property
    def stock_size(self) -> int:
        """A rank's intermediate size, as an engine splits the source."""
        return self.spec.intermediate // self.engine_args.parallel.moe_tp

    @property
    def splits_block(self) -> bool:
        """Whether that split falls inside a scale block."""
        scales = FORMATS[self.format].scales
        width = scales.block[1] if scales and scales.block[1] != WHOLE_ROW else 1
        ranks = self.engine_args.parallel.moe_tp
        return ranks > 1 and width > 1 and bool(self.spec.intermediate % (ranks * width))

    def padded(self) -> "LayerContext":
        """As the engine sees it in an output's config."""
        size = self.spec.rank_intermediate * self.engine_args.parallel.moe_tp
        return replace(self, spec=replace(self.spec, intermediate=size))

    def is_a(self, *model_types: str) -> bool:
        """Whether one of its types starts with one of these."""
        return any(name.startswith(model_types) for name in self.model_types)


@dataclass(frozen=True)
class WrongResult:
    """How a kernel is known to compute something else from sound weights."""

    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}"


Outcome = Literal["right", "unknown", "wrong", "refuses"]
_BY_SEVERITY: tuple[Outcome, ...] = get_args(Outcome)


class Verdict(NamedTuple):
    """What an unmodified engine makes of the source."""

    outcome: Outcome
    reason: str

    @classmethod
    def of(cls, outcome: str, reason: str) -> "Verdict":
        """From a record's word for the outcome."""
        return cls(next((each for each in _BY_SEVERITY if each == outcome), "unknown"), reason)

    @property
    def severity(self) -> int:
        return _BY_SEVERITY.index(self.outcome)


SPLIT_REFUSED = Verdict("refuses", "it cannot split the experts at that size")
MISPLACED_SCALES = Verdict("wrong", "it splits a scale block, and gives ranks the wrong scales")
ONE_GLOBAL_SCALE = Verdict("wrong", "it applies gate's global scale to up too, and they differ")
UNSET_INPUT_SCALES = Verdict(
    "wrong", "some experts have no input scale, and it reads uninitialised memory for them"
)


def input_scale_fault(d: LayerContext, uninitialised: bool, by_expert: bool) -> Verdict | None:
    """For a kernel that quantizes its inputs: by the layer's largest scale, or each expert's own.

    `uninitialised`: whether the engine leaves a scale that it does not load so, or sets it to 1.
    """
    if "input_missing" in d.scale_faults and uninitialised:
        return UNSET_INPUT_SCALES
    if "input_largest" in d.scale_faults:
        return Verdict("wrong", "it uses an input scale that is zero or not finite")
    if "input_missing" in d.scale_faults:
        return Verdict("unknown", "some experts have no input scale, and it takes 1 for them")
    if "input_zero" in d.scale_faults and by_expert:
        return Verdict("unknown", "some experts' input scales are zero, and it may divide by them")
    return None
