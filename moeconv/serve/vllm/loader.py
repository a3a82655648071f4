"""`vllm serve OUT --load-format moeconv`. The rest of moeconv is imported only when that is run."""

import copy
from typing import Any

from vllm.config import replace
from vllm.logger import init_logger
from vllm.model_executor.model_loader import (
    DefaultModelLoader,
    get_model_loader,
    register_model_loader,
)

from moeconv.errors import Refusal
from moeconv.launch.vllm import COMMON_FORMATS
from moeconv.serve.discovery import is_output
from moeconv.serve.reloads import refuse_reload
from moeconv.serve.vllm.hooks import refuse_deep_sleep

_OVERRIDES = "--hf-overrides, --override-generation-config, --chat-template or --tokenizer"


def register() -> None:
    register_model_loader("moeconv")(ShardLoader)


class ShardLoader(DefaultModelLoader):
    """One of vLLM's own loaders reads common/, and the experts are handed over separately."""

    def __init__(self, load_config: Any) -> None:
        extra = dict(load_config.model_loader_extra_config)
        if (common_format := extra.pop("common_format", "auto")) not in COMMON_FORMATS:
            raise Refusal(
                f"common_format is {common_format!r} in --model-loader-extra-config.",
                f"Give one of {', '.join(COMMON_FORMATS)}.",
                code="bad_option",
            )
        super().__init__(replace(load_config, load_format="auto", model_loader_extra_config={}))
        self.common_loader = get_model_loader(
            replace(load_config, load_format=common_format, model_loader_extra_config=extra)
        )
        self.draft = False
        self.startup: Any = None
        self.rank_load: Any = None

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        # A draft model inherits the load format, but may be an ordinary checkpoint.
        self.draft, self.rank_load = model_config.runner_type == "draft", None
        location, revision = model_config.model, model_config.revision
        if self.draft and not is_output(location, revision, self.load_config.download_dir):
            return self.common_loader.load_model(vllm_config, model_config, prefix)

        from moeconv.engines.vllm.facts import VLLM
        from moeconv.serve.releases import release_checked

        with release_checked(VLLM):
            from moeconv.serve.read_ahead import ReadAhead
            from moeconv.serve.startup import Startup, refused_feature
            from moeconv.serve.transport import thread_count
            from moeconv.serve.vllm import guards
            from moeconv.serve.vllm import layers as vllm_layers

            self.parallel = vllm_config.parallel_config
            self.startup = Startup.open(VLLM, location, revision)
            if vllm_config.lora_config is not None:
                self.startup.require_portable("LoRA")
            if self.parallel.enable_elastic_ep:
                raise refused_feature("elastic EP", "Leave out --enable-elastic-ep")
            if getattr(self.parallel, "enable_fault_tolerance", False):  # it reloads lost experts
                raise refused_feature(
                    "fault tolerance",
                    "Leave out --enable-fault-tolerance and --fault-tolerance-config",
                )
            rank = None if self.draft else vllm_layers.expected_rank(self.parallel)
            rank = self.startup.own_rank(rank, self.parallel.world_size_across_dp)
            self.threads = thread_count(vllm_layers.ranks_on_node(self.parallel))
            share = vllm_layers.share(self.parallel)
            with self.startup.checking(share, self.threads, _OVERRIDES, self.draft):
                self.read_ahead = ReadAhead(self.startup.output, rank)
                try:
                    model = super().load_model(vllm_config, model_config, prefix)
                finally:
                    self.read_ahead.stop()
        self.rank_load.finish(model)
        guards.forbid_reloads(model)
        if self.rank_load.replaced_scalars:
            guards.forbid_copies(model, vllm_config)
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        from moeconv.serve.vllm import layers as vllm_layers
        from moeconv.serve.vllm.rank_load import VllmRankLoad

        if not self.startup or self.rank_load:  # it did not build this model, or has filled it
            refuse_reload()
        stage = model if self.parallel.pipeline_parallel_size > 1 else None
        if self.draft:  # its experts are in common/
            self.startup.require_servable()
        layer_bindings = (
            [] if self.draft else self.startup.layer_bindings(vllm_layers.describe(model), stage)
        )
        self.rank_load = VllmRankLoad(layer_bindings, self.threads, init_logger("vllm.moeconv"))
        common = copy.copy(model_config)
        common.model = str(self.startup.common_folder)
        self.common_loader.load_weights(model, common)
        self.read_ahead.stop()

    def reload_model(self, *_: Any, **__: Any) -> None:
        refuse_reload()

    def on_sleep(self, level: int) -> None:
        """For a program that drives the workers itself. A server has refused by now."""
        refuse_deep_sleep(level)
