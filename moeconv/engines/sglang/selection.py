"""Which MoE kernel SGLang picks, and where that goes wrong. From its `arg_groups` and methods."""

from collections.abc import Iterator

from moeconv.engines.layer_context import (
    AUTO,
    MISPLACED_SCALES,
    ONE_GLOBAL_SCALE,
    SPLIT_REFUSED,
    Kernels,
    LayerContext,
    Switch,
    Verdict,
    WrongResult,
    input_scale_fault,
)
from moeconv.experts import round_up

TRTLLM, CUTLASS, DEEPGEMM = "flashinfer_trtllm", "flashinfer_cutlass", "deep_gemm"
MXFP4 = "flashinfer_mxfp4"  # trtllm-gen's kernel on sm100, and CUTLASS's elsewhere

_LIKE_DEEPSEEK = ("deepseek_v3", "kimi_k2", "glm_moe_dsa", "glm4_moe_lite")
# By format: the model types for which `auto` means trtllm on sm100.
_ON_TRTLLM = {
    "fp8_block": (*_LIKE_DEEPSEEK, "qwen3_moe", "qwen3_vl", "qwen3_next", "qwen3_5", "mimo_v2"),
    "fp8_tensor": (*_LIKE_DEEPSEEK, "nemotron_h"),
    "int4": _LIKE_DEEPSEEK,
}
_SWIGLU = ("swiglu", "swiglu_clamped")


def kernels(d: LayerContext) -> Kernels:
    engine_args, compressed = d.engine_args, d.method == "compressed-tensors"
    if engine_args.backend != AUTO:
        return (engine_args.backend.removesuffix("_routed"),)  # the same weights, routed beforehand
    if engine_args.lora:
        return "triton", "marlin"
    if engine_args.all_to_all:
        deepep = engine_args.all_to_all in ("deepep", "mooncake", "nixl")
        return (DEEPGEMM if deepep and d.format == "fp8_block" else AUTO,)
    if d.format == "nvfp4":
        if d.arch not in ("sm100", "sm120") or (not d.calibrated and _keeps_w4a16(d)):
            return ("marlin",)
        return (CUTLASS if compressed or d.arch == "sm120" else TRTLLM,)
    if d.format == "mxfp4":
        archs = ("sm90", "sm100", "sm120") if d.is_a("deepseek_v4") else ("sm100", "sm120")
        return (MXFP4,) if d.arch in archs else ("marlin", "triton")
    if d.format == "mxfp8":
        return (DEEPGEMM if d.is_a("minimax_m3") else TRTLLM,)
    takes_dialect = compressed == (d.format == "int4")
    if d.arch == "sm100" and takes_dialect and d.is_a(*_ON_TRTLLM.get(d.format, ())):
        return (TRTLLM,)
    if d.format == "fp8_tensor" and d.is_a("nemotron_h") and not compressed:
        return (CUTLASS,)
    return "triton", "marlin"


def _keeps_w4a16(d: LayerContext) -> bool:
    return d.method == "compressed-tensors" or (d.mixed_precision and d.is_a("nemotron_h", "qwen3"))


def kernel_problem(d: LayerContext, name: str) -> str | None:
    """Why that kernel would not run."""
    parallel, compressed = d.engine_args.parallel, d.method == "compressed-tensors"
    if d.method == "quark":
        return "it runs Quark's checkpoints only on AMD GPUs"
    if d.method == "modelopt" and d.is_a("mixtral"):
        return "it runs ModelOpt's mixtral without a MoE kernel"
    if compressed and not d.spec.activation.gated and not d.format.startswith("fp8"):
        return "it gives compressed-tensors' 4-bit experts a gate, and these have none"
    # For this, moeconv writes a config that lists each layer.
    renamed = (d.method, d.format) == ("modelopt", "fp8_block") and not d.mixed_precision
    if renamed and d.is_a("gemma4"):
        return "it finds ModelOpt's block FP8 layers by name, and has other names for these"
    if compressed and name == DEEPGEMM and d.format.startswith("fp8"):
        return f"it does not take compressed-tensors' FP8 on {name}"
    if name == TRTLLM and d.arch not in ("sm100", None):
        return f"it has no {name} kernel on {d.arch}"
    if name == CUTLASS and d.engine_args.backend == CUTLASS:
        if d.method != "modelopt":
            return f"it takes {name} only for ModelOpt's checkpoints"
        if parallel.ep not in (1, parallel.ranks):
            return f"it takes {name} only under TP alone or EP alone"
    if name == DEEPGEMM and d.spec.activation.known and d.activation not in (*_SWIGLU, "situ"):
        return f"its {name} kernel does not take this model's {d.activation}"
    if name == MXFP4 and d.kernel_ready and d.is_a("deepseek_v4") and d.spec.hidden % 256:
        return "it does not pad this model's hidden size"
    if name != TRTLLM:
        return None
    if d.format == "mxfp8" and d.activation.startswith("geglu"):
        return f"its {name} kernel for mxfp8 does not take this model's {d.activation}"
    unrouted = d.is_a("gemma4", "minimax")  # their code names no routing method for the kernel
    if d.is_a("mixtral") or (unrouted and (compressed or d.format == "fp8_tensor")):
        return f"its {name} kernel for {d.format} does not have this model's router"
    if compressed and (d.format == "fp8_tensor" or (d.kernel_ready and d.spec.hidden % 256)):
        return f"it does not prepare these compressed-tensors experts for {name}"
    return None


def wrong_result(d: LayerContext, name: str) -> WrongResult | None:
    launch_with = "Launch it with --moe-runner-backend"
    if (d.format, name) == ("fp8_tensor", CUTLASS) and d.spec.activation.gated:
        return WrongResult(
            f"its {name} path takes gate for up in per-tensor FP8", f"{launch_with} triton"
        )
    if d.format == "nvfp4" and not d.calibrated and name in (TRTLLM, CUTLASS):
        return WrongResult(
            f"its {name} path would round this weight-only model's activations to FP4, with no "
            "calibration",
            f"{launch_with} marlin",
        )
    if d.format == "mxfp4" and d.method != "fp8" and not d.spec.biased:
        if not d.is_a("kimi_k3"):
            return WrongResult(
                "its MXFP4 experts would use gpt-oss's activation", "Serve it with vLLM"
            )
        if name == MXFP4 and d.arch not in ("sm100", None):
            return WrongResult(f"its {name} path has SiTU only on sm100", f"{launch_with} marlin")
    return None


def switch(d: LayerContext, name: str) -> Switch | None:
    """From `shared_experts_fusion_disable_reason`. The FP8 methods never give one."""
    flag, engine_args = "disable-shared-experts-fusion", d.engine_args
    if not (d.plain_shared_expert and d.format.startswith("fp8")) or d.method == "modelopt":
        return None
    like_deepseek = d.is_a("deepseek_v3", "glm_moe_dsa") and d.spec.experts == 256
    able = like_deepseek or d.is_a("glm4_moe", "minimax_m3", "qwen3_next")
    fuses = able and name != TRTLLM and engine_args.parallel.ep == 1
    if fuses and f"--{flag}" not in engine_args.arguments:
        return Switch(flag, "it casts the unquantized shared expert into an FP8 expert's slot")
    return None


def stock_fault(d: LayerContext, name: str) -> Verdict | None:
    if name in (TRTLLM, MXFP4):  # it pads each rank to 128 before it slices
        return SPLIT_REFUSED if d.format == "int4" and round_up(d.stock_size, 128) % 256 else None
    if (d.format, name) == ("nvfp4", CUTLASS) and d.spec.activation.gated and d.stock_size % 64:
        return SPLIT_REFUSED
    refined = d.format == "fp8_block" and d.method == "fp8" and not d.stock_size % 32
    if d.splits_block and not refined and not d.spec.biased:
        return MISPLACED_SCALES if d.format == "nvfp4" else SPLIT_REFUSED
    return None


def scale_fault(d: LayerContext, name: str) -> Verdict | None:
    # compressed-tensors' scheme drops up's scale before any kernel sees it.
    keeps_both = name == TRTLLM and d.method != "compressed-tensors"
    if "untied" in d.scale_faults and d.format == "nvfp4" and not keeps_both:
        return ONE_GLOBAL_SCALE
    if name in ("marlin", "humming") or d.format not in ("nvfp4", "fp8_tensor"):
        return None
    nvfp4 = d.format == "nvfp4"
    return input_scale_fault(
        d,
        uninitialised=nvfp4 and d.method == "compressed-tensors",
        by_expert=nvfp4 and name not in (TRTLLM, CUTLASS),
    )


def notes(d: LayerContext, picked: Kernels) -> Iterator[str]:
    if (d.format, picked) == ("fp8_block", (DEEPGEMM,)) and d.arch != "sm90" and not d.kernel_ready:
        yield "SGLang will requantize scales that are not powers of two, as it does the source's."
