"""Random quantized matrices as each producer stores them, with their real values."""

import torch

E4M3 = torch.float8_e4m3fn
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


def modelopt(algorithm, **more):
    return lambda kept: {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": kept} | more


def native_fp8(kept):
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": kept,
    }


def compressed_tensors(kept):
    fp4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    group = {"targets": ["Linear"], "weights": fp4, "input_activations": fp4 | {"dynamic": "local"}}
    return {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "config_groups": {"group_0": group},
        "ignore": kept,
    }


# A dialect's matrix maker, and its quantization_config given the modules kept in BF16.
DIALECTS = {
    "nvfp4": (nvfp4, modelopt("NVFP4", group_size=16)),
    "nvfp4_compressed": (nvfp4_compressed, compressed_tensors),
    "fp8_tensor": (fp8_tensor, modelopt("FP8")),
    "fp8_tensor_small_codes": (fp8_tensor_small_codes, modelopt("FP8")),
    "fp8_block": (fp8_block, native_fp8),
    "fp8_block_dead": (fp8_block_dead, native_fp8),
    "fp8_block_ue8m0": (fp8_block_ue8m0, native_fp8),
    "fp8_block_modelopt": (fp8_block_modelopt, modelopt("FP8_PB_WO")),
    "mxfp4": (mxfp4, lambda kept: {"quant_method": "mxfp4", "modules_to_not_convert": kept}),
    "mxfp4_modelopt": (mxfp4, modelopt("MXFP4", group_size=32)),
    "mxfp8": (mxfp8, modelopt("MXFP8", group_size=32)),
}
