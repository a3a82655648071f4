"""`vllm serve OUT --load-format moeconv`. The rest of moeconv is imported only when that is run."""

import copy
from typing import Any

from vllm.config import replace
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from moeconv.engines.loader.discovery import find_manifest


def register() -> None:
    register_model_loader("moeconv")(ShardLoader)


class ShardLoader(DefaultModelLoader):
    """vLLM's default loader, pointed at common/, with the experts handed over separately."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="auto"))
        self.startup: Any = None

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        from moeconv.engines.loader.startup import Startup
        from moeconv.engines.vllm import layers as vllm_layers
        from moeconv.engines.vllm.facts import VLLM

        # A draft model inherits the load format, but may be an ordinary checkpoint.
        self.draft = model_config.runner_type == "draft"
        self.whole_model = vllm_config.parallel_config.pipeline_parallel_size == 1
        if not self.draft or find_manifest(model_config.model, model_config.revision):
            vllm_layers.refuse_unsupported(vllm_config)
            self.startup = Startup.open(VLLM, model_config.model, model_config.revision)
        return super().load_model(vllm_config, model_config, prefix)

    def load_weights(self, model: Any, model_config: Any) -> None:
        from moeconv.engines.vllm import layers as vllm_layers

        if self.startup:
            layers = [] if self.draft else vllm_layers.describe(model)  # a draft's are in common/
            vllm_layers.hand_over(
                self.startup.handoffs(layers, self.whole_model and not self.draft)
            )
            model_config = copy.copy(model_config)
            model_config.model = str(self.startup.common_folder())
        super().load_weights(model, model_config)

    def reload_model(self, *_: Any, **__: Any) -> None:
        from moeconv.engines.loader.handoff import refuse_reload

        refuse_reload()
