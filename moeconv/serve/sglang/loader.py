"""SGLang's list of load formats is closed, so this loader is chosen on finding a manifest."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from sglang.srt.model_loader.loader import (
    BaseModelLoader,
    DefaultModelLoader,
    RunaiModelStreamerLoader,
)
from sglang.srt.model_loader.utils import get_model_architecture

from moeconv.serve.hooking import argument
from moeconv.serve.reloads import reload_refusal
from moeconv.serve.sglang.hooks import FROM_SHARDS, hook, is_ours

_OVERRIDES = (
    "--json-model-override-args, --preferred-sampling-params, --chat-template or --tokenizer-path"
)


def register() -> None:
    hook("sglang.srt.model_loader.loader.get_model_loader", _choose_loader)


def _choose_loader(choose: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    loader = choose(*arguments, **options)
    load_config, model_config = (
        argument(name, choose, arguments, options) for name in ("load_config", "model_config")
    )
    # Other loaders take their weights from somewhere else than the model's files.
    reads_files = isinstance(loader, DefaultModelLoader | RunaiModelStreamerLoader)
    if not (reads_files and getattr(model_config, "quantization", None)):
        return loader
    ours = is_ours(model_config, getattr(load_config, "download_dir", None))
    return ShardLoader(load_config, loader) if ours else loader


class ShardLoader(DefaultModelLoader):
    """The loader that SGLang chose reads common/, and the experts are handed over separately."""

    def __init__(self, load_config: Any, common_loader: Any) -> None:
        BaseModelLoader.__init__(self, load_config)  # the other loader has checked its options
        self.common_loader = common_loader
        self.read_ahead: Any = None
        self.checks = contextlib.ExitStack()  # from the model's construction to the end of its load

    def load_model(self, **configs: Any) -> Any:
        from moeconv.engines.sglang.facts import SGLANG
        from moeconv.serve.releases import release_checked

        try:
            with release_checked(SGLANG), self.checks:
                return super().load_model(**configs)
        finally:
            if self.read_ahead:
                self.read_ahead.stop()

    def load_weights(self, *, model: Any, model_config: Any, device_config: Any) -> Any:
        from moeconv.serve.sglang import layers as sglang_layers

        rank_load = sglang_layers.hand_over(self.startup, model, model_config.is_draft_model)
        common = copy.copy(model_config)
        common.model_path = str(self.startup.common_folder)
        if isinstance(self.common_loader, RunaiModelStreamerLoader):  # its `load_model` sets this
            on_gpu = device_config.device_type == "cuda"
            self.common_loader.target_device_str = (
                f"cuda:{device_config.gpu_id}" if on_gpu else "cpu"
            )
        model = super().load_weights(model=model, model_config=common, device_config=device_config)
        self.checks.close()
        rank_load.finish(model)
        if not model_config.is_draft_model:
            setattr(model, FROM_SHARDS, True)
            # With this, SGLang turns down every kind of update before it writes anything.
            model._derived_weight_cache_error = str(reload_refusal())
        return model

    def _get_all_weights(self, model_config: Any, model: Any) -> Any:
        return self.common_loader._get_all_weights(model_config, model)

    def load_weights_and_postprocess(self, model: Any, weights: Any, device: torch.device) -> None:
        self.load_weights_only(model, weights, device)
        self.read_ahead.stop()
        self.postprocess_weights(model, device)

    def construct_model(self, *, model_config: Any, device_config: Any) -> Any:
        from moeconv.engines.sglang.facts import SGLANG
        from moeconv.serve.read_ahead import ReadAhead
        from moeconv.serve.sglang import layers as sglang_layers
        from moeconv.serve.startup import Startup

        self.startup = Startup.open(SGLANG, model_config.model_path, model_config.revision)
        sglang_layers.refuse_unsupported(self.startup)
        draft, threads = model_config.is_draft_model, sglang_layers.load_threads()
        self.checks.enter_context(
            self.startup.checking(sglang_layers.share(), threads, _OVERRIDES, draft)
        )
        rank = None if draft else sglang_layers.expected_rank(self.startup)
        self.read_ahead = ReadAhead(self.startup.output, rank)
        with contextlib.ExitStack() as stack:
            # Llama 4 builds its vision tower only if it finds that in the checkpoint's index.
            if hasattr(get_model_architecture(model_config)[0], "_has_vision_weights"):
                stack.enter_context(
                    _index_of(self.startup.common_tensors(), model_config.hf_config)
                )
            return super().construct_model(model_config=model_config, device_config=device_config)


@contextlib.contextmanager
def _index_of(tensors: Iterable[str], hf_config: Any) -> Iterator[None]:
    """Has the config name a folder with an index of these tensors, which an output's root lacks."""
    location = hf_config._name_or_path
    with tempfile.TemporaryDirectory() as folder:
        index = {"weight_map": dict.fromkeys(tensors, "")}
        Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
        hf_config._name_or_path = folder
        try:
            yield
        finally:
            hf_config._name_or_path = location
