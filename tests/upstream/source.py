"""A layer of experts as the safetensors library reads it, and one rank's share of it."""

import json
from dataclasses import dataclass, replace

import torch
from safetensors.torch import load_file

_SPELLINGS = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}

# Values in a byte, rows and columns under one scale, and the scale of padding.
_BLOCKS = {
    "nvfp4": (2, 1, 16, 0),
    "mxfp4": (2, 1, 32, 0),
    "mxfp8": (1, 1, 32, 127),
    "fp8_block": (1, 128, 128, 1.0),
    "fp8_tensor": (1, None, None, None),
    "fp8_channel": (1, 1, None, 1.0),
    "int4": (2, 1, 32, 1.0),
    **{f"int4_g{size}": (2, 1, size, 1.0) for size in (16, 64, 128, 256)},
}


@dataclass(frozen=True)
class Projection:
    """Gate, up or down. Every tensor has the experts on its first axis."""

    codes: torch.Tensor  # uint8 [E, out, in or in / 2]
    scales: torch.Tensor | None = None  # uint8, or floats for FP8 and INT4
    multiplier: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    def map(self, function):
        return Projection(*(None if t is None else function(t) for t in vars(self).values()))


@dataclass(frozen=True)
class Layer:
    format: str
    model_type: str
    gate: Projection | None
    up: Projection
    down: Projection
    clamp: tuple | None  # alpha, beta, limit
    a1: torch.Tensor | None
    a2: torch.Tensor | None

    def share(self, rank, moe_tp, moe_ep, intermediate_step, hidden_step):
        """What `rank` holds, with gate, up and down each padded on its own."""
        ep_rank, tp_rank = divmod(rank, moe_tp)
        experts = torch.arange(len(self.up.codes)).tensor_split(moe_ep)[ep_rank]
        width = _round_up(self.up.codes.shape[1], moe_tp * intermediate_step) // moe_tp
        inner = range(tp_rank * width, (tp_rank + 1) * width)
        outer = range(_round_up(self.down.codes.shape[1], hidden_step))

        def cut(projection, rows, columns):
            return projection and self._cut(projection.map(lambda t: t[experts]), rows, columns)

        down = cut(self.down, outer, inner)
        if tp_rank and down.bias is not None:
            down = replace(down, bias=torch.zeros_like(down.bias))
        gate, up = cut(self.gate, inner, outer), cut(self.up, inner, outer)
        return replace(self, gate=gate, up=up, down=down)

    def _cut(self, projection, rows, columns):
        per_byte, height, width, fill = _BLOCKS[self.format]
        zero = 0x88 if "int4" in self.format else 0
        parts = {"codes": _window(projection.codes, zero, (rows, 1), (columns, per_byte))}
        if projection.scales is not None:
            across = (columns, width) if width else (range(1), 1)
            parts["scales"] = _window(projection.scales, fill, (rows, height), across)
        if projection.bias is not None:
            parts["bias"] = _window(projection.bias, 0, (rows, 1))
        return replace(projection, **parts)


def read_tensors(folder):
    tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        tensors |= load_file(file)
    return tensors


def read_layer(folder, prefix, format):
    tensors = {
        name.removeprefix(f"{prefix}."): tensor
        for name, tensor in read_tensors(folder).items()
        if name.startswith(f"{prefix}.")
    }
    config = json.loads((folder / "config.json").read_text())
    gpt_oss = config["model_type"] == "gpt_oss"
    if any(name.startswith("gate_up_proj") for name in tensors):
        both, down = (_stacked(tensors, name, format) for name in ("gate_up_proj", "down_proj"))
        gate, up = (_half(both, index, interleaved=gpt_oss) for index in (0, 1))
    else:
        gate, up, down = (_per_expert(tensors, names, format) for names in _SPELLINGS.values())
    a1 = a2 = None
    if up.input_scale is not None:
        a1 = torch.maximum((gate or up).input_scale.max(), up.input_scale.max())
        a2 = down.input_scale.max()
    clamp = (1.702, 1.0, 7.0) if gpt_oss else None
    return Layer(format, config["model_type"], gate, up, down, clamp, a1, a2)


def _per_expert(tensors, spellings, format):
    by_suffix = {}
    for name, tensor in tensors.items():
        expert, projection, suffix = name.split(".")
        if projection in spellings:
            by_suffix.setdefault(suffix, {})[int(expert)] = tensor
    stacks = {
        suffix: torch.stack([each[expert] for expert in range(len(each))])
        for suffix, each in by_suffix.items()
    }
    return _projection(stacks, format) if stacks else None


def _stacked(tensors, stem, format):
    parts = {name[len(stem) + 1 :]: t for name, t in tensors.items() if name.startswith(stem)}
    if "blocks" in parts:
        return Projection(parts["blocks"].flatten(2), parts["scales"], bias=parts["bias"])
    parts["weight"] = parts.pop("")
    for suffix, tensor in parts.items():
        if tensor.ndim == 3:
            parts[suffix] = tensor.mT.contiguous()
        elif tensor.ndim == 0:
            parts[suffix] = tensor.repeat(len(parts["weight"]))
    return _projection(parts, format)


def _projection(parts, format):
    if "weight_packed" in parts:
        parts["weight"] = parts["weight_packed"]
    if "weight_global_scale" in parts:  # compressed-tensors stores reciprocals
        parts["weight_scale_2"] = 1 / parts["weight_global_scale"].flatten()
        parts["input_scale"] = 1 / parts["input_global_scale"].flatten()
    codes = parts["weight"].view(torch.uint8)
    scales = parts.get("weight_scale_inv", parts.get("weight_scale"))
    multiplier = parts.get("weight_scale_2")
    if format == "fp8_tensor":
        scales, multiplier = None, scales
    elif format == "fp8_block":
        scales = scales.float().reshape(len(codes), codes.shape[1] // 128, -1)
    elif format == "fp8_channel":
        scales = scales.float().reshape(len(codes), -1, 1)
    elif "int4" not in format:
        scales = scales.view(torch.uint8)
    return Projection(codes, scales, multiplier, parts.get("input_scale"), parts.get("bias"))


def _half(both, index, interleaved):
    def rows(tensor):
        if tensor.ndim == 1:
            return tensor
        return tensor[:, index::2] if interleaved else tensor.chunk(2, dim=1)[index]

    return both.map(rows)


def _window(tensor, fill, *axes):
    """`tensor[:, rows, columns]`, filled past its end. An axis is (range, values per entry)."""
    assert all(span.start % unit == span.stop % unit == 0 for span, unit in axes)
    slices = [slice(span.start // unit, span.stop // unit) for span, unit in axes]
    present = tensor[:, *slices]
    window = tensor.new_full((len(tensor), *(s.stop - s.start for s in slices)), fill)
    window[tuple(map(slice, present.shape))] = present
    return window


def _round_up(size, step):
    return -(-size // step) * step
