"""The flags of `vllm serve` that bear on the experts, or name the model's files."""

from collections.abc import Iterator, Mapping

from moeconv.engines.kv_identity import PathUse
from moeconv.engines.layer_context import AUTO, EngineArgs
from moeconv.engines.vllm.connectors import path_use
from moeconv.errors import Refusal
from moeconv.errors.problems import Problem
from moeconv.launch.syntax import Changes, Flaw, Settings, Syntax, spellings
from moeconv.parallel import ParallelConfig

COMMON_FORMATS = (
    "auto",
    "safetensors",
    "mistral",
    "fastsafetensors",
    "instanttensor",
    "runai_streamer",
)
_WITHOUT_FILES = ("ipc_cache", "model_share", "dummy")  # these read no weights of the model's

_SWITCHES = (
    "enable-sleep-mode",
    "enable-expert-parallel",
    "enable-eplb",
    "enable-lora",
    "enable-elastic-ep",
    "enable-fault-tolerance",
)
_CONNECTORS = ("kv-transfer-config", "ec-transfer-config")
_OBJECTS = (
    *_CONNECTORS,
    "weight-transfer-config",
    "model-loader-extra-config",
    "quantization-config",
    "kernel-config",
    "eplb-config",
    "speculative-config",
    "hf-overrides",
)
_FLAGS = spellings(
    "model",
    "revision",
    "config",
    "served-model-name",
    "load-format",
    "quantization -q",
    "tensor-parallel-size -tp",
    "data-parallel-size -dp",
    "prefill-context-parallel-size -pcp",
    "enable-expert-parallel -ep",
    *(f"{name} --no-{name} --disable-{name.removeprefix('enable-')}" for name in _SWITCHES),
    "pipeline-parallel-size -pp",
    "cpu-offload-gb",
    "offload-group-size",
    "moe-backend",
    "all2all-backend",
    "tokenizer",
    "tokenizer-revision",
    "code-revision",
    "hf-config-path",
    "generation-config",
    "chat-template",
    "kv-offloading-backend",
    "spec-model",
    "speculative-config -sc",
    *_OBJECTS,
)


def _engine_args(settings: Settings) -> EngineArgs:
    tp = settings.count("tensor-parallel-size") * settings.count("prefill-context-parallel-size")
    dp = settings.count("data-parallel-size")
    ep = tp * dp if settings.get("enable-expert-parallel") else 1
    backend = settings.choice("moe-backend", AUTO)
    backend = settings.choice("kernel-config.moe_backend", AUTO) if backend == AUTO else backend
    balanced, redundant = bool(settings.get("enable-eplb")), "eplb-config.num_redundant_experts"
    unread = "eplb-config" in settings.unexpanded  # shards serve any placement
    unstated = balanced and (unread or settings.get(redundant) is None)
    return EngineArgs(
        ParallelConfig(tp, dp, ep),
        backend.lower().replace("-", "_"),
        settings.choice("all2all-backend", AUTO) if ep > 1 and dp > 1 else None,
        balanced,
        None if unstated else 0 if unread else settings.count(redundant, 0),
        bool(settings.get("enable-lora")),
    )


def _conflicts(settings: Settings) -> Iterator[Flaw]:
    """As ParallelConfig's validator has them."""
    asked = _engine_args(settings)
    if asked.balanced and asked.parallel.ranks == 1:
        cause = "vLLM takes --enable-eplb only on several ranks."
        yield Flaw(Problem("bad_launch", cause, "Leave it out."), {"enable-eplb": None})
    elif asked.balanced and asked.parallel.ep == 1:
        cause = "vLLM takes --enable-eplb only with --enable-expert-parallel."
        problem = Problem("bad_launch", cause, "Give both, or neither.")
        yield Flaw(problem, {"enable-expert-parallel": True})


def _changes_layout(settings: Settings, environment: Mapping[str, str]) -> str | None:
    # MXFP4's bytes serve BF16 and MXFP8 activations alike.
    override = settings.get("quantization-config.moe.activation")
    override = override or settings.get("quantization-config")
    return "--quantization-config" if override not in (None, "mxfp8") else None


def _for_shards(settings: Settings) -> Changes:
    """The loader that the command asked for goes on reading common/."""
    if settings.get("enable-fault-tolerance"):
        raise Refusal(
            "To recover from a fault, vLLM loads experts again, which it cannot do from shards.",
            "Leave out --enable-fault-tolerance, or use `moeconv pad`.",
            code="unsupported_feature",
        )
    if "sparse_disk" in str(settings.written("weight-transfer-config")):
        raise Refusal(
            "vLLM's sparse_disk weight transfer works only with its default loader.",
            "Choose another backend in --weight-transfer-config, or use `moeconv pad`.",
            code="unsupported_feature",
        )
    theirs = settings.choice("load-format", AUTO)
    if theirs in _WITHOUT_FILES:
        return {}
    if theirs in (AUTO, "moeconv"):
        return {"load-format": "moeconv"}
    if theirs not in COMMON_FORMATS:
        raise Refusal(
            f"Shards cannot be served with --load-format {theirs}.",
            f"Leave it out, or give one of {', '.join(COMMON_FORMATS)}.",
            code="unsupported_feature",
        )
    common = settings.setting("model-loader-extra-config.common_format", theirs)
    return {"load-format": "moeconv", **common}


def _needs_source(settings: Settings, engine_args: EngineArgs) -> str | None:
    if settings.written("weight-transfer-config") is not None:
        return "--weight-transfer-config"
    sleeps = settings.get("enable-sleep-mode") and engine_args.backend == "deep_gemm_mega_moe"
    return "--enable-sleep-mode" if sleeps else None


def _path_use(settings: Settings) -> PathUse | None:
    if settings.written("kv-offloading-backend", "native") != "native":  # LMCache
        return PathUse.KEYS
    configs = [settings.written(name) for name in _CONNECTORS]
    hidden = any(str(each).startswith(("$", "`")) for each in configs)  # it may be any
    return PathUse.KEYS if hidden else path_use(configs)


SYNTAX = Syntax(
    engine="vllm",
    programs=(
        ("vllm", "serve"),
        ("vllm.entrypoints.cli.main", "serve"),
        ("-m", "vllm.entrypoints.openai.api_server"),
        ("-m", "dynamo.vllm"),
    ),
    model_flag=(),
    flags=_FLAGS,
    switches=_SWITCHES,
    objects=_OBJECTS,
    engine_args=_engine_args,
    changes_layout=_changes_layout,
    conflicts=_conflicts,
    no_output={"enable-elastic-ep": "loads experts again as the server runs"},
    for_shards=_for_shards,
    needs_source=_needs_source,
    path_use=_path_use,
    repository="vllm/vllm-openai",
    tokenizer="tokenizer",
    tokenizer_revision="tokenizer-revision",
    config_path="hf-config-path",
    overrides="hf-overrides",
    paths={
        **dict.fromkeys(("speculative-config.model", "spec-model"), "speculative-config.revision"),
        **dict.fromkeys(("generation-config", "chat-template")),
    },
    code_revision="code-revision",
    mistaken={
        **dict.fromkeys(("--tp", "--tp-size"), "--tensor-parallel-size"),
        **dict.fromkeys(("--dp", "--dp-size"), "--data-parallel-size"),
        **dict.fromkeys(("--ep", "--ep-size"), "--enable-expert-parallel"),
        "--moe-runner-backend": "--moe-backend",
    },
    image="vllm-openai",
)
