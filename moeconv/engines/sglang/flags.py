"""The flags of `sglang serve` that bear on the experts."""

from collections.abc import Mapping
from typing import Any

from moeconv.engines.deployment import AUTO, Settings, Wishes
from moeconv.engines.engine import Syntax, spellings
from moeconv.errors import Refusal
from moeconv.parallel import ParallelConfig

_FILE_FORMATS = (
    AUTO,
    "safetensors",
    "mistral",
    "fastsafetensors",
    "instanttensor",
    "runai_streamer",
)

_SWITCHES = (
    "enable-dp-attention",
    "enable-eplb",
    "enable-lora",
    "enable-paged-experts",
    "disable-shared-experts-fusion",
    "enforce-shared-experts-fusion",
)
_FLAGS = spellings(
    "model --model-path",
    "revision",
    "config",
    "served-model-name",
    "load-format",
    "quantization",
    "tp-size --tensor-parallel-size",
    "dp-size --data-parallel-size",
    "attn-dp-size --attention-data-parallel-size",
    "moe-dp-size --moe-data-parallel-size",
    "ep-size --expert-parallel-size --ep",
    "moe-runner-backend",
    "moe-a2a-backend",
    "ep-num-redundant-experts",
    "elastic-ep-backend",
    "lora-paths",
    *_SWITCHES,
)


def _wishes(settings: Settings) -> Wishes:
    for name in ("elastic-ep-backend", "enable-paged-experts"):
        if settings.get(name) not in (None, False, "none"):
            raise Refusal(
                f"--{name} loads experts again as the server runs.",
                "Leave it out.",
                code="unsupported_feature",
            )
    # --tp-size counts every rank. Other data parallelism is whole replicas of them.
    ranks = settings.count("tp-size") // max(settings.count("moe-dp-size"), 1)
    dp = settings.count("dp-size" if settings.get("enable-dp-attention") else "attn-dp-size")
    dp = dp if dp and ranks % dp == 0 else 1
    all_to_all = settings.get("moe-a2a-backend", "none")
    return Wishes(
        ParallelConfig(
            ranks // dp, dp, settings.count("ep-size") if all_to_all == "none" else ranks
        ),
        settings.get("moe-runner-backend", AUTO),
        None if all_to_all == "none" else all_to_all,
        bool(settings.get("enable-eplb")),
        settings.count("ep-num-redundant-experts", 0),
        bool(settings.get("enable-lora") or "lora-paths" in settings.values),
    )


def _changes_layout(settings: Settings, environment: Mapping[str, str]) -> str | None:
    if "megamoe" in settings.get("moe-a2a-backend", ""):
        return "MegaMoE"
    names = ("SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION", "SGLANG_DSV4_FP4_DEQUANT")
    return next((name for name in names if name in environment), None)


def _for_shards(settings: Settings, has_shared_experts: bool) -> dict[str, Any]:
    if (theirs := settings.get("load-format", AUTO)) not in _FILE_FORMATS:
        raise Refusal(
            f"Shards cannot be served with --load-format {str(theirs)[:40]}.",
            f"Leave it out, or give one of {', '.join(_FILE_FORMATS)}.",
            code="unsupported_feature",
        )
    if settings.get("enforce-shared-experts-fusion"):
        raise Refusal(
            "Shards hold no shared expert.",
            "Leave out --enforce-shared-experts-fusion.",
            code="unsupported_feature",
        )
    needed = has_shared_experts and not settings.get("disable-shared-experts-fusion")
    return {"disable-shared-experts-fusion": True} if needed else {}


def _updated(settings: Settings) -> dict[str, Any]:
    if not settings.get("enable-dp-attention"):
        return {}
    return {"enable-dp-attention": None, "dp-size": None, "attn-dp-size": settings.count("dp-size")}


SYNTAX = Syntax(
    programs=(("sglang", "serve"), ("-m", "sglang.launch_server")),
    model_flag=("--model-path",),
    flags=_FLAGS,
    switches=_SWITCHES,
    backends=("triton", "marlin", "humming", "flashinfer_cutedsl", "flashinfer_megamoe", "megamoe"),
    wishes=_wishes,
    changes_layout=_changes_layout,
    for_shards=_for_shards,
    updated=_updated,
    underscores=False,
    mistaken={
        "-tp": "--tp-size",
        "-dp": "--dp-size",
        **dict.fromkeys(("-ep", "--enable-expert-parallel", "--enable-ep-moe"), "--ep-size N"),
        "--enable-deepep-moe": "--moe-a2a-backend deepep",
        "--moe-backend": "--moe-runner-backend",
        "--enable-triton-kernel-moe": "--moe-runner-backend auto",
        **{
            f"--enable-flashinfer-{kernel}-moe": f"--moe-runner-backend flashinfer_{kernel}"
            for kernel in ("cutlass", "trtllm", "cutedsl", "mxfp4")
        },
    },
)
