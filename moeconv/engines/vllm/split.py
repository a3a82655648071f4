"""How vLLM slices the source's experts. From `RoutedExperts`' loader, and `fused_moe/oracle`."""

from moeconv.engines.layer_context import AUTO, Kernels, LayerContext
from moeconv.engines.split import Split
from moeconv.engines.vllm.selection import CUTLASS, DEEPGEMM, TRTLLM
from moeconv.experts import round_up


def split(d: LayerContext, picked: Kernels) -> Split | None:
    """None if it is not known."""
    size = d.stock_size
    if d.format == "mxfp4":  # gpt-oss's own code gives each rank whole blocks
        return Split(round_up(size, 32) if d.spec.biased else size, round_up(size, 128))
    if d.format != "fp8_block" or not d.splits_block:
        return Split(size, size)  # any padding is its layout step's
    if d.method != "fp8":
        return None
    if d.engine_args.backend in (AUTO, "triton"):  # resolve_fp8_moe_weight_block_shape
        return Split(size, size, refines=True)
    padded = round_up(size, 128)
    return Split(padded, padded) if picked[0] in (TRTLLM, CUTLASS, DEEPGEMM) else None
