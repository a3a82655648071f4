"""One random layer, spelled as each producer and family spells it, and the output that it means.

Nothing here uses moeconv: the spellings are the exporters', and the maths is the models' own.
"""

import json
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

PREFIX = "model.layers.0.mlp.experts"
BLOCKS = {"nvfp4": (1, 16), "mxfp4": (1, 32), "mxfp8": (1, 32), "fp8_block": (128, 128)}
INT4_GROUPS = {"int4": 32} | {f"int4_g{size}": size for size in (16, 64, 128, 256)}
BLOCKS |= {name: (1, size) for name, size in INT4_GROUPS.items()}

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Producer:
    """The suffixes of a matrix's tensors, and the config's section."""

    format: str
    section: dict
    weight: str = "weight"
    scale: str = "weight_scale"
    global_scale: str = ""
    input_scale: str = ""
    scale_dtype: torch.dtype = torch.float32
    fp4_dtype: torch.dtype = torch.uint8
    reciprocal: bool = False
    spare_axes: bool = False
    flat_scales: bool = False


def _modelopt(format, algo, **suffixes):
    return Producer(format, {"quant_method": "modelopt", "quant_algo": algo}, **suffixes)


def _compressed(format, name, **suffixes):
    return Producer(format, {"quant_method": "compressed-tensors", "format": name}, **suffixes)


_E4M3, _E8M0, _U8 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8
_NATIVE = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_NVFP4 = {"global_scale": "weight_scale_2", "scale_dtype": _E4M3}
_FP8 = {"scale": "", "global_scale": "weight_scale", "input_scale": "input_scale"}
PRODUCERS = {
    "modelopt nvfp4": _modelopt("nvfp4", "NVFP4", input_scale="input_scale", **_NVFP4),
    "modelopt w4a16": _modelopt("nvfp4", "W4A16_NVFP4", **_NVFP4),
    "compressed nvfp4": _compressed(
        "nvfp4",
        "nvfp4-pack-quantized",
        weight="weight_packed",
        global_scale="weight_global_scale",
        input_scale="input_global_scale",
        scale_dtype=_E4M3,
        reciprocal=True,
    ),
    "modelopt mxfp4": _modelopt("mxfp4", "MXFP4", scale_dtype=_U8),
    "compressed mxfp4": _compressed(
        "mxfp4", "mxfp4-pack-quantized", weight="weight_packed", scale_dtype=_U8
    ),
    "deepseek mxfp4": Producer(
        "mxfp4",
        _NATIVE | {"expert_dtype": "fp4"},
        scale="scale",
        scale_dtype=_E8M0,
        fp4_dtype=torch.int8,
    ),
    "openai mxfp4": Producer("mxfp4", {"quant_method": "mxfp4"}, "blocks", "scales", "", "", _U8),
    "modelopt mxfp8": _modelopt("mxfp8", "MXFP8", scale_dtype=_U8),
    "minimax mxfp8": Producer(
        "mxfp8", {"quant_method": "mxfp8"}, scale="weight_scale_inv", scale_dtype=_U8
    ),
    "native block": Producer("fp8_block", _NATIVE, scale="weight_scale_inv"),
    "qwen block": Producer(
        "fp8_block", _NATIVE, scale="weight_scale_inv", scale_dtype=torch.bfloat16
    ),
    "deepseek e8m0 block": Producer("fp8_block", _NATIVE, scale="scale", scale_dtype=_E8M0),
    "modelopt block": _modelopt("fp8_block", "FP8_PB_WO", spare_axes=True),
    "compressed block": _compressed("fp8_block", "float-quantized", scale_dtype=torch.bfloat16),
    "modelopt channel": _modelopt("fp8_channel", "FP8_PER_CHANNEL_PER_TOKEN", flat_scales=True),
    "compressed channel": _compressed("fp8_channel", "float-quantized", scale_dtype=torch.bfloat16),
    **{
        f"compressed {name} {dtype}": _compressed(
            name, "pack-quantized", weight="weight_packed", scale_dtype=dtype
        )
        for name in INT4_GROUPS
        for dtype in (torch.bfloat16, torch.float16)
    },
    "modelopt fp8": _modelopt("fp8_tensor", "FP8", **_FP8),
    "transformers static fp8": Producer(
        "fp8_tensor",
        {"quant_method": "fp8", "weight_block_size": None},
        scale="",
        global_scale="weight_scale_inv",
        input_scale="activation_scale",
        spare_axes=True,
    ),
}


def _swiglu(gate, up):
    return F.silu(gate) * up


def _clamped(alpha, beta, limit):
    def activation(gate, up):
        gate = gate.clamp(max=limit)
        return (up.clamp(-limit, limit) + beta) * gate * torch.sigmoid(alpha * gate)

    return activation


def _situ(gate, up):
    return 2 * torch.tanh(gate / 2) * torch.sigmoid(gate) * 1.5 * torch.tanh(up / 1.5)


@dataclass(frozen=True)
class Family:
    settings: dict
    activation: object = _swiglu
    names: tuple = ("gate_proj", "up_proj", "down_proj")
    stacked: bool = False
    transposed: bool = False
    interleaved: bool = False
    biased: bool = False
    weight_on_input: bool = False


_W132 = ("w1", "w3", "w2")
FAMILIES = {
    "qwen3_moe": Family({"hidden_act": "silu"}),
    "mixtral": Family({"hidden_act": "silu"}, names=_W132),
    "gemma4": Family(
        {"hidden_activation": "gelu_pytorch_tanh"},
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    ),
    "nemotron_h": Family(
        {"mlp_hidden_act": "relu2"}, lambda _, up: up.relu() ** 2, ("", "up_proj", "down_proj")
    ),
    "deepseek_v4": Family({"hidden_act": "silu", "swiglu_limit": 1.5}, _clamped(1, 0, 1.5), _W132),
    "minimax_m3_vl": Family(
        {"hidden_act": "silu", "swiglu_alpha": 1.702, "swiglu_limit": 2},
        _clamped(1.702, 1, 2),
        _W132,
    ),
    "kimi_linear": Family(
        {"hidden_act": "situ", "activation_situ_beta": 2, "activation_situ_linear_beta": 1.5},
        _situ,
        _W132,
    ),
    "qwen3_5_moe": Family({"hidden_act": "silu"}, stacked=True),
    "qwen3_vl_moe": Family({"hidden_act": "silu"}, stacked=True, transposed=True),
    "llama4": Family({"hidden_act": "silu"}, stacked=True, transposed=True, weight_on_input=True),
    "gpt_oss": Family(
        {"hidden_act": "silu", "swiglu_limit": 1.0},
        _clamped(1.702, 1, 1),
        stacked=True,
        transposed=True,
        interleaved=True,
        biased=True,
    ),
    "not_yet_released": Family({"hidden_act": "gelu"}, lambda gate, up: F.gelu(gate) * up),
}


class Layer:
    """`plain` gives gate and up one global scale, and every block a power of two."""

    def __init__(self, producer, model_type, experts, hidden, intermediate, plain=True, seed=0):
        self.producer, self.family = PRODUCERS[producer], FAMILIES[model_type]
        self.model_type, self.plain = model_type, plain
        self.experts, self.hidden, self.intermediate = experts, hidden, intermediate
        self._random = torch.Generator().manual_seed(seed)
        self.weights, self.biases, self._stored = {}, {}, {}
        gains = 0.5 + torch.rand(3, experts, generator=self._random)
        if plain or self.family.stacked:
            gains[0] = gains[1]
        for role, gain, name in zip(("gate", "up", "down"), gains, self.family.names, strict=True):
            if name:
                size = (hidden, intermediate) if role == "down" else (intermediate, hidden)
                self._make(role, gain, *size)

    def _make(self, role, gain, rows, columns):
        producer, shape = self.producer, (self.experts, rows, columns)
        if producer.format.endswith("fp4"):
            nibbles = torch.randint(16, shape, generator=self._random, dtype=_U8)
            codes = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(producer.fp4_dtype)
            values = _E2M1[nibbles.long()]
        elif producer.format in INT4_GROUPS:
            nibbles = torch.randint(16, shape, generator=self._random, dtype=torch.int32)
            codes = sum(nibbles[..., n::8] << 4 * n for n in range(8))
            values = nibbles - 8.0
        else:
            codes = (3 * torch.randn(shape, generator=self._random)).to(_E4M3)
            values = codes.float()
        stored, size = {producer.weight: codes}, 1 / (3 * columns**0.5)
        if producer.scale:
            height, width = BLOCKS.get(producer.format, (1, columns))
            grid = (self.experts, -(-rows // height), -(-columns // width))
            scales = 0.5 + torch.rand(grid, generator=self._random) * 2
            scales *= 1 if producer.global_scale else size
            if self.plain or producer.scale_dtype in (_U8, _E8M0):
                scales = scales.log2().round().exp2()
            dtype = _E8M0 if producer.scale_dtype == _U8 else producer.scale_dtype
            stored[producer.scale] = (scales := scales.to(dtype)).view(producer.scale_dtype)
            wide = scales.float().repeat_interleave(height, 1).repeat_interleave(width, 2)
            values = values * wide[:, :rows, :columns]
        if producer.flat_scales:
            stored[producer.scale] = stored[producer.scale][..., 0]
        scalars = {producer.global_scale: gain * size, producer.input_scale: gain / 100}
        for suffix, scalar in scalars.items():
            if suffix:
                stored[suffix] = 1 / scalar if producer.reciprocal else scalar
        if producer.global_scale:
            values = values * (gain * size)[:, None, None]
        self.biases[role] = torch.zeros(self.experts, rows)
        if self.family.biased:
            stored["bias"] = torch.randn(self.experts, rows, generator=self._random).bfloat16()
            self.biases[role] = stored["bias"]
        self.weights[role], self._stored[role] = values.double(), stored

    def tensors(self):
        spelled = self._stacks() if self.family.stacked else self._matrices()
        return {f"{PREFIX}.{name}": t.contiguous().clone() for name, t in spelled}

    def _matrices(self):
        names = dict(zip(("gate", "up", "down"), self.family.names, strict=True))
        for role, stored in self._stored.items():
            for suffix, stack in stored.items():
                if suffix == self.producer.scale and self.producer.spare_axes:
                    stack = stack[:, :, None, :, None]
                elif stack.ndim == 1 and self.producer.reciprocal:
                    stack = stack[:, None]
                for expert, tensor in enumerate(stack):
                    yield f"{expert}.{names[role]}.{suffix}", tensor

    def _stacks(self):
        gate, up, down = (self._stored[role] for role in ("gate", "up", "down"))
        axis = 2 if self.family.interleaved else 1
        fused = {
            suffix: t if t.ndim == 1 else torch.stack([t, up[suffix]], axis).flatten(1, 2)
            for suffix, t in gate.items()
        }
        for stem, stored in (("gate_up_proj", fused), ("down_proj", down)):
            for suffix, stack in stored.items():
                if suffix == "blocks":
                    stack = stack.unflatten(-1, (-1, 16))
                elif stack.ndim == 3 and self.family.transposed and suffix != "scales":
                    stack = stack.mT
                elif stack.ndim == 1 and self.producer.spare_axes:
                    stack = stack[:, None, None]
                yield stem if suffix == "weight" else f"{stem}_{suffix}", stack

    def write(self, folder):
        folder.mkdir()
        router = torch.randn(self.experts, self.hidden, generator=self._random)
        tensors = self.tensors() | {"model.layers.0.mlp.gate.weight": router}
        save_file(tensors, folder / "model.safetensors")
        config = self.family.settings | {
            "model_type": self.model_type,
            "num_hidden_layers": 1,
            "num_experts": self.experts,
            "hidden_size": self.hidden,
            "moe_intermediate_size": self.intermediate,
            "quantization_config": self.producer.section,
        }
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def tokens(self):
        """Hidden states, and routes that send each token to every expert."""
        hidden = torch.randn(4, self.hidden, generator=self._random)
        weights = 0.5 + torch.rand(4, self.experts, generator=self._random)
        return hidden, torch.arange(self.experts).expand(4, -1), weights

    def output(self, tokens, experts=None, columns=None, down_bias=True):
        """In float64: what these experts add through these intermediate columns."""
        hidden, _, weights = tokens
        total = torch.zeros(hidden.shape, dtype=torch.float64)
        kept = slice(*columns) if columns else slice(None)
        for e in range(*experts) if experts else range(self.experts):
            weight = weights[:, e, None].double()
            before, after = (weight, 1) if self.family.weight_on_input else (1, weight)
            x = hidden.double() * before
            gate, up = (
                x @ self.weights[role][e].T + self.biases[role][e] if role in self.weights else None
                for role in ("gate", "up")
            )
            y = self.family.activation(gate, up)[:, kept] @ self.weights["down"][e, :, kept].T
            total += (y + self.biases["down"][e] * down_bias) * after
        return total
