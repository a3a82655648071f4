"""NVIDIA Model Optimizer's calibration and Hugging Face exporter."""

import copy

import modelopt
import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization import qtensor

from .models import VOCABULARY

if modelopt.__version__.startswith("0.37"):
    # Asks CUDA for the device, to pick a TensorRT-LLM shortcut that an export does not use.
    qtensor.nvfp4_tensor.fp4_compatible = lambda: False


def export(source, out, scheme, skip=(), nvfp4=None, file_size=None):
    """`skip` are patterns of modules to leave alone; those matching `nvfp4` get that format."""
    settings = copy.deepcopy(getattr(mtq, scheme))
    for pattern in skip:
        settings["quant_cfg"].append({"quantizer_name": pattern, "enable": False})
    if nvfp4:
        settings["quant_cfg"] += [
            rule | {"quantizer_name": nvfp4 + rule["quantizer_name"][1:]}
            for rule in mtq.NVFP4_DEFAULT_CFG["quant_cfg"]
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer")
        ]
    (architecture,) = transformers.AutoConfig.from_pretrained(source).architectures
    model = getattr(transformers, architecture).from_pretrained(source, dtype=torch.bfloat16)
    text = torch.randint(3, VOCABULARY, (4, 32))
    mtq.quantize(model, settings, lambda model: model(text, use_cache=False))
    limit = {"max_shard_size": file_size} if file_size else {}
    export_hf_checkpoint(model, export_dir=out, **limit)


def dequantize(parts, shape):
    if "" in parts:  # stacked experts, stored [E, in, out]
        codes, scale = (parts[key] for key in ("", "weight_scale"))
        codes, scale = codes.mT.contiguous(), scale.mT.contiguous() if scale.ndim else scale
    else:
        codes, scale = parts["weight"], parts["weight_scale"]

    def decode(kind, **arguments):
        return kind(shape, torch.float32, codes).dequantize(torch.float32, **arguments)

    if "weight_scale_2" in parts:
        second = parts["weight_scale_2"]
        return decode(qtensor.NVFP4QTensor, scale=scale, double_scale=second, block_sizes={-1: 16})
    if codes.dtype == torch.uint8:
        return decode(qtensor.MXFP4QTensor, scale=scale, block_sizes={-1: 32})
    if scale.dtype == torch.uint8:
        return decode(qtensor.MXFP8QTensor, scale=scale)
    if scale.ndim == 1:
        return decode(qtensor.FP8QTensor, scale=scale[:, None])
    if scale.ndim:
        grid = scale.reshape(shape[0] // 128, shape[1] // 128)
        return decode(qtensor.FP8QTensor, scale=grid, block_sizes={-2: 128, -1: 128})
    return decode(qtensor.FP8QTensor, scale=scale)
