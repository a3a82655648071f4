"""SGLang's list of load formats is closed, so this loader is chosen on finding a manifest."""

import copy
from collections.abc import Callable
from typing import Any

from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from moeconv.engines.discovery import find_manifest


def register() -> None:
    HookRegistry.register(
        "sglang.srt.model_loader.loader.get_model_loader", _choose_loader, HookType.AROUND
    )
    HookRegistry.apply_hooks()  # SGLang has usually applied the other plugins' hooks already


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
        from moeconv.engines import sglang_layers

        sglang_layers.hand_over(self.startup, model, model_config.is_draft_model)
        common = copy.copy(model_config)
        common.model_path = str(self.startup.common_folder())
        return super().load_weights(model=model, model_config=common, device_config=device_config)

    def construct_model(self, *, model_config: Any, device_config: Any) -> Any:
        from moeconv.engines import sglang_layers
        from moeconv.engines.sglang_facts import SGLANG
        from moeconv.engines.startup import Startup

        sglang_layers.refuse_unsupported()
        self.startup = Startup.open(SGLANG, model_config.model_path, model_config.revision)
        return super().construct_model(model_config=model_config, device_config=device_config)
