"""The flags of `vllm serve` that bear on the experts."""

import json
from collections.abc import Mapping
from typing import Any

from moeconv.engines.deployment import AUTO, Settings, Wishes
from moeconv.engines.engine import Syntax, spellings
from moeconv.errors import Refusal
from moeconv.parallel import ParallelConfig

COMMON_FORMATS = (
    "auto",
    "safetensors",
    "mistral",
    "fastsafetensors",
    "instanttensor",
    "runai_streamer",
)

_SWITCHES = ("enable-expert-parallel", "enable-eplb", "enable-lora", "enable-elastic-ep")
_FLAGS = spellings(
    "model",
    "revision",
    "config",
    "served-model-name",
    "load-format",
    "model-loader-extra-config",
    "quantization -q",
    "quantization-config",
    "tensor-parallel-size -tp",
    "data-parallel-size -dp",
    "prefill-context-parallel-size -pcp",
    "enable-expert-parallel -ep",
    *(f"{name} --no-{name} --disable-{name.removeprefix('enable-')}" for name in _SWITCHES),
    "moe-backend",
    "kernel-config",
    "all2all-backend",
    "eplb-config",
)


def _wishes(settings: Settings) -> Wishes:
    if settings.get("enable-elastic-ep"):
        raise Refusal(
            "Elastic EP loads experts again as it runs.",
            "Leave out --enable-elastic-ep.",
            code="unsupported_feature",
        )
    tp = settings.count("tensor-parallel-size") * settings.count("prefill-context-parallel-size")
    dp = settings.count("data-parallel-size")
    ep = tp * dp if settings.get("enable-expert-parallel") else 1
    backend = settings.get("moe-backend", AUTO)
    backend = settings.get("kernel-config.moe_backend", AUTO) if backend == AUTO else backend
    balanced, redundant = bool(settings.get("enable-eplb")), "eplb-config.num_redundant_experts"
    unstated = balanced and settings.get(redundant) is None
    return Wishes(
        ParallelConfig(tp, dp, ep),
        str(backend).lower().replace("-", "_"),
        settings.get("all2all-backend", AUTO) if ep > 1 and dp > 1 else None,
        balanced,
        None if unstated else settings.count(redundant, 0),
        bool(settings.get("enable-lora")),
    )


def _changes_layout(settings: Settings, environment: Mapping[str, str]) -> str | None:
    # MXFP4's bytes serve BF16 and MXFP8 activations alike.
    override = settings.get(
        "quantization-config.moe.activation", settings.get("quantization-config")
    )
    return "--quantization-config" if override not in (None, "mxfp8") else None


def _for_shards(settings: Settings, has_shared_experts: bool) -> dict[str, Any]:
    """The loader that the command asked for goes on reading common/."""
    theirs, extra = settings.get("load-format", AUTO), "model-loader-extra-config"
    if theirs in (AUTO, "moeconv"):
        return {"load-format": "moeconv"}
    if theirs not in COMMON_FORMATS:
        raise Refusal(
            f"Shards cannot be served with --load-format {str(theirs)[:40]}.",
            f"Leave it out, or give one of {', '.join(COMMON_FORMATS)}.",
            code="unsupported_feature",
        )
    given = settings.get(extra, {})
    options = json.loads(given) if isinstance(given, str) else given
    keys = {name.removeprefix(f"{extra}.") for name in settings.values if f"{extra}." in name}
    if keys - options.keys():  # given with dots, which replace any JSON
        return {"load-format": "moeconv", f"{extra}.common_format": theirs}
    return {"load-format": "moeconv", extra: json.dumps(options | {"common_format": theirs})}


SYNTAX = Syntax(
    programs=(("vllm", "serve"), ("-m", "vllm.entrypoints.openai.api_server")),
    model_flag=(),
    flags=_FLAGS,
    switches=_SWITCHES,
    backends=(
        *("triton", "marlin", "humming", "b12x", "flashinfer_b12x", "flashinfer_cutedsl"),
        *("deep_gemm_mega_moe", "flashinfer_moe_ep_cutedsl", "flashinfer_moe_ep_mega_deep_gemm"),
    ),
    wishes=_wishes,
    changes_layout=_changes_layout,
    for_shards=_for_shards,
    mistaken={
        **dict.fromkeys(("--tp", "--tp-size"), "--tensor-parallel-size"),
        **dict.fromkeys(("--dp", "--dp-size"), "--data-parallel-size"),
        **dict.fromkeys(("--ep", "--ep-size"), "--enable-expert-parallel"),
        "--moe-runner-backend": "--moe-backend",
    },
    image="vllm-openai",
)
