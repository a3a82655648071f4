"""DeepGEMM's grouped GEMMs (sm90 and sm100), with the work that an engine does around them.

DeepGEMM only multiplies. Grouping tokens by expert, the biases, the activation and the weighted
sum are done here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moeconv.formats.decode import activate
from moeconv.kernels import precision
from moeconv.kernels.call import Call
from moeconv.kernels.libraries import Library
from moeconv.kernels.precision import Precision, Quantized
from moeconv.kernels.routing import TopK

if TYPE_CHECKING:
    from moeconv.kernels.rank_layer import RankLayer


@dataclass(frozen=True)
class Grouping:
    """Where the routes, sorted by expert, lie in a GEMM's input."""

    shape: tuple[int, ...]  # of the input, without its last axis
    starts: Tensor  # each expert's first row, with those axes flattened
    gemm: Callable[..., None]  # (tokens, weights, output, **recipes)


def _contiguous(counts: Tensor) -> Grouping:
    """Experts follow each other, each padded to the kernel's row alignment: the prefill form."""
    import deep_gemm

    sizes = counts + -counts % deep_gemm.get_mk_alignment_for_contiguous_layout()
    starts = sizes.cumsum(0) - sizes
    owner = torch.repeat_interleave(sizes)
    is_padding = torch.arange(len(owner), device=owner.device) >= (starts + counts)[owner]
    layout = owner.masked_fill(is_padding, -1).int()

    def gemm(*operands: Any, **recipes: Any) -> None:
        deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(*operands, layout, **recipes)

    return Grouping((len(owner),), starts, gemm)


def _masked(counts: Tensor) -> Grouping:
    """Every expert has the same room, and a count says how much is used: the decode form."""
    import deep_gemm

    busiest = int(counts.max())
    room = busiest + -busiest % 128

    def gemm(*operands: Any, **recipes: Any) -> None:
        deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(*operands, counts.int(), busiest, **recipes)

    return Grouping((len(counts), room), room * torch.arange(len(counts)).to(counts), gemm)


def _experts(
    layer: RankLayer,
    tokens: Quantized,
    topk: TopK,
    *,
    group: Callable[[Tensor], Grouping],
    activations: Precision,
    weight_block: tuple[int, int],
) -> Tensor:
    held, output = layer.experts, torch.zeros_like(tokens.values)
    token, slot = torch.where((topk.ids >= held[0]) & (topk.ids <= held[-1]))
    if len(token) == 0:
        return output
    expert, order = (topk.ids[token, slot].long() - held[0]).sort(stable=True)
    token, slot = token[order], slot[order]
    counts = torch.bincount(expert, minlength=len(held))
    grouping = group(counts)
    firsts = counts.cumsum(0) - counts
    row = torch.arange(len(expert), device=expert.device) + (grouping.starts - firsts)[expert]

    def project(gemm: str, inputs: Tensor) -> Tensor:
        grouped = inputs.new_zeros(*grouping.shape, inputs.shape[1])
        grouped.flatten(0, -2)[row] = inputs
        codes, scales, _ = activations.quantize(grouped)
        assert scales is not None
        weights = layer.tensors[f"{gemm}_weights"]
        if weights.dtype == torch.uint8:
            weights = weights.view(torch.int8)  # DeepGEMM's type for packed FP4
        result = inputs.new_empty(*grouping.shape, weights.shape[1], dtype=torch.bfloat16)
        # Float32 token scales suit both architectures: on sm100 DeepGEMM packs them itself.
        grouping.gemm(
            (codes, scales),
            (weights, layer.tensors[f"{gemm}_weights_scale"]),
            result,
            recipe_a=(1, codes.shape[-1] // scales.shape[-1]),
            recipe_b=weight_block,
        )
        product, bias = result.flatten(0, -2)[row].float(), layer.tensors.get(f"{gemm}_bias")
        return product if bias is None else product + bias[expert]

    first, activation = project("gemm1", tokens.values[token]), layer.spec.activation
    gate, up = first.chunk(2, dim=1) if activation.gated else (first, first)
    second = project("gemm2", activate(activation, gate, up))
    return output.index_add_(0, token, second * topk.weights[token, slot, None])


def _call(activations: Precision, weight_block: tuple[int, int]) -> Call:
    library = Library(
        "DeepGEMM", "deep_gemm", "pip install sgl-deep-gemm (one built for your torch)"
    )
    launch = partial(_experts, activations=activations, weight_block=weight_block)
    call = partial(Call, library=library, precision=activations, takes_bf16=True)
    return call(
        "m_grouped_fp8_fp4_gemm_nt_contiguous",
        launch=partial(launch, group=_contiguous),
        alternatives=(
            call("m_grouped_fp8_fp4_gemm_nt_masked", launch=partial(launch, group=_masked)),
        ),
    )


FP8_BLOCK_SM90 = _call(precision.FP8_BLOCK, (128, 128))
# Packed UE8M0 scales have a row for every weight row.
FP8_BLOCK_SM100 = _call(precision.FP8_BLOCK_UE8M0, (1, 128))
MXFP4 = _call(precision.FP8_BLOCK_UE8M0, (1, 32))
MXFP8 = _call(precision.MXFP8, (1, 32))
