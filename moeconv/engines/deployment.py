"""What an engine's choice of kernel depends on: the model, the GPU and the launch command."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from moeconv.errors import Refusal
from moeconv.experts import LayerSpec
from moeconv.formats import FORMATS, FP8_BLOCK
from moeconv.formats.format import WHOLE_ROW
from moeconv.parallel import ParallelConfig

AUTO = "auto"


@dataclass(frozen=True)
class Settings:
    """A command's flags by their long names, with its config file's beneath them."""

    values: Mapping[str, Any]
    unexpanded: frozenset[str] = frozenset()  # those whose value is a shell variable

    def get(self, name: str, default: Any = None) -> Any:
        if name in self.unexpanded:
            raise Refusal(
                f"--launch gives --{name} as {self.values[name]}, which moeconv does not expand.",
                "Write its value, or put the command in double quotes for your shell to expand.",
                code="bad_launch",
            )
        return self.values.get(name, default)

    def count(self, name: str, default: int = 1) -> int:
        text = str(self.get(name, default))
        if not text.isdecimal() or len(text) > 9:
            raise Refusal(
                f"--launch gives --{name} as {text[:40]!r}. It must be a whole number.",
                code="bad_launch",
            )
        return int(text)


@dataclass(frozen=True)
class Wishes:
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
class Deployment:
    """Of one kind of layer."""

    spec: LayerSpec
    method: str  # the config's `quant_method`, or "modelopt" for any of ModelOpt's
    model_types: frozenset[str]
    calibrated: bool  # it has input scales
    mixed_precision: bool  # its config gives each module a format
    beside_unquantized: bool  # other layers' experts are not quantized
    arch: str | None  # or the one whose kernels it runs; None if any
    wishes: Wishes
    kernel_ready: bool = False
    untied: bool = False  # whether gate and up are known to have different global scales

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
        return self.spec.intermediate // self.wishes.parallel.moe_tp

    @property
    def splits_block(self) -> bool:
        """Whether that split falls inside a scale block."""
        scales = FORMATS[self.format].scales
        width = scales.block[1] if scales and scales.block[1] != WHOLE_ROW else 1
        ranks = self.wishes.parallel.moe_tp
        return ranks > 1 and width > 1 and bool(self.spec.intermediate % (ranks * width))

    def padded(self) -> "Deployment":
        """As the engine sees it in an output's config."""
        size = self.spec.rank_intermediate * self.wishes.parallel.moe_tp
        return replace(self, spec=replace(self.spec, intermediate=size))

    def is_a(self, *model_types: str) -> bool:
        """Whether one of its types starts with one of these."""
        return any(name.startswith(model_types) for name in self.model_types)


class Stock(NamedTuple):
    """What an unmodified engine makes of the source."""

    outcome: Literal["right", "unknown", "refuses", "wrong"]
    reason: str

    @property
    def severity(self) -> int:
        return ("right", "unknown", "wrong", "refuses").index(self.outcome)


SPLIT_REFUSED = Stock("refuses", "it cannot split the experts at that size")
MISPLACED_SCALES = Stock("wrong", "it splits a scale block, and gives ranks the wrong scales")
ONE_GLOBAL_SCALE = Stock("wrong", "it applies gate's global scale to up too, and they differ")
