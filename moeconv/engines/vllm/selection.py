"""Which MoE kernel vLLM picks, and where that goes wrong. From its `fused_moe/oracle`."""

from collections.abc import Iterator
from dataclasses import replace

from moeconv.engines.layer_context import (
    AUTO,
    MISPLACED_SCALES,
    ONE_GLOBAL_SCALE,
    SPLIT_REFUSED,
    Kernels,
    LayerContext,
    Verdict,
    input_scale_fault,
)

TRTLLM, CUTLASS, DEEPGEMM = "flashinfer_trtllm", "flashinfer_cutlass", "deep_gemm"
_WEIGHT_ONLY = "marlin", "humming"  # the second, if it is installed and the GPU is sm90

_BATCHED = ("deepep_low_latency", "nixl_ep")
_GATHERED = (None, "allgather_reducescatter", "naive", "pplx")
# Variables that older recipes set, and the flag that has taken the place of each.
DROPPED_VARIABLES = {
    "VLLM_ALL2ALL_BACKEND": "--all2all-backend",
    **dict.fromkeys(("VLLM_FLASHINFER_MOE_BACKEND", "VLLM_MXFP4_USE_MARLIN"), "--moe-backend"),
    **{
        f"VLLM_USE_FLASHINFER_MOE_{kind}": "--moe-backend"
        for kind in ("FP4", "FP8", "MXFP4_BF16", "MXFP4_MXFP8", "MXFP4_MXFP8_CUTLASS")
    },
}
_SWIGLU = ("swiglu", "swiglu_clamped")
# By kernel, or by kernel and format: its `_supports_activation`.
_ACTIVATIONS = {
    (TRTLLM, "nvfp4"): (*_SWIGLU, "geglu", "geglu_tanh", "relu2", "situ", "swiglu_step"),
    (TRTLLM, "mxfp4"): (*_SWIGLU, "situ", "relu2"),
    (TRTLLM, "int4"): ("swiglu",),
    TRTLLM: (*_SWIGLU, "relu2"),
    CUTLASS: (*_SWIGLU, "geglu_tanh", "relu2"),
    (CUTLASS, "mxfp4"): _SWIGLU,
    (DEEPGEMM, "mxfp4"): (*_SWIGLU, "situ", "swiglu_step"),
    DEEPGEMM: (*_SWIGLU, "swiglu_step", "relu2"),
}
# By kernel: the formats that it takes on each architecture.
_FORMATS: dict[str, dict[str, tuple[str, ...]]] = {
    TRTLLM: {"sm100": ("nvfp4", "mxfp4", "mxfp8", "fp8_block", "fp8_tensor", "int4")},
    CUTLASS: {
        "sm90": ("mxfp4", "fp8_block", "fp8_tensor"),
        **dict.fromkeys(("sm100", "sm120"), ("nvfp4", "mxfp4", "fp8_tensor")),
    },
    DEEPGEMM: {
        "sm90": ("fp8_block",),
        "sm100": ("mxfp4", "mxfp8", "fp8_block"),
        "sm120": ("mxfp4", "fp8_block"),
    },
}


def kernels(d: LayerContext) -> Kernels:
    if _has_own_mxfp4(d):
        return "cutlass", "marlin"
    if d.engine_args.backend != AUTO:
        return (d.engine_args.backend,)
    preferred, otherwise = _by_priority(d)
    source = replace(d, kernel_ready=False)
    present = (name for name in preferred if name not in d.absent_kernels)
    return next(((name,) for name in present if not kernel_problem(source, name)), otherwise)


def _by_priority(d: LayerContext) -> tuple[list[str], Kernels]:
    """Those that it tries in turn, and what is left if none will do."""
    environment, all_to_all = d.engine_args.environment, d.engine_args.all_to_all
    if d.engine_args.lora:
        return [], ("triton", "marlin")
    if d.format == "nvfp4":
        if not d.calibrated:
            return [], _WEIGHT_ONLY
        if all_to_all in _BATCHED:
            return [], ("flashinfer_cutedsl",)
        return [TRTLLM, CUTLASS], ("cutlass", *_WEIGHT_ONLY)
    if d.format == "mxfp4" and d.spec.biased:
        return [TRTLLM], ("triton", "marlin")
    if d.format == "mxfp4":
        return [TRTLLM, DEEPGEMM], _WEIGHT_ONLY
    if d.format == "mxfp8":
        batched = ("flashinfer_cutedsl",) if all_to_all in _BATCHED else ()
        return [TRTLLM, DEEPGEMM], (*batched, *_WEIGHT_ONLY)
    if d.format.startswith("int4"):
        return [TRTLLM], _WEIGHT_ONLY
    plain = ("triton", "cutlass") if d.arch in ("sm89", "sm90", "sm100", "sm120") else ("marlin",)
    if d.format != "fp8_block":
        return [TRTLLM, CUTLASS], plain
    if d.splits_block and d.method == "fp8":  # into smaller blocks, which only Triton takes
        return [], ("triton",)
    asked = {environment.get(f"VLLM_{name}USE_DEEP_GEMM") for name in ("", "MOE_")} - {None}
    if asked == {"1"}:
        return [], (DEEPGEMM,)
    if d.arch == "sm90" and d.engine_args.parallel.ep == 1:
        return [], ("triton",)
    shunned = asked or (d.is_a("qwen3_5") and d.arch != "sm90")
    return [TRTLLM, CUTLASS, *([] if shunned else [DEEPGEMM])], plain


def _has_own_mxfp4(d: LayerContext) -> bool:
    """These dialects' methods choose for themselves. Kimi-K3's config is rewritten to `mxfp4`."""
    compressed = d.method == "compressed-tensors" and not d.is_a("kimi_k3")
    return d.format == "mxfp4" and (compressed or d.method == "quark")


def kernel_problem(d: LayerContext, name: str) -> str | None:
    """Why that kernel would not run. Only those that moeconv has layouts for are known well."""
    # For this, moeconv writes a config that lists each layer.
    renamed = (d.method, d.format) == ("modelopt", "fp8_block") and not d.mixed_precision
    if renamed and d.is_a("minimax_m2"):
        return "it finds ModelOpt's block FP8 layers by name, and has other names for these"
    if name not in _FORMATS:
        return None
    engine_args, activation = d.engine_args, d.spec.activation
    if _has_own_mxfp4(d):
        return f"it runs {d.method} MXFP4 on kernels of its own choice"
    if d.arch and d.format not in _FORMATS[name].get(d.arch, ()):
        return f"it has no {name} kernel for {d.format} on {d.arch}"
    if d.format == "nvfp4" and not d.calibrated:
        return f"its {name} kernel needs input scales"
    # A command that moeconv makes has no `arguments` yet, and is given this one.
    unsaid = engine_args.arguments and not any("mxfp8" in word for word in engine_args.arguments)
    if unsaid and d.spec.biased and (d.format, name, d.arch) == ("mxfp4", CUTLASS, "sm100"):
        return f"its {name} kernel for gpt-oss needs --quantization-config.moe.activation mxfp8"
    # gpt-oss's beta reaches the MXFP4 kernels only with gpt-oss's interleaved rows.
    offset = d.format == "mxfp4" and activation.name == "swiglu_clamped" and activation.beta
    known = _ACTIVATIONS.get((name, d.format)) or _ACTIVATIONS[name]
    if activation.known and (activation.name not in known or (offset and not d.spec.biased)):
        return f"its {name} kernel for {d.format} does not take this model's {activation.name}"
    if engine_args.all_to_all in _BATCHED and (name, d.format) != (DEEPGEMM, "fp8_block"):
        return f"{name} does not work with {engine_args.all_to_all}"
    narrow = engine_args.parallel.moe_tp > 1 and d.spec.rank_intermediate < 256
    if narrow and d.kernel_ready and d.is_a("kimi_k3"):
        return "it pads this model's ranks to 256 columns"
    if name == DEEPGEMM and d.beside_unquantized and engine_args.backend == DEEPGEMM:
        return "it has no deep_gemm kernel for the experts that are not quantized"
    return _trtllm_problem(d) if name == TRTLLM else None


def _trtllm_problem(d: LayerContext) -> str | None:
    engine_args, parallel = d.engine_args, d.engine_args.parallel
    if d.format in ("fp8_block", "mxfp8") and engine_args.all_to_all == "deepep_high_throughput":
        return f"{TRTLLM} does not work with {engine_args.all_to_all}"
    if d.format == "int4" and engine_args.environment.get("VLLM_USE_FLASHINFER_MOE_INT4") != "1":
        return (
            "its INT4 kernel is off unless the command begins with VLLM_USE_FLASHINFER_MOE_INT4=1"
        )
    if d.format in ("fp8_tensor", "int4"):  # these route in the kernel, and only there
        in_sequence = engine_args.all_to_all and parallel.tp > 1
        if engine_args.balanced or in_sequence or engine_args.all_to_all not in _GATHERED:
            return f"its {d.format} kernel takes neither EPLB nor an all-to-all"
        routing = d.spec.routing
        routers: tuple[str, ...] = ("topk_softmax", "grouped_sigmoid", "top1_sigmoid")
        if routing.renormalize and not routing.expert_scale:
            routers += ("softmax_topk",)
        if d.format == "fp8_tensor":
            routers += ("sigmoid_topk",)
        if routing.method not in routers:
            return f"its {d.format} kernel does not have this model's router"
    return None


def stock_fault(d: LayerContext, name: str) -> Verdict | None:
    if (d.format, name) == ("nvfp4", CUTLASS) and d.spec.activation.gated and d.stock_size % 64:
        return SPLIT_REFUSED
    if (d.format, name) == ("int4", TRTLLM) and d.stock_size % 256:
        return SPLIT_REFUSED
    # gpt-oss's own code pads. The method for DeepSeek's dialect of FP8 pads, or refines blocks.
    pads = d.spec.biased or (d.format == "fp8_block" and d.method != "compressed-tensors")
    if (d.format, name) == ("fp8_block", "triton") and d.stock_size % 32:
        return SPLIT_REFUSED
    if d.splits_block and not pads:
        return MISPLACED_SCALES if d.format.endswith("fp4") else SPLIT_REFUSED
    # DeepSeek's load_weights stops at an expert's first copy. These kernels read every copy's.
    copied = d.engine_args.redundant_experts and d.is_a("deepseek_v3", "kimi_k2", "glm_moe_dsa")
    if copied and (d.format, d.method) == ("nvfp4", "modelopt") and name in (TRTLLM, CUTLASS):
        return Verdict("wrong", "it uses the redundant experts' input scales, and never loads them")
    return None


def scale_fault(d: LayerContext, name: str) -> Verdict | None:
    if "untied" in d.scale_faults and d.format == "nvfp4":
        return ONE_GLOBAL_SCALE
    if name in _WEIGHT_ONLY:
        return None
    if d.format == "fp8_tensor":
        return input_scale_fault(d, uninitialised=False, by_expert=False)
    if d.format != "nvfp4" or d.engine_args.lora or d.arch not in ("sm100", "sm120", None):
        return None
    return input_scale_fault(d, uninitialised=True, by_expert=name not in (TRTLLM, CUTLASS))


def notes(d: LayerContext, picked: Kernels) -> Iterator[str]:
    for name in filter(DROPPED_VARIABLES.get, d.engine_args.environment):
        yield f"vLLM no longer reads {name}: {DROPPED_VARIABLES[name]} takes its place."
    exponents = d.engine_args.environment.get("VLLM_USE_DEEP_GEMM_E8M0") != "0"
    if (d.format, picked) == ("fp8_block", (DEEPGEMM,)) and exponents and not d.kernel_ready:
        yield "vLLM will requantize scales that are not powers of two, as it does the source's."
