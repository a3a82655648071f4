"""gpt-oss's own MXFP4: quantized by ModelOpt, read back by transformers' loader for that model."""

import json

import torch
from modelopt.torch.quantization.qtensor import MXFP4QTensor
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

_UNQUANTIZED = [
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
]


def export(source, out, scheme):
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        stack = tensors.pop(name).mT.contiguous()  # [E, out, in]
        codes, scales = MXFP4QTensor.quantize(stack, block_size=32)
        tensors[f"{name}_blocks"] = codes._quantized_data.reshape(*stack.shape[:2], -1, 16)
        tensors[f"{name}_scales"] = scales.reshape(*stack.shape[:2], -1)
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"modules_to_not_convert": _UNQUANTIZED, "quant_method": scheme}
    (out / "config.json").write_text(json.dumps(config, indent=2))


def dequantize(parts, shape):
    return convert_moe_packed_tensors(parts["blocks"], parts["scales"], dtype=torch.float32).mT
