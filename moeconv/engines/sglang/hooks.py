"""What SGLang looks up outside its loader, and would not find in an output."""

import copy
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from moeconv.engines.loader.discovery import find_manifest
from moeconv.errors import MoeconvError

_MODEL_CONFIG = "sglang.srt.configs.model_config.ModelConfig"


def hook(target: str, around: Callable[..., Any]) -> None:
    HookRegistry.register(target, around, HookType.AROUND)
    HookRegistry.apply_hooks()  # SGLang has usually applied the other plugins' hooks already


def register_config() -> None:
    hook(f"{_MODEL_CONFIG}._parse_quant_hf_config", _quantization_at_revision)
    hook(f"{_MODEL_CONFIG}.__init__", _expert_format_from_manifest)


def register_draft_embedding() -> None:
    hook("sglang.srt.speculative.pp_draft_embedding.prepare_checkpoint_files", _files_in_common)


def _quantization_at_revision(parse: Callable[..., Any], config: Any) -> Any:
    """SGLang asks only `main` whether there is an hf_quant_config.json."""
    found = parse(config)
    if found or not config.revision or os.path.exists(config.model_path):
        return found
    if not (path := _manifest_of(config)):
        return None
    from huggingface_hub import hf_hub_download

    from moeconv.checkpoint.config import QUANT_CONFIG
    from moeconv.hub.client import call
    from moeconv.shards.output import Output

    repo, snapshot = config.model_path, path.parent
    if QUANT_CONFIG in Output.open(snapshot).manifest.files:
        call(repo, partial(hf_hub_download, repo, QUANT_CONFIG, revision=snapshot.name))
    cached = copy.copy(config)
    cached.model_path = str(snapshot)
    return parse(cached)


def _expert_format_from_manifest(
    initialize: Callable[..., None], config: Any, *arguments: Any, **options: Any
) -> None:
    """SGLang takes DeepSeek-V4's experts for FP4 unless it finds an FP8 one in the root."""
    initialize(config, *arguments, **options)
    if getattr(config, "is_fp4_experts", False) and (path := _manifest_of(config)):
        from moeconv.shards.output import Output

        formats = {spec.format for spec in Output.open(path.parent).manifest.layers.values()}
        config.is_fp4_experts = not formats.isdisjoint(("mxfp4", "nvfp4"))


def _files_in_common(
    prepare: Callable[..., Any], model_path: str, *, revision: str | None, **options: Any
) -> Any:
    """The last pipeline stage opens the checkpoint again, for its draft's embedding."""
    if find_manifest(model_path, revision):
        from moeconv.engines.loader.startup import Startup
        from moeconv.engines.sglang.facts import SGLANG

        model_path = str(Startup.open(SGLANG, model_path, revision).common_folder)
    return prepare(model_path, revision=revision, **options)


def _manifest_of(config: Any) -> Path | None:
    """Asked of other models too, which must start from their cache while the Hub is down."""
    try:
        return find_manifest(config.model_path, config.revision)
    except MoeconvError as error:
        logging.getLogger("moeconv").warning("%s", error)
        return None
