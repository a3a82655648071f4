"""What vLLM does outside its loader, and would do wrongly for shards."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moeconv.errors import Refusal
from moeconv.serve.discovery import is_output, open_shards
from moeconv.serve.hooking import argument, wrap
from moeconv.serve.reloads import discard_refusal, refuse_reload

# A worker's methods that overwrite its weights, or prepare to.
_OVERWRITING = (
    "reload_weights",
    "reset_weights",
    "init_weight_transfer_engine",
    "start_weight_update",
)

_given_as_shards: set[str] = set()  # the look-ups of headers are told only the model's name


def register_config() -> None:
    """vLLM looks in the weights' headers for an `lm_head` that is not tied, and for the dtype."""
    from vllm.transformers_utils import config

    wrap(config, "_read_safetensors_metadata_in_dir", _headers_in_folder)
    wrap(config, "_read_safetensors_metadata_in_repo", _headers_on_hub)


def register_arguments() -> None:
    from vllm.engine import arg_utils

    wrap(arg_utils.EngineArgs, "create_model_config", _note_shards)
    wrap(arg_utils.EngineArgs, "create_speculative_config", _draft_at_revision)


def register_core() -> None:
    """Refused by a worker, a request would leave the scheduler paused, and replies unread."""
    from vllm.v1.engine import core

    wrap(core.EngineCore, "sleep", _sleep)
    wrap(core.EngineCore, "collective_rpc", _collective_rpc)


def refuse_deep_sleep(level: int | None) -> None:
    if level is not None and level >= 2:
        raise discard_refusal(f"Sleep level {level}", "Use level 1")


def _headers_in_folder(read: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    folder = argument("local_dir", read, arguments, options)
    if isinstance(folder, Path) and folder.is_dir() and is_output(str(folder), None):
        return read(folder / "common")
    return read(*arguments, **options)


def _headers_on_hub(read: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """vLLM would ask for those of every rank's files, in turn."""
    repo, revision = (argument(name, read, arguments, options) for name in ("model", "revision"))
    if repo not in _given_as_shards:
        return read(*arguments, **options)
    from moeconv.io.header import read_header
    from moeconv.shards.manifest import COMMON
    from moeconv.stores.store import Folder

    try:
        output = open_shards(repo, revision)
    except Refusal as error:
        if error.code != "not_found":
            raise
        return read(*arguments, **options)  # such as a draft, on another branch
    fetched = Folder(output.path)
    tensors: dict[str, Any] = {}
    for name, record in output.manifest.files.items():
        if name.startswith(f"{COMMON}/"):
            store = fetched if fetched.size(name) == record.bytes else output.store
            tensors |= json.loads(read_header(store, name)[8:])
    tensors.pop("__metadata__", None)
    return tensors


def _note_shards(create: Callable[..., Any], given: Any, /, *arguments: Any, **options: Any) -> Any:
    if _names_our_format(given):
        _given_as_shards.add(given.model)
    return create(given, *arguments, **options)


def _draft_at_revision(
    create: Callable[..., Any], given: Any, /, *arguments: Any, **options: Any
) -> Any:
    """A draft in the model's own repository would be taken from `main`, whatever --revision is."""
    if _names_our_format(given):
        settings = given.speculative_config or {}
        method, model, tokens = (
            getattr(given, f"spec_{name}", None) for name in ("method", "model", "tokens")
        )
        own = (settings.get("model") or model) in (None, given.model)
        if (settings or method or model or tokens) and own and not settings.get("revision"):
            given.speculative_config = settings | {"revision": given.revision}
    return create(given, *arguments, **options)


def _sleep(sleep: Callable[..., Any], core: Any, /, *arguments: Any, **options: Any) -> Any:
    if _serves_shards(core):
        refuse_deep_sleep(argument("level", sleep, (core, *arguments), options))
    return sleep(core, *arguments, **options)


def _collective_rpc(send: Callable[..., Any], core: Any, /, *arguments: Any, **options: Any) -> Any:
    if _serves_shards(core) and (
        argument("method", send, (core, *arguments), options) in _OVERWRITING
    ):
        refuse_reload()
    return send(core, *arguments, **options)


def _serves_shards(core: Any) -> bool:
    return _names_our_format(getattr(getattr(core, "vllm_config", None), "load_config", None))


def _names_our_format(config: Any) -> bool:
    return getattr(config, "load_format", None) == "moeconv"
