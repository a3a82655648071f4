"""Float32 arithmetic on quantized matrices, in torch, on any device."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F

from moeconv.errors import Refusal, Unavailable
from moeconv.experts import Activation, Part
from moeconv.formats import FORMATS, Format


def open_device(device: str | torch.device) -> torch.device:
    try:
        opened = torch.device(device)
    except RuntimeError:
        raise Refusal(
            f"--device {device} is not a device.", "Give cpu, cuda or cuda:N.", code="bad_option"
        ) from None
    try:
        torch.zeros(1, device=opened).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise Unavailable(
            f"--device {device} is not available ({reason}).", "Use cpu.", code="missing_dependency"
        ) from None
    return opened


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(device)


@functools.cache
def _table(format: str, part: Part, device: torch.device) -> torch.Tensor | None:
    values = FORMATS[format].parts[part].values
    return None if values is None else upload(values, device)


def _decode(raw: torch.Tensor, format: Format, part: Part) -> torch.Tensor:
    if (table := _table(format.name, part, raw.device)) is None:
        return raw
    # A byte's one or two values, looked up as one integer: several times faster than as a row.
    words = table.view(torch.int64 if table.ndim == 2 else torch.int32).flatten()
    values = words.index_select(0, raw.int().flatten())
    return values.view(torch.float32).view(*raw.shape[:-1], -1)


def weight_rows(format: Format, matrices: Mapping[Part, torch.Tensor]) -> Iterator[torch.Tensor]:
    """Weights [..., rows, columns], without their global scales, a band of rows at a time."""
    codes, (_, *others) = matrices["codes"], format.parts.items()
    budget = 2**18 if codes.is_cpu else 2**23  # bytes of codes: a CPU wants them cached
    rows, step = codes.shape[-2], max(part.block[0] for part in format.parts.values())
    band = step * max(1, budget // (step * codes.numel() // rows))
    for start in range(0, rows, band):
        values = _decode(codes[..., start : start + band, :], format, "codes")
        for part, part_format in others:
            height, width = part_format.block
            raw = matrices[part][..., start // height : (start + band) // height, :]
            tiles = values.view(*raw.shape[:-1], height, -1, min(width, values.shape[-1]))
            blocks = _decode(raw, format, part)[..., None, :, None]
            getattr(tiles, f"{part_format.combine}_")(blocks)
        yield values


def multiply(x: torch.Tensor, format: Format, parts: Mapping[Part, torch.Tensor]) -> torch.Tensor:
    """x [..., tokens, columns] by matrices [..., roles, rows, columns], with no global scale.

    The result is [..., roles, tokens, rows].
    """
    # Filled in place: small results that outlive the large bands would fragment the heap.
    *matrices, rows, _ = parts["codes"].shape
    y, x, start = x.new_empty((*matrices, x.shape[-2], rows)), x.unsqueeze(-3), 0
    for band in weight_rows(format, parts):
        y[..., start : (start := start + band.shape[-2])] = x @ band.mT
    return y


def activate(activation: Activation, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Where there is no gate, both arguments are the up projection."""
    if activation.name == "relu2":
        return F.relu(up) ** 2
    if activation.name == "swiglu":
        return F.silu(gate) * up
    if activation.name in ("geglu", "geglu_tanh"):
        return F.gelu(gate, approximate="tanh" if activation.name == "geglu_tanh" else "none") * up
    if activation.name == "situ":
        assert activation.beta and activation.linear_beta
        return situ(gate, up, activation.beta, activation.linear_beta)
    if activation.name == "swiglu_step":
        assert activation.limit
        limit = activation.limit
        return F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
    if not activation.known:
        raise Refusal(
            "moeconv does not know this model's activation: only an engine can run it.",
            code="unknown_activation",
        )
    assert activation.alpha is not None and activation.beta is not None and activation.limit
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return (up + activation.beta) * gate * torch.sigmoid(activation.alpha * gate)


def situ(
    gate: torch.Tensor,
    up: torch.Tensor,
    beta: float | torch.Tensor,
    linear_beta: float | torch.Tensor,
) -> torch.Tensor:
    gated = beta * torch.tanh(gate / beta) * torch.sigmoid(gate)
    return gated * linear_beta * torch.tanh(up / linear_beta)


def token_errors(got: torch.Tensor, want: torch.Tensor, negligible: float = 0.0) -> torch.Tensor:
    """Each token's relative L2 error. A NaN counts as infinite.

    A token whose output is below `negligible` times the largest is judged against that instead.
    """
    distance, size = (got.double() - want.double()).norm(dim=-1), want.double().norm(dim=-1)
    if negligible:  # else one infinite output would spoil them all
        size = size.clamp_min(negligible * size.max())
    errors = torch.where(distance == 0, 0.0, distance / size)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)
