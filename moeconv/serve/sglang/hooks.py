"""What SGLang does outside its loader, and would do wrongly for shards."""

import copy
import os
import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from moeconv.serve.discovery import is_output, open_shards
from moeconv.serve.hooking import argument
from moeconv.serve.reloads import discard_refusal, reload_refusal

FROM_SHARDS = "_from_moeconv_shards"  # set on a model by the loader

_MODEL_CONFIG = "sglang.srt.configs.model_config.ModelConfig"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


def hook(target: str, around: Callable[..., Any]) -> None:
    try:
        pkgutil.resolve_name(target)
    except AttributeError:  # SGLang would log an error, for any model
        return
    HookRegistry.register(target, around, HookType.AROUND)
    HookRegistry.apply_hooks()  # SGLang has usually applied the other plugins' hooks already


def register_config() -> None:
    hook(f"{_MODEL_CONFIG}._parse_quant_hf_config", _quantization_at_revision)
    hook(f"{_MODEL_CONFIG}.__init__", _expert_format_from_manifest)


def register_draft_embedding() -> None:
    hook("sglang.srt.speculative.pp_draft_embedding.prepare_checkpoint_files", _files_in_common)


def register_updater() -> None:
    hook(f"{_UPDATER}.release_memory_occupation", _release)
    hook(f"{_UPDATER}.check_weights", _check_weights)


def is_ours(config: Any, download_dir: str | None = None) -> bool:
    """The Hub is asked once for a config, so that the hooks agree if it answers only at times."""
    location, revision = getattr(config, "model_path", None), getattr(config, "revision", None)
    if not isinstance(location, str):
        return False
    answers = {} if os.path.exists(location) else vars(config).setdefault("_moeconv_answers", {})
    if (key := f"{location}@{revision}") not in answers:
        answers[key] = is_output(location, revision, download_dir)
    return answers[key]


def _quantization_at_revision(
    parse: Callable[..., Any], config: Any, /, *arguments: Any, **options: Any
) -> Any:
    """SGLang asks only `main` whether there is an hf_quant_config.json."""
    found = parse(config, *arguments, **options)
    if found or not getattr(config, "revision", None) or not is_ours(config):
        return found
    from moeconv.checkpoint.files.config import QUANT_CONFIG

    output = open_shards(config.model_path, config.revision)
    output.fetch(output.manifest.files.keys() & {QUANT_CONFIG})
    cached = copy.copy(config)
    cached.model_path = str(output.path)
    return parse(cached, *arguments, **options)


def _expert_format_from_manifest(
    initialize: Callable[..., None], config: Any, /, *arguments: Any, **options: Any
) -> None:
    """SGLang takes DeepSeek-V4's experts for FP4 unless it finds an FP8 one in the root."""
    initialize(config, *arguments, **options)
    if getattr(config, "is_fp4_experts", False) and is_ours(config):
        manifest = open_shards(config.model_path, config.revision).manifest
        formats = {spec.format for spec in manifest.layers.values()}
        config.is_fp4_experts = not formats.isdisjoint(("mxfp4", "nvfp4"))


def _files_in_common(prepare: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The last pipeline stage opens the checkpoint again, for its draft's embedding."""
    location, revision, load_config = (
        argument(name, prepare, arguments, options)
        for name in ("model_path", "revision", "load_config")
    )
    if not (location and is_output(location, revision, getattr(load_config, "download_dir", None))):
        return prepare(*arguments, **options)
    from moeconv.engines.sglang.facts import SGLANG
    from moeconv.serve.startup import Startup

    common = Startup.open(SGLANG, location, revision).common_folder
    return prepare(str(common), revision=revision, load_config=load_config)


def _release(release: Callable[..., Any], updater: Any, /, *arguments: Any, **options: Any) -> Any:
    """Every rank answers alike, so none is left in a barrier. An error would end the scheduler."""
    if not _serves_shards(updater):
        return release(updater, *arguments, **options)
    from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqOutput
    from sglang.srt.runtime_context import get_exec

    tags = argument("recv_req", release, (updater, *arguments), options).tags
    features = get_exec().features
    discards = features.enable_memory_saver and not features.enable_weights_cpu_backup
    if discards and (not tags or "weights" in tags):
        error = discard_refusal(
            "Releasing that memory",
            "Release only kv_cache and cuda_graph, start with --enable-weights-cpu-backup",
        )
        return ReleaseMemoryOccupationReqOutput(success=False, message=str(error))
    return release(updater, *arguments, **options)


def _check_weights(
    check: Callable[..., Any], updater: Any, /, *arguments: Any, **options: Any
) -> Any:
    """One of its actions fills the weights with noise, for the update that would follow."""
    request = argument("recv_req", check, (updater, *arguments), options)
    if not (_serves_shards(updater) and request.action == "reset_tensors"):
        return check(updater, *arguments, **options)
    from sglang.srt.managers.io_struct import CheckWeightsReqOutput

    return CheckWeightsReqOutput(success=False, message=str(reload_refusal()))


def _serves_shards(updater: Any) -> bool:
    runner = getattr(getattr(updater, "tp_worker", None), "model_runner", None)
    return getattr(getattr(runner, "model", None), FROM_SHARDS, False) is True
