"""SGLang's list of load formats is closed, so this loader is chosen on finding a manifest."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import get_model_architecture

from moeconv.engines.loader.discovery import find_manifest
from moeconv.engines.sglang.hooks import hook


def register() -> None:
    hook("sglang.srt.model_loader.loader.get_model_loader", _choose_loader)


def _choose_loader(choose: Callable[..., Any], load_config: Any, model_config: Any = None) -> Any:
    loader = choose(load_config, model_config)
    # Other loaders take their weights from somewhere else than the model's files.
    if not (isinstance(loader, DefaultModelLoader) and model_config and model_config.quantization):
        return loader
    manifest = find_manifest(model_config.model_path, model_config.revision)
    return ShardLoader(load_config) if manifest else loader


class ShardLoader(DefaultModelLoader):
    """SGLang's default loader, pointed at common/, with the experts handed over separately."""

    def load_weights(self, *, model: Any, model_config: Any, device_config: Any) -> Any:
        from moeconv.engines.sglang import layers as sglang_layers

        sglang_layers.hand_over(self.startup, model, model_config.is_draft_model)
        common = copy.copy(model_config)
        common.model_path = str(self.startup.common_folder())
        return super().load_weights(model=model, model_config=common, device_config=device_config)

    def construct_model(self, *, model_config: Any, device_config: Any) -> Any:
        from moeconv.engines.loader.startup import Startup
        from moeconv.engines.sglang import layers as sglang_layers
        from moeconv.engines.sglang.facts import SGLANG

        sglang_layers.refuse_unsupported()
        self.startup = Startup.open(SGLANG, model_config.model_path, model_config.revision)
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
