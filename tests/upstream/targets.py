"""What each kernel takes, under the names of a rank's tensors."""

from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from flashinfer.fused_moe import core, prepare

from . import arrange

E4M3 = torch.float8_e4m3fn


def expected_tensors(layer, backend, arch, engine, *, rank=0, moe_tp=1, moe_ep=1):
    build, gated_step, ungated_step, hidden_step = _TARGETS[backend, layer.format]
    step = gated_step if layer.gate else ungated_step
    tensors = build(layer.share(rank, moe_tp, moe_ep, step, hidden_step), arch, engine)
    if "fp8" in layer.format:
        for name in ("gemm1_weights", "gemm2_weights"):
            tensors[name] = tensors[name].view(E4M3)
    if layer.format == "nvfp4" or (backend, layer.format) == ("trtllm", "mxfp4"):
        for name in ("gemm1_weights_scale", "gemm2_weights_scale"):
            tensors[name] = tensors[name].view(E4M3)
    return tensors


def _trtllm(layer, arch, engine):
    tensors = _joined(layer, layer.up, layer.gate, torch.float32) | _clamp(layer)
    if layer.up.multiplier is not None:
        tensors |= _scalars(layer)
        tensors |= _in_accumulator_units(layer)
    for name in [name for name in tensors if "weights" in name or "bias" in name]:
        block = {"nvfp4": 16}.get(layer.format, 32) if name.endswith("scale") else None
        if name.startswith("gemm1"):
            tensors[name] = arrange.gemm1_rows(tensors[name], layer.gate is not None, block)
        else:
            tensors[name] = arrange.gemm2_rows(tensors[name], block)
    return _applying(arrange.swizzled, "weights_scale", tensors)


def _trtllm_fp8_block(layer, arch, engine):
    tensors = _joined(layer, layer.up, layer.gate)
    if engine == "vllm":
        return _applying(arrange.shuffled_block_major, "weights", tensors)
    return tensors


def _trtllm_int4(layer, arch, engine):
    tensors = _joined(layer, layer.up, layer.gate)
    for name, tensor in tensors.items():
        block = 32 if name.endswith("scale") else None
        rows = partial(arrange.gemm1_rows, gated=True) if "gemm1" in name else arrange.gemm2_rows
        tensor = rows(tensor, values_per_scale=block)
        if block:
            tensors[name] = arrange.swizzled(tensor).flatten(1)
        else:
            signed = (tensor - 8) & 15 | (tensor & 240) - 128
            tensors[name] = torch.stack([core.convert_to_block_layout(m, 128) for m in signed])
    return tensors


def _portable(layer, arch, engine):
    """No upstream function makes these: tests/engines holds them to the engines' own loaders."""
    tensors = _joined(layer, layer.gate, layer.up, torch.float32)
    if layer.up.multiplier is not None:
        tensors["gemm1_global_scale"] = layer.up.multiplier
        tensors["gemm2_global_scale"] = layer.down.multiplier
    return tensors


def _cutlass(layer, arch, engine):
    tensors = _joined(layer, layer.up, layer.gate, torch.bfloat16) | _clamp(layer)
    if layer.up.multiplier is not None:
        tensors |= _scalars(layer)
    if layer.format == "fp8_block":
        return tensors
    if (layer.format, arch) == ("mxfp4", "sm90"):
        tensors = _applying(arrange.sm90_interleaved, "weights", tensors)
        return _applying(arrange.sm90_folded, "weights_scale", tensors)
    return _applying(arrange.swizzled, "weights_scale", tensors)


def _deepgemm(layer, arch, engine):
    tensors = _joined(layer, layer.gate, layer.up, torch.float32) | _clamp(layer)
    if arch == "sm100":
        for gemm in ("gemm1", "gemm2"):
            name, rows = f"{gemm}_weights_scale", tensors[f"{gemm}_weights"].shape[1]
            tensors[name] = arrange.packed_ue8m0(tensors[name], rows)
    return tensors


def _cutile(layer, arch, engine):
    joined = _joined(layer, layer.up, layer.gate)
    # On an sm90 device this step leaves the scales alone; on the CPU it would swizzle for sm120.
    with mock.patch.object(prepare, "_prepare_cutile_fp4_scales", lambda scales, **_: scales):
        prepared = prepare.prepare_cutile_nvfp4_weights(
            joined["gemm1_weights"],
            joined["gemm1_weights_scale"].view(E4M3),
            layer.up.multiplier,
            joined["gemm2_weights"],
            joined["gemm2_weights_scale"].view(E4M3),
            layer.down.multiplier,
            num_local_experts=len(layer.up.codes),
            hidden_size=layer.down.codes.shape[1],
            intermediate_size=layer.up.codes.shape[1],
            activation_type=core.ActivationType["Swiglu" if layer.gate else "Relu2"],
        )
    one = torch.tensor(1.0)  # its activations stay in BF16
    tensors = _scalars(replace(layer, a1=one, a2=one)) | _clamp(layer)
    del tensors["a1_gscale"], tensors["a2_gscale"]
    for n in (1, 2):
        tensors[f"gemm{n}_weights"] = prepared[f"w{n}"]
        tensors[f"gemm{n}_weights_scale"] = prepared[f"w{n}_scale"]
    return tensors


def _joined(layer, first, second, bias_type=None):
    tensors = {}
    for gemm, halves in (("gemm1", (first, second)), ("gemm2", (layer.down,))):
        for name, part in (("weights", "codes"), ("weights_scale", "scales"), ("bias", "bias")):
            if getattr(layer.up, part) is not None:
                joined = torch.cat([getattr(half, part) for half in halves if half], dim=1)
                tensors[f"{gemm}_{name}"] = joined.to(bias_type) if part == "bias" else joined
    return tensors


def _applying(function, suffix, tensors):
    return {name: function(t) if name.endswith(suffix) else t for name, t in tensors.items()}


def _clamp(layer):
    names = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")
    if layer.clamp is None:
        return {}
    shape = (len(layer.up.codes),)
    return {name: torch.full(shape, value) for name, value in zip(names, layer.clamp, strict=True)}


def _accumulator_scales(layer):
    """What turns the raw products of gate, up and down into real values."""
    gate = layer.gate or layer.up
    return (
        gate.multiplier * layer.a1,
        layer.up.multiplier * layer.a1,
        layer.down.multiplier * layer.a2,
    )


def _scalars(layer):
    gate, up, down = _accumulator_scales(layer)
    up = up if layer.gate else torch.ones_like(up)
    return {
        "output1_scale_scalar": up * (1 / layer.a2),
        "output1_scale_gate_scalar": gate,
        "output2_scale_scalar": down,
        "a1_gscale": 1 / layer.a1,
        "a2_gscale": 1 / layer.a2,
    }


def _in_accumulator_units(layer):
    """trtllm-gen adds biases and clamps before it dequantizes."""
    gate, up, down = _accumulator_scales(layer)
    tensors = {}
    if layer.clamp:
        plain = _clamp(layer)
        tensors["gemm1_beta"] = plain["gemm1_beta"] / up
        tensors["gemm1_clamp_limit"] = plain["gemm1_clamp_limit"] / gate
    if layer.up.bias is not None:
        halves = (layer.up.bias / up[:, None], layer.gate.bias / gate[:, None])
        tensors["gemm1_bias"] = torch.cat(halves, dim=1)
        tensors["gemm2_bias"] = layer.down.bias / down[:, None]
    return tensors


# The builder, and what the gated intermediate, ungated intermediate and hidden sizes are padded to.
_TARGETS = {
    ("trtllm", "nvfp4"): (_trtllm, 64, 128, 256),
    ("trtllm", "mxfp4"): (_trtllm, 128, 128, 256),
    ("trtllm", "mxfp8"): (_trtllm, 128, 128, 256),
    ("trtllm", "fp8_block"): (_trtllm_fp8_block, 128, None, 128),
    ("trtllm", "fp8_tensor"): (_trtllm, 64, 128, 128),
    ("trtllm", "int4"): (_trtllm_int4, 256, None, 256),
    ("cutlass", "nvfp4"): (_cutlass, 64, 128, 128),
    ("cutlass", "mxfp4"): (_cutlass, 128, 128, 128),
    ("cutlass", "mxfp8"): (_cutlass, 128, 128, 128),
    ("cutlass", "fp8_block"): (_cutlass, 128, 128, 128),
    ("cutlass", "fp8_tensor"): (_cutlass, 16, 16, 16),
    ("deepgemm", "mxfp4"): (_deepgemm, 128, 128, 128),
    ("deepgemm", "mxfp8"): (_deepgemm, 128, 128, 128),
    ("deepgemm", "fp8_block"): (_deepgemm, 128, 128, 128),
    ("cutile", "nvfp4"): (_cutile, 64, 64, 64),
    ("portable", "nvfp4"): (_portable, 128, 128, 16),
    ("portable", "mxfp4"): (_portable, 128, 128, 32),
    ("portable", "mxfp8"): (_portable, 128, 128, 32),
    ("portable", "fp8_block"): (_portable, 128, 128, 128),
    ("portable", "fp8_tensor"): (_portable, 128, 128, 1),
    ("portable", "fp8_channel"): (_portable, 128, 128, 1),
    ("portable", "int4"): (_portable, 256, 256, 32),
    ("portable", "int4_g16"): (_portable, 128, 128, 16),
    ("portable", "int4_g64"): (_portable, 128, 128, 64),
    ("portable", "int4_g128"): (_portable, 128, 128, 128),
    ("portable", "int4_g256"): (_portable, 256, 256, 256),
}
