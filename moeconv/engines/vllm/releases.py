"""The releases of vLLM that moeconv knows, and how the older ones differ from the newest."""

from dataclasses import replace

from moeconv.engines.layer_context import (
    AUTO,
    SPLIT_REFUSED,
    Kernels,
    LayerContext,
    Verdict,
    WrongResult,
)
from moeconv.engines.split import Split
from moeconv.engines.vllm.facts import VLLM
from moeconv.engines.vllm.selection import CUTLASS, DEEPGEMM, TRTLLM
from moeconv.engines.window import (
    Difference,
    Window,
    asking_first,
    choosing_as,
    having,
    lacking,
    rebinding,
    splitting,
)
from moeconv.experts import round_up

RELEASES = (
    "0.26.0",
    "0.27.0",
    "0.27.1",
    "0.28.0",
    "0.29.0",
    "0.30.0",
    "0.31.0",
    "0.32.0",
    "0.33.0",
    "0.34.0",
    "0.35.0",
    "0.36.0",
)

_AS_ONE = "it pads gate and up as one matrix, which moves up's rows"


def _pads_as_one(d: LayerContext, name: str, size: int) -> bool:
    """align_fp4_moe_weights_for_fi, align_moe_weights_for_fi"""
    step = {("nvfp4", TRTLLM): 64, ("fp8_tensor", TRTLLM): 16, ("fp8_tensor", CUTLASS): 16}
    return d.spec.activation.gated and bool(size % step.get((d.format, name), 1))


def _source_padded_as_one(d: LayerContext, name: str) -> Verdict | None:
    return Verdict("wrong", _AS_ONE) if _pads_as_one(d, name, d.stock_size) else None


def _shards_padded_as_one(d: LayerContext, name: str) -> WrongResult | None:
    wrong = _pads_as_one(d, name, d.spec.rank_intermediate)
    return WrongResult(_AS_ONE, "Leave out --align") if wrong else None


def _no_situ(d: LayerContext, name: str) -> str | None:
    return "it has no SiTU before 0.27" if d.activation == "situ" else None


def _situ_scaled_twice(d: LayerContext, name: str) -> WrongResult | None:
    """TrtLlmNvFp4ExpertsBase._compute_g1_scale_c"""
    if (d.format, name, d.activation) != ("nvfp4", TRTLLM, "situ"):
        return None
    return WrongResult(f"its {name} path scales SiTU's input twice", "Use vLLM 0.29 or later")


def _mxfp4_by_256(d: LayerContext, picked: Kernels) -> Split | None:
    split = VLLM.split(d, picked)
    if split and (d.format, picked) == ("mxfp4", (TRTLLM,)):
        return replace(split, allocated=round_up(split.allocated, 256))
    return None


def _cutlass_without_offset(d: LayerContext, name: str) -> str | None:
    """SWIGLUOAI_UNINTERLEAVE"""
    offset = d.activation == "swiglu_clamped" and d.spec.activation.beta and not d.spec.biased
    return _lacks_activation(d, name) if offset and name == CUTLASS else None


def _lacks_activation(d: LayerContext, name: str) -> str:
    return f"its {name} kernel for {d.format} does not take this model's {d.activation}"


def _split_block(d: LayerContext, name: str) -> Verdict | None:
    return SPLIT_REFUSED if d.format == "fp8_block" and d.splits_block else None


def _in_whole_blocks(d: LayerContext) -> LayerContext:
    size = round_up(d.stock_size, 128) * d.engine_args.parallel.moe_tp
    return replace(d, spec=replace(d.spec, intermediate=size))


def _split_block_on_a_named_kernel(d: LayerContext, name: str) -> Verdict | None:
    """pad_tp_shard_to_weight_blocks"""
    return None if d.engine_args.backend in (AUTO, "triton") else _split_block(d, name)


def _no_modelopt_blocks(d: LayerContext, name: str) -> str | None:
    absent = (d.method, d.format) == ("modelopt", "fp8_block")
    return "it has no method for ModelOpt's block FP8 experts before 0.30" if absent else None


def _no_default_cache(d: LayerContext, name: str) -> Verdict | None:
    """_resolve_dsv4_kv_cache_dtype"""
    words = (word.replace("_", "-") for word in d.engine_args.arguments)
    if not d.is_a("deepseek_v4") or any(w.startswith(("--kv-cache-d", "--config")) for w in words):
        return None
    return Verdict("refuses", "before 0.30 it starts DeepSeek-V4 only with --kv-cache-dtype fp8")


def _unpadded_mxfp8(d: LayerContext, name: str) -> Verdict | None:
    """align_mxfp8_moe_weights_for_fi_trtllm"""
    if (d.format, name) != ("mxfp8", TRTLLM):
        return None
    if d.stock_size % 128:
        return SPLIT_REFUSED
    doubt = Verdict("unknown", f"it does not pad the hidden size to the 256 that {name} needs")
    return doubt if d.spec.hidden % 256 else None


def _as_any_family(d: LayerContext) -> LayerContext:
    """should_auto_disable_deep_gemm"""
    return replace(d, model_types=frozenset()) if d.is_a("qwen3_5") else d


def _no_step(d: LayerContext, name: str) -> str | None:
    absent = (d.format, name, d.activation) == ("nvfp4", TRTLLM, "swiglu_step")
    return _lacks_activation(d, name) if absent else None


def _fp8_without_wide_ep(d: LayerContext, name: str) -> str | None:
    """_supports_parallel_config"""
    all_to_all = d.engine_args.all_to_all or ""
    if d.format not in ("fp8_block", "mxfp8"):
        return None
    if name == TRTLLM and d.engine_args.balanced:
        return f"its {name} kernel for {d.format} does not work with EPLB"
    if name == DEEPGEMM and all_to_all.startswith("flashinfer"):
        return f"{name} does not work with {all_to_all}"
    return None


def _no_relu2(d: LayerContext, name: str) -> str | None:
    absent = d.activation == "relu2" and (name == DEEPGEMM or (d.format, name) == ("mxfp4", TRTLLM))
    return _lacks_activation(d, name) if absent else None


# By their last release, so that the first is the next to go.
DIFFERENCES = (
    Difference("0.26.0", "0.26.0", "It has no SiTU, which Kimi-K3 uses", [lacking(_no_situ)]),
    Difference(
        "0.26.0",
        "0.26.0",
        "It pads a rank's MXFP4 columns to 256 on trtllm",
        [rebinding(("trtllm", "mxfp4"), gated_alignment=256), splitting(_mxfp4_by_256)],
    ),
    Difference(
        "0.26.0",
        "0.27.1",
        "CUTLASS lacks MiniMax-M3's activation",
        [lacking(_cutlass_without_offset)],
    ),
    Difference(
        "0.26.0",
        "0.28.0",
        "Silently wrong where it pads a rank's NVFP4 or per-tensor FP8, as for Gemma 4 at TP 4",
        [asking_first(stock_fault=_source_padded_as_one, wrong_result=_shards_padded_as_one)],
    ),
    Difference(
        "0.27.0",
        "0.28.0",
        "Silently wrong for Kimi-K3 in NVFP4 on trtllm, from shards too",
        [asking_first(wrong_result=_situ_scaled_twice)],
    ),
    Difference(
        "0.26.0",
        "0.28.0",
        "It refuses block FP8 that TP splits inside a block",
        [asking_first(stock_fault=_split_block), choosing_as(_in_whole_blocks)],
    ),
    Difference(
        "0.26.0", "0.29.0", "It has no ModelOpt block FP8 experts", [lacking(_no_modelopt_blocks)]
    ),
    Difference(
        "0.26.0",
        "0.29.0",
        "DeepSeek-V4 needs `--kv-cache-dtype fp8`, with shards too",
        [asking_first(stock_fault=_no_default_cache)],
    ),
    Difference(
        "0.29.0",
        "0.30.0",
        "Only Triton takes block FP8 that TP splits inside a block",
        [asking_first(stock_fault=_split_block_on_a_named_kernel)],
    ),
    Difference(
        "0.26.0",
        "0.32.0",
        "It does not pad MXFP8 for trtllm",
        [
            asking_first(stock_fault=_unpadded_mxfp8),
            rebinding(("trtllm", "mxfp8"), hidden_alignment=1),
        ],
    ),
    Difference(
        "0.26.0",
        "0.32.0",
        "It may pick DeepGEMM for Qwen3.5 on Blackwell",
        [choosing_as(_as_any_family)],
    ),
    Difference(
        "0.26.0",
        "0.32.0",
        "Shards do not serve on `deep_gemm_mega_moe`",
        [having(kernels_without_shards=("deep_gemm_mega_moe",))],
    ),
    Difference("0.26.0", "0.33.0", "trtllm lacks Step's activation in NVFP4", [lacking(_no_step)]),
    Difference(
        "0.26.0",
        "0.34.0",
        "For block FP8 and MXFP8, trtllm takes no EPLB, and DeepGEMM no FlashInfer all-to-all",
        [lacking(_fp8_without_wide_ep)],
    ),
    Difference(
        "0.26.0", "0.35.0", "DeepGEMM, and trtllm in MXFP4, lack squared ReLU", [lacking(_no_relu2)]
    ),
)
WINDOW = Window(VLLM, RELEASES, DIFFERENCES)
