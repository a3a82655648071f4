"""The hooks that patches.py lists. Each leaves any other model alone."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moeconv.errors import Refusal
from moeconv.serve.discovery import in_bucket, is_output, named_shards, open_shards
from moeconv.serve.hooking import argument
from moeconv.serve.vllm.names import BUCKET_KEY

# These read no checkpoint: they take the weights from another process, or make them up.
_NO_CHECKPOINT = ("ipc_cache", "model_share", "dummy")

_given_as_shards: set[str] = set()  # the look-ups of headers are told only the model's name


def choose_loader(
    create: Callable[..., Any], given: Any, /, *arguments: Any, **options: Any
) -> Any:
    model, revision = getattr(given, "model", None), getattr(given, "revision", None)
    if not isinstance(model, str):
        return create(given, *arguments, **options)
    load_format = given.load_format
    replaced = is_output(model, revision, given.download_dir)
    if in_bucket(model) and (replaced or named_shards()):
        # A bucket's client does not survive a fork. `vllm serve` sets this too, and `LLM` does not.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    if in_bucket(model) and (replaced or (load_format == "moeconv" and not named_shards())):
        model = _from_node(given)
    elif in_bucket(model) and load_format == "moeconv":  # which vLLM refuses for a URL
        given.load_format = "auto"
    if replaced or (given.load_format == "moeconv" and not named_shards()):
        _given_as_shards.add(model)
        _draft_at_revision(given)
    config = create(given, *arguments, **options)
    ours = replaced or named_shards() or given.load_format == "moeconv"
    if ours and config.load_config.load_format not in _NO_CHECKPOINT:
        from moeconv.serve.vllm.loader import ShardLoadConfig

        config.load_config = ShardLoadConfig.of(config, load_format)
    return config


def _from_node(given: Any) -> str:
    """Puts the node's folder in the URL's place. vLLM takes only its own streamer for a URL."""
    from moeconv.serve.shared_check import fetch_shared

    url, output = given.model.rstrip("/"), open_shards(given.model, None)
    fetch_shared(output)

    def local(name: Any) -> Any:
        inside = isinstance(name, str) and f"{name}/".startswith(f"{url}/")
        return str(output.path / name.removeprefix(url).strip("/")) if inside else name

    given.served_model_name = given.served_model_name or given.model
    if given.load_format not in _NO_CHECKPOINT:
        given.model_loader_extra_config = given.model_loader_extra_config | {
            BUCKET_KEY: given.model
        }
    for name in vars(given).keys() & {"model", "tokenizer", "hf_config_path", "spec_model"}:
        setattr(given, name, local(getattr(given, name)))
    if given.speculative_config:
        given.speculative_config = {k: local(v) for k, v in given.speculative_config.items()}
    return str(output.path)


def _draft_at_revision(given: Any) -> None:
    """A draft in the model's own repository would be taken from `main`, whatever --revision is."""
    settings = given.speculative_config or {}
    method, model, tokens = (
        getattr(given, f"spec_{n}", None) for n in ("method", "model", "tokens")
    )
    own = (settings.get("model") or model) in (None, given.model)
    if (settings or method or model or tokens) and own and not settings.get("revision"):
        given.speculative_config = settings | {"revision": given.revision}


def headers_in_folder(read: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    folder = argument("local_dir", read, arguments, options)
    if isinstance(folder, Path) and folder.is_dir() and is_output(str(folder), None):
        return read(folder / "common")
    return read(*arguments, **options)


def headers_on_hub(read: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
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
