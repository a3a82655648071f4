"""An engine's parameters before its layout step: what each holds, and where a matrix goes in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from moeconv.errors import Refusal
from moeconv.experts import DOWN, Gemm, InputScales, Part
from moeconv.formats.format import WHOLE_ROW, PartFormat
from moeconv.serve.layers import EngineLayer

PREFIXES = ("w13_", "w2_")  # by GEMM
SHARD_IDS = {"gate": "w1", "up": "w3", "down": "w2"}

# By the part of a parameter's name after its prefix.
PARTS: dict[str, Part] = {
    "weight": "codes",
    "weight_packed": "codes",
    "weight_scale": "scales",  # or the global scale, in a format with no block scales
    "weight_scale_inv": "scales",
    "bias": "bias",
    "weight_bias": "bias",
}
# Each from the multipliers; compressed-tensors has divisors.
INPUT_SCALES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "input_scale": torch.clone,
    "input_global_scale": torch.reciprocal,
}
# These are never read, or the layout step fills them.
_UNUSED = (
    "weight_shape",
    "weight_g_idx",
    "g_idx_sort_indices",
    "blockscale_swizzled",
    "blockscale_mma",
    "input_scale_quant",
)


def loaded_parameters(engine: EngineLayer, prefix: str) -> list[tuple[str, torch.Tensor]]:
    """Those that a checkpoint fills, by suffix. Codes come first: others are arranged like them."""
    found = [
        (name.removeprefix(prefix), parameter)
        for name, parameter in engine.module.named_parameters(recurse=False)
        if name.startswith(prefix)
        and name.removeprefix(prefix) not in _UNUSED
        and parameter.numel()
    ]
    return sorted(found, key=lambda each: PARTS.get(each[0]) != "codes")


def scalar_values(
    gemm: Gemm, global_scale: torch.Tensor | None, inputs: InputScales
) -> dict[str, torch.Tensor]:
    """What the scalar parameters hold, by suffix. `global_scale` is [experts, 1]."""
    activations = torch.tensor(inputs.a2 if gemm == DOWN else inputs.a1, dtype=torch.float32)
    values = {suffix: held(activations) for suffix, held in INPUT_SCALES.items()}
    if global_scale is not None:
        values |= dict.fromkeys(("weight_scale", "weight_scale_2"), global_scale)
        values["weight_global_scale"] = 1 / global_scale  # compressed-tensors
    return values


def unknown_parameter(engine: EngineLayer, name: str, format: str) -> Refusal:
    return Refusal(
        f"{engine.name}: the engine wants a {name}, which {format} shards do not have.",
        "Leave out any option that changes the quantization.",
        code="engine_mismatch",
    )


@dataclass(frozen=True)
class Arrangement:
    """How a parameter holds its [experts, roles, rows, columns]."""

    order: Literal["gate first", "up first", "interleaved"]
    transposed: bool = False

    def views(self, parameter: torch.Tensor, roles: int) -> list[torch.Tensor]:
        """Each role's [experts, rows, columns], with any padding that the engine adds."""
        rows = parameter[..., None] if parameter.ndim == 2 else parameter  # a bias has one column
        rows = rows.mT if self.transposed else rows
        if self.order == "interleaved":
            return [rows[:, role::roles] for role in range(roles)]
        return list(rows.chunk(roles, dim=1))[:: -1 if self.order == "up first" else 1]


def find_arrangement(engine: EngineLayer, name: str, gemm: Gemm, part: PartFormat) -> Arrangement:
    """By watching where the engine's own weight loader puts random matrices."""
    if engine.interleaved:  # the model's code copies these whole, past that loader
        return Arrangement("interleaved")
    parameter: Any = getattr(engine.module, name)
    transposed, roles = getattr(parameter, "is_transposed", False), len(gemm.roles)
    shape = Arrangement("gate first", transposed).views(parameter.data, roles)[0].shape[1:]
    random = torch.Generator().manual_seed(0)
    # Below 120, a byte is a finite number in every 8-bit type.
    numbers = torch.randint(1, 120, (roles, *shape), dtype=torch.uint8, generator=random)
    as_bytes = parameter.element_size() == 1
    matrices = numbers.view(parameter.dtype) if as_bytes else numbers.to(parameter.dtype)
    sliced = part.block[gemm.split_axis] != WHOLE_ROW
    load_expert(engine, name, gemm, matrices, sliced)
    for order in ("gate first", "up first"):
        views = Arrangement(order, transposed).views(parameter.data[:1].cpu(), roles)
        held = torch.cat([view.view(torch.uint8) if as_bytes else view for view in views])
        if torch.equal(held, numbers.to(held.dtype)):
            return Arrangement(order, transposed)
    raise Refusal(
        f"{engine.name}: the engine's weight loader puts {name} in an order that moeconv does not "
        "know.",
        "Serve the output of `moeconv pad`.",
        code="engine_mismatch",
    )


def load_expert(
    engine: EngineLayer, name: str, gemm: Gemm, matrices: torch.Tensor, sliced: bool = True
) -> None:
    """Put [roles, rows, columns] in the first local expert, by the engine's own weight loader."""
    parameter: Any = getattr(engine.module, name)
    shard_ids = ("w2",) if gemm == DOWN else ("w1", "w3")
    for shard_id, matrix in zip(shard_ids, matrices, strict=False):
        # The loader takes a whole matrix and slices this rank's part out of it.
        slices = [
            matrix if rank == engine.tp_rank else torch.zeros_like(matrix)
            for rank in range(engine.moe_tp)
        ]
        whole = torch.cat(slices, gemm.split_axis) if sliced else matrix
        with _taking_padded_matrices(engine):
            parameter.weight_loader(parameter, whole, name, shard_id, engine.first_slot_id)


@contextmanager
def _taking_padded_matrices(engine: EngineLayer) -> Iterator[None]:
    """Where vLLM pads block FP8 to whole blocks, its loader insists on the source's size."""
    if not engine.get("moe_config.tp_shard_with_padding"):
        yield
        return
    engine.module.moe_config.tp_shard_with_padding = False
    try:
        yield
    finally:
        engine.module.moe_config.tp_shard_with_padding = True
