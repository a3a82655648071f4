"""How SGLang slices the source's experts. From `FusedMoE`'s loader, and its methods."""

from moeconv.engines.layer_context import Kernels, LayerContext
from moeconv.engines.sglang.selection import DEEPGEMM, TRTLLM
from moeconv.engines.split import Split
from moeconv.experts import round_up


def split(d: LayerContext, picked: Kernels) -> Split | None:
    """None if it is not known."""
    size = d.stock_size
    if d.format == "mxfp4" and d.spec.biased:  # gpt-oss's own code gives each rank whole blocks
        return Split(round_up(size, 32), round_up(size, 128), scale_padding=127)
    if picked == (TRTLLM,):  # use_padded_loading
        by_64 = (d.format, d.method) == ("nvfp4", "modelopt") and d.spec.activation.gated
        padded = round_up(size, 64 if by_64 else 128)
        return Split(padded, padded, scale_padding=0)
    if d.format != "fp8_block" or not d.splits_block:
        return Split(size, size)
    # _tp_refined_moe_block_sizes. Bailing's layers keep a part of a block instead.
    able = "triton" in picked or (picked == (DEEPGEMM,) and d.arch == "sm100")
    refines = able and d.method == "fp8" and not d.is_a("bailing")
    return Split(size, size, refines=True) if refines else None
