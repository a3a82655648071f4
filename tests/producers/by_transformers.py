"""Native block FP8, as DeepSeek and Qwen publish it, by transformers' conversion operations.

transformers quantizes a whole model only on a GPU. So its operation makes the codes, the scales
and their names, and this module picks the matrices and writes the file.
"""

import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer


def export(source, out, scheme, float_scales=False, matrices="_proj"):
    """The tensors whose names have the pattern `matrices` are quantized."""
    tensors = load_file(source / "model.safetensors")
    routers = [name.removesuffix(".weight") for name in tensors if name.endswith(".gate.weight")]
    config = transformers.AutoConfig.from_pretrained(source)
    config.quantization_config = transformers.FineGrainedFP8Config(
        scale_fmt=scheme, modules_to_not_convert=[*routers, "lm_head"]
    )
    operation = Fp8Quantize(FineGrainedFP8HfQuantizer(config.quantization_config))
    tensors |= operation.convert(
        {name: t for name, t in tensors.items() if re.search(matrices, name)}
    )
    if float_scales:
        tensors |= {name: t.float() for name, t in tensors.items() if name.endswith("_scale_inv")}
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    config.save_pretrained(out)


def dequantize(parts, shape):
    codes, scales = (parts[key] for key in sorted(parts))  # a stack's codes have no suffix
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
