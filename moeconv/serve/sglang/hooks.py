"""What SGLang does outside its loader, and would do wrongly for shards. patches.py says where."""

import copy
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from moeconv.errors import MoeconvError
from moeconv.serve.discovery import in_bucket, is_output, named_shards, open_shards
from moeconv.serve.hooking import argument
from moeconv.serve.sglang.discovery import (
    GUARD,
    is_of_target,
    model_name,
    names_output,
    refused_with_variable,
)


def choose_loader(choose: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    loader = choose(*arguments, **options)
    load_config, config = (
        argument(name, choose, arguments, options) for name in ("load_config", "model_config")
    )
    if not (named_shards() and config and is_of_target(config)):
        # Other loaders take their weights from somewhere else than the model's files.
        reads_files = hasattr(loader, "_get_all_weights") and getattr(config, "quantization", None)
        if not (reads_files and names_output(config, getattr(load_config, "download_dir", None))):
            return loader
    from moeconv.serve.sglang.loader import ShardLoader

    if in_bucket(model_name(config)):  # SGLang has put in its streamer, and common/ will be local
        from sglang.srt.model_loader.loader import DefaultModelLoader

        loader = DefaultModelLoader(load_config := _for_local_files(load_config))
    return ShardLoader(load_config, loader)


def _for_local_files(load_config: Any) -> Any:
    local = copy.copy(load_config)
    local.load_format, local.model_loader_extra_config = type(local.load_format)("auto"), {}
    return local


def small_files_from_bucket(download: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    url = argument("model_path", download, arguments, options)
    if not (url and is_output(url, None)):
        return download(*arguments, **options)
    from sglang.srt.utils.runai_utils import ObjectStorageModel

    from moeconv.serve.node_store import copy_small_files

    copy_small_files(open_shards(url, None), Path(folder := ObjectStorageModel.get_path(url)))
    return folder


def quantization_at_revision(
    parse: Callable[..., Any], config: Any, /, *arguments: Any, **options: Any
) -> Any:
    found = parse(config, *arguments, **options)
    if found or not getattr(config, "revision", None) or not names_output(config):
        return found
    from moeconv.checkpoint.files.config import QUANT_CONFIG

    output = open_shards(config.model_path, config.revision)
    output.fetch(output.manifest.files.keys() & {QUANT_CONFIG})
    cached = copy.copy(config)
    cached.model_path = str(output.path)
    return parse(cached, *arguments, **options)


def expert_format_from_manifest(
    initialize: Callable[..., None], config: Any, /, *arguments: Any, **options: Any
) -> None:
    initialize(config, *arguments, **options)
    if getattr(config, "is_fp4_experts", False) and (named_shards() or names_output(config)):
        from moeconv.serve.sglang.loader import open_startup

        with suppress(MoeconvError):  # it is another model, such as a draft, or the loader refuses
            layers = open_startup(model_name(config), config.revision).manifest.layers
            config.is_fp4_experts = any(x.format in ("mxfp4", "nvfp4") for x in layers.values())


def files_in_common(prepare: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    model, revision, load_config = (
        argument(name, prepare, arguments, options)
        for name in ("model_path", "revision", "load_config")
    )
    download_dir = getattr(load_config, "download_dir", None)
    if not (model and (named_shards() or is_output(model, revision, download_dir))):
        return prepare(*arguments, **options)
    from moeconv.serve.sglang.loader import open_startup

    common = open_startup(model, revision).common_folder
    load_config = _for_local_files(load_config) if in_bucket(model) else load_config
    return prepare(str(common), revision=revision, load_config=load_config)


def skip_prefetch(start: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return False if named_shards() else start(*arguments, **options)


def refuse_weight_cache(launch: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if named_shards():
        raise refused_with_variable("--weight-cache-mode")
    return launch(*arguments, **options)


def own_reload(update: Callable[..., Any], manager: Any, /, *arguments: Any, **options: Any) -> Any:
    guard, request = _guard(manager), argument("recv_req", update, (manager, *arguments), options)
    if guard is None or not guard.startup.still_serves(request.model_path):
        return update(manager, *arguments, **options)
    guard.lifted = True
    try:
        return update(manager, *arguments, **options)
    finally:
        guard.lifted = False


def ask_before_update(
    begin: Callable[..., Any], manager: Any, /, *arguments: Any, **options: Any
) -> Any:
    guard, request = _guard(manager), argument("recv_req", begin, (manager, *arguments), options)
    if guard is None or request.selector == "draft":
        return begin(manager, *arguments, **options)
    from sglang.srt.managers.io_struct import BeginWeightUpdateReqOutput

    return BeginWeightUpdateReqOutput(success=False, message=guard.reason)


def keep_weights(
    release: Callable[..., Any], manager: Any, /, *arguments: Any, **options: Any
) -> Any:
    """Every rank answers alike, so none is left in a barrier. An error would end the scheduler."""
    guard, request = _guard(manager), argument("recv_req", release, (manager, *arguments), options)
    if guard is None or not guard.no_release or "weights" not in (request.tags or ["weights"]):
        return release(manager, *arguments, **options)
    from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqOutput

    return ReleaseMemoryOccupationReqOutput(success=False, message=str(guard.no_release))


def _guard(manager: Any) -> Any:
    runner = getattr(getattr(manager, "tp_worker", None), "model_runner", None)
    return getattr(getattr(runner, "model", None), GUARD, None)
