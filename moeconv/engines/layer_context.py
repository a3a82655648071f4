"""What an engine's choice of kernel depends on: the model, the GPU and the launch command."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, get_args

from moeconv.experts import LayerSpec
from moeconv.formats import FORMATS
from moeconv.formats.format import WHOLE_ROW
from moeconv.parallel import ParallelConfig

AUTO = "auto"
# The kernel that an engine picks, as its flag names it; or those that it picks one of, where
# moeconv has a layout for none. AUTO stands for one that moeconv cannot name.
Kernels = tuple[str, ...]

# Of a source's scalars: gate's and up's global scales differ; an expert has no input scale; a
# layer's largest input scale is not usable; or a smaller one is zero, negative or denormal.
ScaleFault = Literal["untied", "input_missing", "input_largest", "input_zero"]


@dataclass(frozen=True)
class EngineArgs:
    """What a command asks of the experts."""

    parallel: ParallelConfig
    backend: str = AUTO
    all_to_all: str | None = None  # as the engine names it; None if tokens stay on their rank
    balanced: bool = False  # by EPLB
    redundant_experts: int | None = 0  # None: as many as the ranks need to hold equal numbers
    lora: bool = False
    drafts: bool | None = False  # whether it loads the checkpoint's own draft; None if not known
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
    absent_kernels: frozenset[str] = frozenset()  # those that only later releases have for it
    plain_shared_expert: bool = False  # the model has one, and it is not quantized

    @property
    def format(self) -> str:
        return self.spec.format

    @property
    def activation(self) -> str:
        return self.spec.activation.name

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
        size = self.spec.config_intermediate(self.engine_args.parallel.moe_tp)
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


class Switch(NamedTuple):
    """A flag without which the engine computes something else, whatever it serves."""

    name: str
    cause: str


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
