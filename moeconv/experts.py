"""The vocabulary that readers, targets and checks share."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

Shape = tuple[int, ...]

# The name of one array of a quantized matrix: "codes", "scales", "bias", or any that a format adds.
Part = str

ActivationName = Literal[
    "swiglu",
    "swiglu_clamped",
    "geglu",
    "geglu_tanh",
    "relu2",
    "situ",
    "swiglu_step",
    "unknown",  # only the engine can compute these two
    "unknown_ungated",
]
EVERY_ACTIVATION: tuple[ActivationName, ...] = get_args(ActivationName)
USUAL_ACTIVATIONS = EVERY_ACTIVATION[:5]  # those that most kernels have, and `--activation` takes

_CONSTANTS = {
    "swiglu_clamped": {"alpha", "beta", "limit"},
    "situ": {"beta", "linear_beta"},
    "swiglu_step": {"limit"},
}


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


@dataclass(frozen=True)
class Activation:
    """docs/format.md has the formulas."""

    name: ActivationName
    alpha: float | None = None
    beta: float | None = None
    limit: float | None = None
    linear_beta: float | None = None

    @classmethod
    def unknown(cls, gated: bool) -> "Activation":
        return cls("unknown" if gated else "unknown_ungated")

    @property
    def known(self) -> bool:
        return self != self.unknown(self.gated)

    @property
    def gated(self) -> bool:
        return self.name not in ("relu2", "unknown_ungated")

    @property
    def scales_with_up(self) -> bool:
        """Whether a kernel can leave up's scale until after the activation."""
        return self.gated and self.name != "situ"

    @property
    def constants(self) -> dict[str, float]:
        return {k: value for k, value in vars(self).items() if k != "name" and value is not None}

    @property
    def is_well_formed(self) -> bool:
        divisors = (self.limit, *((self.beta, self.linear_beta) if self.name == "situ" else ()))
        return (
            set(self.constants) == _CONSTANTS.get(self.name, set())
            and all(0 <= value < 2**31 for value in self.constants.values())
            and 0 not in divisors
        )


ROUTING_CONSTANTS = ("renormalize", "groups", "top_groups", "scale", "weight_on_input")


@dataclass(frozen=True)
class Routing:
    """How router logits become expert ids and weights. docs/format.md has the formulas."""

    method: str  # a name that is not known here counts as "unknown"
    top_k: int | None = None
    # These five are None if, and only if, the method is "unknown".
    renormalize: bool | None = False
    groups: int | None = 1
    top_groups: int | None = 1
    scale: float | None = 1.0
    weight_on_input: bool | None = False
    bias: str | None = None  # the tensor that is added to the scores to choose experts
    expert_scale: str | None = None  # the tensor that multiplies each expert's weight
    hash_layers: int | None = None  # how many of the model's layers have a `hash_table`
    hash_table: str | None = None  # the tensor that gives each token id its experts

    def __post_init__(self) -> None:
        if self.method == "unknown":
            for name in ROUTING_CONSTANTS:
                object.__setattr__(self, name, None)


@dataclass(frozen=True)
class Gemm:
    """One of an expert's two matrix products."""

    name: str
    roles: tuple[str, ...]
    split_axis: int  # where the intermediate size lies in [..., out, in]

    def size(self, hidden: int, intermediate: int) -> tuple[int, int]:
        """Rows and columns of each of its matrices."""
        return (intermediate, hidden) if self.split_axis == -2 else (hidden, intermediate)


GATE_UP = Gemm("gemm1", ("gate", "up"), -2)
UP = Gemm("gemm1", ("up",), -2)
DOWN = Gemm("gemm2", ("down",), -1)


def gemms(gated: bool) -> tuple[Gemm, Gemm]:
    return (GATE_UP if gated else UP, DOWN)


@dataclass(frozen=True)
class Matrices:
    """The matrices of one GEMM for a batch of experts, in checkpoint order.

    Each part is [experts, roles, rows, columns]: gate and up lie on an axis of their own, so
    they are sliced and padded separately until a layout joins them. A bias has one column.
    """

    parts: dict[Part, np.ndarray]
    global_scale: np.ndarray  # float32 [experts, roles]; ones in a format that has none


@dataclass(frozen=True)
class InputScales:
    """The multipliers that dequantize the inputs of a layer's two GEMMs."""

    a1: float = 1.0
    a2: float = 1.0


@dataclass(frozen=True)
class LayerSpec:
    """One layer of routed experts, as it is sharded: an entry of the manifest's `layers`."""

    format: str
    experts: int
    hidden: int
    padded_hidden: int
    intermediate: int
    rank_intermediate: int
    biased: bool
    activation: Activation
    routing: Routing
    layout_version: int
    scale_dtype: str | None = None  # the source's, where the target keeps that
    engine_pads: bool = False  # the config keeps the source's size, and the engine pads to this one
    scale_padding: int | None = None  # what the padding's scales hold, if not the format's `pad`

    def config_intermediate(self, moe_tp: int) -> int:
        """The intermediate size in the output's config."""
        return self.intermediate if self.engine_pads else moe_tp * self.rank_intermediate

    @property
    def gemms(self) -> tuple[Gemm, Gemm]:
        return gemms(self.activation.gated)
