"""The releases of SGLang that moeconv knows, and how the older ones differ from the newest."""

from moeconv.engines.engine import Flags
from moeconv.engines.layer_context import (
    AUTO,
    SPLIT_REFUSED,
    Kernels,
    LayerContext,
    Verdict,
    WrongResult,
)
from moeconv.engines.sglang.facts import SGLANG
from moeconv.engines.sglang.selection import TRTLLM
from moeconv.engines.split import Split
from moeconv.engines.window import Difference, Window, asking_first, having, rebinding, splitting
from moeconv.experts import round_up
from moeconv.parallel import ParallelConfig

RELEASES = (
    "0.5.21",
    "0.5.22",
    "0.5.23",
    "1.0.1",
)


def _with_dp_attention(parallel: ParallelConfig) -> Flags:
    flags = SGLANG.parallel_flags(parallel)
    size = flags.pop("attn-dp-size")
    return flags | {"dp-size": size, "enable-dp-attention": bool(size) or None}


def _swapped_scales(d: LayerContext, name: str) -> Verdict | None:
    """FusedMoE's loader exchanges w1 and w3, and with them their global scales."""
    if "untied" in d.scale_faults and (d.format, d.method, name) == ("nvfp4", "modelopt", TRTLLM):
        return Verdict("wrong", "it swaps gate's and up's global scales, and they differ")
    return None


def _by_128(d: LayerContext, picked: Kernels) -> Split | None:
    size = round_up(d.stock_size, 128)
    return (
        Split(size, size, scale_padding=0) if (d.format, picked) == ("nvfp4", (TRTLLM,)) else None
    )


def _unpadded_hidden(d: LayerContext, name: str) -> Verdict | None:
    """trtllm_nvfp4_hidden_alignment"""
    if (d.format, name) == ("nvfp4", TRTLLM) and d.spec.hidden % 256:
        return Verdict("unknown", f"it does not pad the hidden size to the 256 that {name} needs")
    return None


def _split_block(d: LayerContext, name: str) -> Verdict | None:
    """_tp_refined_moe_block_sizes"""
    return SPLIT_REFUSED if d.format == "fp8_block" and d.splits_block and name != TRTLLM else None


def _unprepared(d: LayerContext, name: str) -> WrongResult | None:
    """The method prepares for trtllm only if the flag, or a family's override of it, says so."""
    overridden = d.is_a(
        *("deepseek", "kimi_k2", "glm", "mistral", "pixtral", "hunyuan_v4", "dots3"),
        *("qwen3", "qwen4", "gemma4", "minimax", "nemotron_h", "cohere2"),
    )
    asked = d.format, d.method, d.engine_args.backend, name
    if overridden or asked != ("nvfp4", "modelopt", AUTO, TRTLLM):
        return None
    cause = f"by itself it picks {name} for this model, and does not prepare the experts for it"
    return WrongResult(cause, f"Launch it with --moe-runner-backend {name}")


# By their last release, so that the first is the next to go.
DIFFERENCES = (
    Difference(
        "0.5.21",
        "0.5.21",
        "It has `--enable-dp-attention`, and no `--attn-dp-size`",
        [having(absent_flags=("attn-dp-size",), parallel_flags=_with_dp_attention)],
    ),
    Difference(
        "0.5.21",
        "0.5.22",
        "Silently wrong for NVFP4 on trtllm if gate's and up's global scales differ",
        [asking_first(scale_fault=_swapped_scales)],
    ),
    Difference(
        "0.5.21",
        "0.5.22",
        "It pads a rank's NVFP4 columns to 128 on trtllm",
        [rebinding(("trtllm", "nvfp4"), gated_alignment=128), splitting(_by_128)],
    ),
    Difference(
        "0.5.22", "0.5.23", "It takes `--enable-dp-attention` too", [having(absent_flags=())]
    ),
    Difference(
        "0.5.21",
        "0.5.23",
        "It does not pad NVFP4's hidden size for trtllm",
        [
            rebinding(("trtllm", "nvfp4"), hidden_alignment=1),
            asking_first(stock_fault=_unpadded_hidden),
        ],
    ),
    Difference(
        "0.5.21",
        "0.5.23",
        "Only trtllm takes block FP8 that TP splits inside a block",
        [asking_first(stock_fault=_split_block)],
    ),
    Difference(
        "0.5.21",
        "0.5.23",
        "For some families, such as Llama 4, NVFP4 on sm100 needs `--moe-runner-backend`",
        [asking_first(wrong_result=_unprepared)],
    ),
)
WINDOW = Window(SGLANG, RELEASES, DIFFERENCES)
