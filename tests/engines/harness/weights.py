"""The experts that a MoE kernel's arguments describe.

Nothing of moeconv is used. Layouts are undone by passing positions through FlashInfer's functions.
"""

from dataclasses import dataclass

import torch

from tests.engines.harness.device import interleave_scales
from tests.engines.harness.dialects import E4M3, decode_fp4, spread


def unshuffle(stored, gated=False, tile=128):
    """Rows [E, R, ...] in the order they had before trtllm-gen's permutation."""
    from flashinfer import reorder_rows_for_gated_act_gemm, shuffle_matrix_a

    rows = torch.arange(stored.shape[1])[:, None]
    rows = shuffle_matrix_a(reorder_rows_for_gated_act_gemm(rows) if gated else rows, tile)
    return stored[:, rows.flatten().argsort()]


def block_scales(stored, weights, block):
    """The value of the scale of each weight, from tiles of 128 x 4 bytes."""
    experts, rows, columns = weights.shape
    sources = interleave_scales(torch.arange(rows * columns // block).reshape(rows, -1))
    raw = stored.view(torch.uint8).reshape(experts, -1)[:, sources.argsort()]
    values = raw.view(E4M3).float() if block == 16 else 2 ** (raw - 127.0)
    return spread(values.reshape(experts, rows, -1), rows, columns)


def scaled(weights, scales):
    """The kernels tell NVFP4 from MXFP4 by the number of scales."""
    return weights * block_scales(scales, weights, weights.numel() // scales.nbytes)


@dataclass
class Experts:
    """y = down(activation(gate_scale * gate, up) * up_scale) * down_scale, biases included."""

    first: int
    fc1: torch.Tensor  # [E, 2I, H], up before gate
    fc2: torch.Tensor
    fc1_bias: torch.Tensor | None = None
    fc2_bias: torch.Tensor | None = None
    gate_scale: torch.Tensor | None = None
    up_scale: torch.Tensor | None = None
    down_scale: torch.Tensor | None = None
    alpha: torch.Tensor | None = None
    beta: torch.Tensor | None = None
    limit: torch.Tensor | None = None


def activation(arguments):
    from flashinfer import ActivationType

    return ActivationType(arguments.get("activation_type", ActivationType.Swiglu)).name


def is_gated(arguments):
    return activation(arguments) != "Relu2"


def read_trtllm_fp4(a):
    fc1_bias, fc2_bias = a["gemm1_bias"], a["gemm2_bias"]
    return Experts(
        a["local_expert_offset"],
        unshuffle(scaled(decode_fp4(a["gemm1_weights"]), a["gemm1_weights_scale"]), is_gated(a)),
        unshuffle(scaled(decode_fp4(a["gemm2_weights"]), a["gemm2_weights_scale"])),
        None if fc1_bias is None else unshuffle(fc1_bias, gated=True),
        None if fc2_bias is None else unshuffle(fc2_bias),
        a["output1_scale_gate_scalar"],
        a["output1_scale_scalar"],
        a["output2_scale_scalar"],
        a["gemm1_alpha"],
        a["gemm1_beta"],
        a["gemm1_clamp_limit"],
    )


def read_trtllm_fp8_block(a):
    def matrix(name, gated):
        weights, scales = a[name].float(), a[f"{name}_scale"]
        if scales.dtype == torch.uint8:
            return unshuffle(scaled(weights, scales), gated and is_gated(a))
        if a["weight_layout"] == 2:  # BlockMajorK: [E, K/128, R, 128]
            weights = weights.transpose(1, 2).flatten(2)
        if a["use_shuffled_weight"]:
            weights = unshuffle(weights, tile=64)
        return weights * spread(scales, *weights.shape[1:])

    fc1, fc2 = matrix("gemm1_weights", True), matrix("gemm2_weights", False)
    clamp = {name: a[f"gemm1_{name}"] for name in ("alpha", "beta")}
    return Experts(a["local_expert_offset"], fc1, fc2, limit=a["gemm1_clamp_limit"], **clamp)


def read_trtllm_fp8_tensor(a):
    return Experts(
        a["local_expert_offset"],
        unshuffle(a["gemm1_weights"].float(), is_gated(a)),
        unshuffle(a["gemm2_weights"].float()),
        gate_scale=a["output1_scales_gate_scalar"],
        up_scale=a["output1_scales_scalar"],
        down_scale=a["output2_scales_scalar"],
    )


def read_trtllm_int4(a):
    def matrix(name, gated):
        packed = a[name].transpose(1, 2).flatten(2).view(torch.int8)  # from BlockMajorK
        weights = torch.stack([packed << 4 >> 4, packed >> 4], -1).flatten(-2).float()
        experts, rows, columns = weights.shape
        sources = interleave_scales(torch.arange(rows * columns // 32).reshape(rows, -1))
        scales = a[f"{name}_scale"].reshape(experts, -1)[:, sources.argsort()].float()
        return unshuffle(weights * spread(scales.reshape(experts, rows, -1), rows, columns), gated)

    fc1, fc2 = matrix("gemm1_weights", True), matrix("gemm2_weights", False)
    return Experts(a["local_expert_offset"], fc1, fc2)


def read_cutlass(a):
    fc1, fc2, scales = a["fc1_expert_weights"], a["fc2_expert_weights"], a["quant_scales"]
    if a["use_w4_group_scaling"]:
        raise NotImplementedError("compare these arguments with a stock load's instead")
    if fc1.dtype == torch.int64:
        fc1, fc2 = decode_fp4(fc1.view(torch.uint8)), decode_fp4(fc2.view(torch.uint8))
    experts = Experts(
        a["ep_rank"] * len(fc1),
        fc1.float(),
        fc2.float(),
        a["fc1_expert_biases"],
        a["fc2_expert_biases"],
        alpha=a["swiglu_alpha"],
        beta=a["swiglu_beta"],
        limit=a["swiglu_limit"],
    )
    if a["use_deepseek_fp8_block_scale"]:
        experts.fc1 *= spread(scales[0], *fc1.shape[1:])
        experts.fc2 *= spread(scales[1], *fc2.shape[1:])
        return experts
    if a["use_mxfp8_act_scaling"]:
        experts.fc1, experts.fc2 = scaled(fc1, scales[0]), scaled(fc2, scales[2])
        return experts
    if len(scales) == 6:
        _, fc1_scales, fc1_scale, fc2_gain, fc2_scales, fc2_scale = scales
        experts.fc1, experts.fc2 = scaled(fc1, fc1_scales), scaled(fc2, fc2_scales)
    else:
        fc1_scale, fc2_gain, fc2_scale, _ = scales
    experts.gate_scale = fc1_scale
    experts.up_scale = (fc1_scale if is_gated(a) else torch.ones_like(fc1_scale)) * fc2_gain
    experts.down_scale = fc2_scale
    return experts


def read_deepgemm(a):
    def matrix(name):
        codes, scales = a[name], a[f"{name}_scales"]
        weights = codes.float() if codes.dtype == E4M3 else decode_fp4(codes.view(torch.uint8))
        if scales.dtype == torch.int32:  # four exponents to a word, and the rows next to each other
            assert scales.stride(1) == 1
            exponents = scales.flatten().view(torch.uint8).reshape(*scales.shape[:2], -1)
            scales = 2 ** (exponents[..., : weights.shape[2] // a["block"]] - 127.0)
        return weights * spread(scales, *weights.shape[1:])

    gate, up = matrix("fc1").chunk(2, 1)
    return Experts(a["first"], torch.cat([up, gate], 1), matrix("fc2"))


FLASHINFER_READERS = {
    "trtllm_fp4_block_scale_moe": read_trtllm_fp4,
    "trtllm_fp4_block_scale_routed_moe": read_trtllm_fp4,
    "trtllm_fp8_block_scale_moe": read_trtllm_fp8_block,
    "trtllm_fp8_block_scale_routed_moe": read_trtllm_fp8_block,
    "trtllm_fp8_per_tensor_scale_moe": read_trtllm_fp8_tensor,
    "trtllm_mxint4_block_scale_moe": read_trtllm_int4,
    "cutlass_fused_moe": read_cutlass,
}
READERS = FLASHINFER_READERS | {"deep_gemm": read_deepgemm}
