"""One model from shards in a vLLM worker: its load, and its reloads."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import layerwise

from moeconv.convert.draft_tensors import draft_tensors
from moeconv.engines.kv_identity import PathUse
from moeconv.engines.vllm.connectors import path_use
from moeconv.serve import node_store, stages
from moeconv.serve.binding import LayerBinding
from moeconv.serve.discovery import is_output
from moeconv.serve.drafts import draft_bindings, give_up_slices, is_whole_model
from moeconv.serve.known_answer import check_known_answer
from moeconv.serve.rank_load import RankLoad, Step, around_next_step
from moeconv.serve.read_ahead import ReadAhead
from moeconv.serve.startup import Startup, refused_feature
from moeconv.serve.transport import thread_count
from moeconv.serve.vllm import layers
from moeconv.serve.vllm.copies import forbid_copies
from moeconv.serve.vllm.kernel_call import VllmKernel
from moeconv.serve.vllm.names import model_name
from moeconv.serve.vllm.rank_load import VllmRankLoad
from moeconv.serve.vllm.reloads import FromShards, refuse_reload, stop_if_updated

_OVERRIDES = "--hf-overrides, --override-generation-config, --chat-template or --tokenizer"

log = init_logger("vllm.moeconv")


class Loading:
    def __init__(self, startup: Startup, config: Any, draft: bool, common_loader: Any) -> None:
        self._startup, self._config, self._draft = startup, config, draft
        self._common_loader = common_loader
        self._parallel = parallel = config.parallel_config
        self._threads = thread_count(layers.ranks_on_node(parallel), startup.output.store.streamed)
        self._bindings: list[LayerBinding] = []
        self._unsliced = False  # a draft whose experts go through the engine's weight loader
        uses = path_use([config.kv_transfer_config, config.ec_transfer_config])
        if uses is PathUse.KEYS:
            startup.require_own_name()
        if getattr(config.weight_transfer_config, "backend", None) == "sparse_disk":
            raise refused_feature("sparse_disk weight transfer", "Choose another backend for it")
        if parallel.enable_elastic_ep:
            raise refused_feature("elastic EP", "Leave out --enable-elastic-ep")
        if getattr(parallel, "enable_fault_tolerance", False):  # it reloads single experts
            raise refused_feature(
                "fault tolerance", "Leave out --enable-fault-tolerance and --fault-tolerance-config"
            )

    @contextmanager
    def reading(self) -> Iterator[None]:
        rank = None if self._draft else layers.expected_rank(self._parallel)
        rank = self._startup.own_rank(rank, self._parallel.world_size_across_dp)
        with self._checking():
            self._read_ahead = ReadAhead(self._startup.output, rank)
            stages.ended("fetching and checking small files")
            try:
                yield
            finally:
                self._read_ahead.stop()
        stages.ended("waiting for common/ to be hashed")

    def load_weights(self, model: Any, model_config: Any) -> None:
        stages.ended("building the model")
        built, media = layers.describe(model), model_config.multimodal_config
        self._draft &= not is_whole_model(self._startup.manifest, len(built))
        if self._draft:
            found = draft_bindings(self._startup, lambda: built, log)
            self._bindings, self._unsliced = found or [], found is None
        elif media and media.mm_encoder_only and not built:
            self._startup.require_servable()
        else:
            stage = model if self._parallel.pipeline_parallel_size > 1 else None
            self._bindings = self._startup.layer_bindings(built, stage)
        stages.ended("matching the layers")
        self._rank_load = VllmRankLoad(self._bindings, self._threads, log)
        try:
            self._load_common(model, model_config)
        except Exception as error:
            if not (self._draft and self._bindings):
                raise
            give_up_slices(self._bindings, error, log)
            self._bindings, self._unsliced = [], True
            self._rank_load = VllmRankLoad([], self._threads, log)
            self._load_common(model, model_config)
        self._read_ahead.stop()
        stages.ended("loading common/")

    def _load_common(self, model: Any, model_config: Any) -> None:
        if self._unsliced:
            load = model.load_weights
            model.load_weights = lambda weights: load(itertools.chain(weights, self._experts()))
        self._common_loader.load_weights(model, self._for_common(model_config))
        if self._unsliced:
            del model.load_weights

    def _experts(self) -> Iterator[Any]:
        if self._unsliced:
            yield from draft_tensors(self._startup.output)

    def finish(self, model: Any) -> None:
        """Once the engine has run its layout steps."""
        self._rank_load.finish()
        model.moeconv_loading = self
        replaced, config = self._rank_load.replaced_scalars, self._config
        self._takes_updates = self._draft or (self._startup.has_source_configs and not replaced)
        if replaced:
            forbid_copies(model, config)
        if not self._takes_updates:
            stop_if_updated(model)
        if config.weight_transfer_config and not self._takes_updates:
            raise refused_feature(
                "weight transfer, as they differ from their source in padding, config or scales",
                "Leave out --weight-transfer-config",
            )
        if config.model_config.enable_sleep_mode and not (self._has_steps or self._startup.named):
            raise refused_feature(
                "sleep mode on a kernel with no layout step", "Leave out --enable-sleep-mode"
            )
        check_known_answer(self._startup.engine, self._bindings, VllmKernel, log)
        stages.ended("the known answer")
        node_store.release(self._startup.output)

    def finish_after_steps(self, model: Any) -> None:
        def then_finish(step: Step) -> None:
            step()
            self.finish(model)

        if self._bindings and self._has_steps:
            around_next_step(self._bindings[-1].engine.module, then_finish)
        else:
            self.finish(model)

    def weights_again(self, model: Any, model_config: Any) -> Any:
        """Another checkpoint, or a source that has been written to, is read as vLLM would."""
        # Given a path, vLLM drops the revision.
        name, unpinned = model_name(model_config), model_config.revision is None
        if self._has_steps and self._startup.still_serves(name, unpinned):
            return FromShards(self._reloading(model, model_config))
        no_checkpoint = name == self._startup.location or is_output(name, model_config.revision)
        if not self._takes_updates or no_checkpoint:
            refuse_reload()  # before vLLM takes any weight away
        return self._common_loader.get_all_weights(model_config, model)

    def _reloading(self, model: Any, model_config: Any) -> Iterator[Any]:
        """It starts once vLLM has made the parameters ready for a checkpoint."""
        modules = [binding.engine.module for binding in self._bindings]
        states = [layerwise.get_layerwise_info(module) for module in modules]
        direct = getattr(model, "_direct_reload_begun", False)  # it runs every step at its end
        if not direct and not all(state.can_load() for state in states):
            refuse_reload()  # it is no reload, and the caller would find no experts
        with self._checking():
            yield from self._common_loader.get_all_weights(self._for_common(model_config), model)
        yield from self._experts()
        rank_load = RankLoad(self._bindings, self._threads, log, stepwise=True)
        if not direct:
            for module, state in zip(modules, states, strict=True):
                state.load_numel = max(state.load_numel, 1)  # or vLLM would pass over it
                layerwise.finalize_layerwise_processing(module, model_config)
            rank_load.finish()

    @property
    def _has_steps(self) -> bool:
        return not any(binding.engine.lays_out_on_load for binding in self._bindings)

    def _checking(self) -> AbstractContextManager[None]:
        share = layers.share(self._parallel)
        return self._startup.checking(share, self._threads, _OVERRIDES, self._draft)

    def _for_common(self, model_config: Any) -> Any:
        common = copy.copy(model_config)
        common.model, common.model_weights = str(self._startup.common_folder), ""
        return common
