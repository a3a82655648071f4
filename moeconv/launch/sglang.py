"""The flags of `sglang serve` that bear on the experts, or name the model's files."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from moeconv.checkpoint.files.config import CONFIG, Config
from moeconv.engines.engine import Engine
from moeconv.engines.kv_identity import PathUse
from moeconv.engines.layer_context import AUTO, EngineArgs
from moeconv.errors import Refusal
from moeconv.errors.problems import Problem
from moeconv.io import limits
from moeconv.launch.syntax import Changes, Flaw, Settings, Syntax, bad_launch, spellings
from moeconv.parallel import ParallelConfig

_FILE_FORMATS = (
    AUTO,
    "safetensors",
    "mistral",
    "fastsafetensors",
    "instanttensor",
    "runai_streamer",
    "layered",
)

# The stores that key KV by the model's path. The hierarchical cache's go by its served name.
_BY_PATH = ("enable-lmcache", "enable-flexkv", "enable-unified-cache-external-linker")
_SWITCHES = (
    *_BY_PATH,
    "enable-dp-attention",
    "enable-eplb",
    "enable-lora",
    "enable-paged-experts",
    "enable-prefill-cp",
    "enable-waterfill",
    "checkpoint-engine-wait-weights-before-ready",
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
    "pp-size --pipeline-parallel-size",
    "attn-cp-size --attention-context-parallel-size",
    "cpu-offload-gb",
    "offload-group-size",
    "moe-runner-backend",
    "moe-a2a-backend",
    "ep-num-redundant-experts",
    "elastic-ep-backend",
    "lora-paths",
    "dwdp-size",
    "cp-strategy",
    "kt-weight-path",
    "model-checksum",
    "weight-cache-mode",
    "startup-weight-load-mode",
    "hicache-storage-backend",
    "tokenizer-path",
    "decrypted-config-file",
    "json-model-override-args",
    "chat-template",
    "quantization-param-path",
    "speculative-draft-model-path --speculative-draft-model",
    "speculative-draft-model-revision",
    *_SWITCHES,
)
_RELOADS = "loads experts again as the server runs"
# Why no output can be served with a flag.
_NEVER = {
    "elastic-ep-backend": _RELOADS,
    "enable-paged-experts": _RELOADS,
    "kt-weight-path": "takes experts from other files, which were made of the source",
    "model-checksum": "holds the model's files to the source's checksums",
}
# Why shards cannot, and the value that turns the flag off.
_NOT_WITH_SHARDS = {
    "checkpoint-engine-wait-weights-before-ready": (_RELOADS, False),
    "weight-cache-mode": ("takes the weights from another process", "off"),
    "startup-weight-load-mode": ("works only with SGLang's own loader", "serial"),
}
# The models of arg_groups/model_overrides/deepseek_v2.py: how their architectures start, and their
# types, for a config that names no architecture.
_LIKE_DEEPSEEK = (
    *("DeepseekV3", "KimiK25", "KimiK31", "MistralLarge", "Pixtral", "GlmMoeDsa", "Glm5Next"),
    *("LongcatFlash", "Dots3Note", "Xing4_0", "GigaChat4"),
    *("deepseek_v3", "kimi_k2", "glm_moe_dsa", "glm5_next"),
)
_SPARSE = "KimiK31ForConditionalGeneration"  # the others say so by `index_topk`


def _engine_args(settings: Settings) -> EngineArgs:
    for flaw in list(_conflicts(settings)):
        settings = replace(settings, values={**settings.values, **flaw.changes})
    # --tp-size counts every rank. Other data parallelism is whole replicas of them.
    ranks = settings.count("tp-size") // max(settings.count("moe-dp-size"), 1)
    dp = settings.count(_attention_dp(settings))
    dp = dp if dp and ranks % dp == 0 else 1  # it may span the replicas of --moe-dp-size
    all_to_all, backend = _all_to_all(settings), settings.choice("moe-runner-backend", AUTO)
    ep = ranks if all_to_all else settings.count("ep-size")
    if (dwdp := settings.count("dwdp-size")) > 1:  # handle_dwdp
        if dwdp != settings.count("tp-size"):
            raise bad_launch(
                "SGLang takes no other --dwdp-size than --tp-size.", "Make them equal."
            )
        ranks = dp = ep = dwdp
    return EngineArgs(
        ParallelConfig(ranks // dp, dp, ep),
        AUTO if backend == "megamoe" else backend,
        all_to_all,
        bool(settings.get("enable-eplb")),
        settings.count("ep-num-redundant-experts", 0),
        bool(settings.get("enable-lora") or "lora-paths" in settings.values),
    )


def _attention_dp(settings: Settings) -> str:
    return "dp-size" if settings.get("enable-dp-attention") else "attn-dp-size"


def _conflicts(settings: Settings) -> Iterator[Flaw]:
    """Sizes that must divide the ranks. Each is mended by the next below it that does."""
    if settings.count("dwdp-size") > 1:  # which sets them all
        return
    tp = settings.count("tp-size")
    totals = {_attention_dp(settings): tp}
    if not _all_to_all(settings):
        totals["ep-size"] = tp // max(settings.count("moe-dp-size"), 1)
    for flag, total in totals.items():
        if (size := settings.count(flag)) and total % size and total <= limits.RANKS:
            divisors = [n for n in range(1, total + 1) if not total % n]
            cause = f"SGLang cannot divide {total} ranks by --{flag} {size}."
            remedy = f"Give --{flag} one of {', '.join(map(str, divisors))}."
            nearest = max(n for n in divisors if n < size)
            yield Flaw(Problem("bad_split", cause, remedy), {flag: nearest})


def _all_to_all(settings: Settings) -> str | None:
    """Any makes the EP size the TP size."""
    name = settings.choice("moe-a2a-backend", "none")
    if settings.get("moe-runner-backend") == "megamoe":  # handle_moe_runner_backend_alias
        name = "megamoe"
    if settings.count("dwdp-size") > 1:
        name = "none"
    if settings.get("enable-waterfill") and name != "megamoe":  # _a2a_backend_overrides
        name = "deepep"
    return None if name == "none" else name


def _implied(settings: Settings, config: Config) -> dict[str, Any]:
    """Prefill CP brings DeepEP to DeepSeek's attention, unless that is sparse and interleaved."""
    if not settings.get("enable-prefill-cp"):
        return {}
    stated = config.root.get("architectures")
    names = stated[:1] if stated and isinstance(stated, list) else config.model_types
    is_native = config.name != CONFIG and "kv_lora_rank" in config.text  # Mistral's own format
    if not (is_native or any(str(name).startswith(_LIKE_DEEPSEEK) for name in names)):
        return {}
    sparse = config.text.get("index_topk") is not None or _SPARSE in names
    if sparse and settings.get("cp-strategy") != "zigzag":
        return {}
    return {"moe-a2a-backend": "deepep"}


def _changes_layout(settings: Settings, environment: Mapping[str, str]) -> str | None:
    if _all_to_all(settings) in ("megamoe", "flashinfer_megamoe"):
        return "MegaMoE"
    if settings.count("dwdp-size") > 1:
        return "--dwdp-size"
    names = ("SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION", "SGLANG_DSV4_FP4_DEQUANT")
    return next((name for name in names if name in environment), None)


def _for_shards(settings: Settings) -> Changes:
    if (theirs := settings.choice("load-format", AUTO)) not in _FILE_FORMATS:
        raise Refusal(
            f"Shards cannot be served with --load-format {theirs}.",
            f"Leave it out, or give one of {', '.join(_FILE_FORMATS)}.",
            code="unsupported_feature",
        )
    for name, (reason, off) in _NOT_WITH_SHARDS.items():
        if settings.get(name, off) != off:
            raise Refusal(
                f"--{name} {reason}.",
                f"Leave out --{name}, or use `moeconv pad`.",
                code="unsupported_feature",
            )
    return {}


def _path_use(settings: Settings) -> PathUse | None:
    """Prefill and decode exchange no name of the model."""
    # The rewritten command keeps the served name, where the old one can be read.
    named = settings.written("model") and "model" not in settings.unexpanded
    by_name = settings.written("hicache-storage-backend")
    renamed = by_name and not (named or "served-model-name" in settings.values)
    return PathUse.KEYS if renamed or any(map(settings.written, _BY_PATH)) else None


def _updated(settings: Settings, engine: Engine) -> tuple[Changes, list[str]]:
    """DP attention has two spellings, and only some releases take both."""
    old, new, refuses = "enable-dp-attention", "attn-dp-size", f"SGLang {engine.release} refuses"
    if old in engine.absent_flags and settings.get(old):
        changes = {old: None, "dp-size": None, new: settings.count("dp-size")}
        return changes, [f"{refuses} --{old}, so --{new} takes its place."]
    if new in engine.absent_flags and new in settings.values:
        if settings.count("dp-size") > 1 and not settings.get(old):
            raise bad_launch(
                f"{refuses} --{new}, and has no replicas of DP attention.",
                "Give --engine-version, if you run a later release.",
            )
        size = settings.count("dp-size" if settings.get(old) else new)
        changes = {new: None, **({"dp-size": size, old: True} if size > 1 else {})}
        return changes, [f"{refuses} --{new}, so --dp-size with --{old} takes its place."]
    return {}, []


SYNTAX = Syntax(
    engine="sglang",
    programs=(("sglang", "serve"), ("-m", "sglang.launch_server"), ("-m", "dynamo.sglang")),
    model_flag=("--model-path",),
    flags=_FLAGS,
    switches=_SWITCHES,
    objects=("json-model-override-args",),
    engine_args=_engine_args,
    changes_layout=_changes_layout,
    conflicts=_conflicts,
    no_output=_NEVER,
    for_shards=_for_shards,
    path_use=_path_use,
    repository="lmsysorg/sglang",
    tokenizer="tokenizer-path",
    tokenizer_revision="revision",
    config_path="decrypted-config-file",
    overrides="json-model-override-args",
    paths={
        "speculative-draft-model-path": "speculative-draft-model-revision",
        **dict.fromkeys(("chat-template", "quantization-param-path")),
    },
    implied=_implied,
    updated=_updated,
    spells_booleans=True,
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
