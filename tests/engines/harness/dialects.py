"""Random quantized matrices as each producer stores them, with their real values."""

from functools import partial

import torch

E4M3 = torch.float8_e4m3fn
_NOT_EXPERTS = ("attn", "shared_expert", "head", "routed_expert_", "vision", "mm_proj")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def decode_fp4(packed):
    return torch.stack([E2M1[(packed & 15).long()], E2M1[(packed >> 4).long()]], -1).flatten(-2)


def spread(scales, rows, columns):
    """Block scales, repeated until there is one for each element of a [rows, columns] matrix."""
    scales = scales.repeat_interleave(rows // scales.shape[-2], -2)
    return scales.repeat_interleave(columns // scales.shape[-1], -1)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def fp8_codes(rows, columns):
    """No code is near zero: the engines pass per-tensor FP8 through float16, which moves those."""
    signs = random_bytes(rows, columns, high=2) << 7
    return (random_bytes(rows, columns, low=0x48, high=0x7F) | signs).view(E4M3)


def input_scale():
    return 0.01 + 0.01 * torch.rand(())


# Each dialect makes one matrix of a given overall size: its tensors by suffix, and its values.
def nvfp4(rows, columns, size):
    codes = random_bytes(rows, columns // 2)
    scales = random_bytes(rows, columns // 16, low=0x60, high=0x7F).view(E4M3)
    tensors = {
        "weight": codes,
        "weight_scale": scales,
        "weight_scale_2": size / 500,
        "input_scale": input_scale(),
    }
    values = decode_fp4(codes) * spread(scales.float(), rows, columns)
    return tensors, values * tensors["weight_scale_2"]


def nvfp4_compressed(rows, columns, size):
    tensors, values = nvfp4(rows, columns, size)
    return {
        "weight_packed": tensors["weight"],
        "weight_scale": tensors["weight_scale"],
        "weight_global_scale": 1 / tensors["weight_scale_2"].reshape(1),
        "input_global_scale": torch.tensor([64.0]),
    }, values


def fp8_tensor(rows, columns, size):
    codes, scale = fp8_codes(rows, columns), size / 150
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.013)}
    return tensors, codes.float() * scale


def fp8_tensor_small_codes(rows, columns, size):
    tensors, _ = fp8_tensor(rows, columns, size / 20)
    tensors["weight"].view(torch.uint8)[:, ::2] &= 0x87
    return tensors, tensors["weight"].float() * tensors["weight_scale"]


def fp8_block(rows, columns, size):
    codes = fp8_codes(rows, columns)
    scales = size / 150 * (0.5 + torch.rand(rows // 128, columns // 128))
    values = codes.float() * spread(scales, rows, columns)
    return {"weight": codes, "weight_scale_inv": scales}, values


def fp8_block_dead(rows, columns, size):
    """With a block as in a dead expert of a published model."""
    tensors, values = fp8_block(rows, columns, size)
    tensors["weight_scale_inv"][0, 0] = 1e-23
    values[:128, :128] = 0
    return tensors, values


def fp8_block_ue8m0(rows, columns, size):
    codes = fp8_codes(rows, columns)
    codes.view(torch.uint8)[:128, :128] &= 0xEF  # a block that does not use its whole range
    scales = 2.0 ** -torch.randint(10, 13, (rows // 128, columns // 128))
    values = codes.float() * spread(scales, rows, columns)
    return {"weight": codes, "weight_scale_inv": scales}, values


def fp8_block_modelopt(rows, columns, size):
    tensors, values = fp8_block(rows, columns, size)
    scales = tensors["weight_scale_inv"][:, None, :, None]
    return {"weight": tensors["weight"], "weight_scale": scales}, values


def mxfp4(rows, columns, size):
    codes = random_bytes(rows, columns // 2)
    scales = random_bytes(rows, columns // 32, low=120, high=125)
    values = decode_fp4(codes) * spread(2 ** (scales - 127.0), rows, columns)
    return {"weight": codes, "weight_scale": scales}, values


def mxfp8(rows, columns, size):
    codes = fp8_codes(rows, columns)
    scales = random_bytes(rows, columns // 32, low=114, high=118)
    values = codes.float() * spread(2 ** (scales - 127.0), rows, columns)
    return {"weight": codes, "weight_scale": scales}, values


def nvfp4_w4a16(rows, columns, size):
    tensors, values = nvfp4(rows, columns, size)
    del tensors["input_scale"]
    return tensors, values


def fp8_channel(rows, columns, size):
    codes, scales = fp8_codes(rows, columns), (size / 150 * (0.5 + torch.rand(rows, 1))).bfloat16()
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales


def fp8_channel_modelopt(rows, columns, size):
    tensors, values = fp8_channel(rows, columns, size)
    return tensors | {"weight_scale": tensors["weight_scale"].float().flatten()}, values


def int4(rows, columns, size, group=32):
    nibbles = torch.randint(16, (rows, columns), dtype=torch.int32)
    scales = (size / 5 * (0.5 + torch.rand(rows, columns // group))).bfloat16()
    return {
        "weight_packed": sum(nibbles[:, n::8] << 4 * n for n in range(8)),
        "weight_scale": scales,
        "weight_shape": torch.tensor([rows, columns]),
    }, (nibbles - 8) * spread(scales.float(), rows, columns)


def respelled(make, **suffixes):
    def matrix(rows, columns, size):
        tensors, values = make(rows, columns, size)
        return {suffixes.get(suffix, suffix): t for suffix, t in tensors.items()}, values

    return matrix


def modelopt(algorithm, **more):
    return lambda kept: {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": kept} | more


def native_fp8(kept):
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": kept or [],
    }


def compressed_tensors(format, bits, type, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": type} | weights}
    group["input_activations"] = inputs and {"num_bits": bits, "type": type} | inputs
    return lambda kept: {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": kept or [f"re:.*{name}.*" for name in _NOT_EXPERTS],
    }


def groups_of(size, strategy="group", **more):
    return {"strategy": strategy, "group_size": size} | more


def quark_mxfp4(kept):
    fp4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    both = {"weight": fp4 | {"is_dynamic": False}, "input_tensors": fp4 | {"is_dynamic": True}}
    return {
        "quant_method": "quark",
        "global_quant_config": both,
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "export": {"pack_method": "reorder", "kv_cache_group": []},
        "exclude": kept,
    }


_NVFP4 = groups_of(16, "tensor_group")
_BLOCKS = {"strategy": "block", "block_structure": [128, 128]}
_EXPONENTS = groups_of(32, scale_dtype="torch.uint8")

# A dialect's matrix maker, and its quantization_config given the modules kept in BF16.
# None stands for all but the experts, where the dialect can say that.
DIALECTS = {
    "nvfp4": (nvfp4, modelopt("NVFP4", group_size=16)),
    "nvfp4_compressed": (
        nvfp4_compressed,
        compressed_tensors(
            "nvfp4-pack-quantized", 4, "float", _NVFP4, _NVFP4 | {"dynamic": "local"}
        ),
    ),
    "nvfp4_w4a16": (nvfp4_w4a16, modelopt("W4A16_NVFP4", group_size=16)),
    "fp8_tensor": (fp8_tensor, modelopt("FP8")),
    "fp8_tensor_small_codes": (fp8_tensor_small_codes, modelopt("FP8")),
    "fp8_block": (fp8_block, native_fp8),
    "fp8_block_dead": (fp8_block_dead, native_fp8),
    "fp8_block_ue8m0": (fp8_block_ue8m0, native_fp8),
    "fp8_block_modelopt": (fp8_block_modelopt, modelopt("FP8_PB_WO")),
    "mxfp4": (mxfp4, lambda kept: {"quant_method": "mxfp4", "modules_to_not_convert": kept}),
    "mxfp4_modelopt": (mxfp4, modelopt("MXFP4", group_size=32)),
    "mxfp4_compressed": (
        respelled(mxfp4, weight="weight_packed"),
        compressed_tensors("mxfp4-pack-quantized", 4, "float", _EXPONENTS),
    ),
    "mxfp4_deepseek": (mxfp4, lambda kept: native_fp8(kept) | {"scale_fmt": "ue8m0"}),
    "mxfp4_ling": (
        respelled(mxfp4, weight_scale="weight_scale_inv"),
        lambda kept: native_fp8(kept) | {"routed_experts_quant_method": "mxfp4"},
    ),
    "mxfp4_quark": (mxfp4, quark_mxfp4),
    "mxfp8": (mxfp8, modelopt("MXFP8", group_size=32)),
    "fp8_block_compressed": (
        respelled(fp8_block, weight_scale_inv="weight_scale"),
        compressed_tensors("float-quantized", 8, "float", _BLOCKS, groups_of(128, dynamic=True)),
    ),
    "fp8_tensor_compressed": (
        fp8_tensor,
        compressed_tensors("float-quantized", 8, "float", *[{"strategy": "tensor"}] * 2),
    ),
    "fp8_channel": (
        fp8_channel,
        compressed_tensors(
            "float-quantized",
            8,
            "float",
            {"strategy": "channel"},
            {"strategy": "token", "dynamic": True},
        ),
    ),
    "fp8_channel_modelopt": (fp8_channel_modelopt, modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    "int4": (int4, compressed_tensors("pack-quantized", 4, "int", groups_of(32))),
    "int4_g128": (
        partial(int4, group=128),
        compressed_tensors("pack-quantized", 4, "int", groups_of(128)),
    ),
}
