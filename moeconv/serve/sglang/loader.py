"""The loader that SGLang chose reads common/, and the experts are handed over separately."""

import contextlib
import copy
import dataclasses
import itertools
import json
import logging
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sglang.srt.model_loader.loader import BaseModelLoader, DefaultModelLoader
from sglang.srt.model_loader.utils import get_model_architecture
from sglang.srt.runtime_context import get_model

from moeconv.convert.draft_tensors import draft_tensors
from moeconv.serve import node_store, read_ahead, stages
from moeconv.serve.binding import LayerBinding
from moeconv.serve.discovery import named_shards
from moeconv.serve.drafts import give_up_slices
from moeconv.serve.known_answer import check_known_answer
from moeconv.serve.rank_load import RankLoad, give_back_step
from moeconv.serve.releases import release_checked, running
from moeconv.serve.sglang import discovery, layers, reloads
from moeconv.serve.sglang.kernel_call import SglangKernel
from moeconv.serve.startup import Startup

_OVERRIDES = (
    "--json-model-override-args, --preferred-sampling-params, --chat-template or --tokenizer-path"
)
_FORMATS = (
    *("auto", "safetensors", "fastsafetensors", "instanttensor"),
    *("mistral", "layered", "runai_streamer"),
)

_log = logging.getLogger("sglang.moeconv")
# By a model's config, which an update gives to its new loader: its shards, and if it can reload.
_loaded = weakref.WeakKeyDictionary[Any, tuple[Startup, bool]]()


def open_startup(model: str, revision: str | None) -> Startup:
    return Startup.open(running("sglang"), model, revision)


class ShardLoader(DefaultModelLoader):
    def __init__(self, load_config: Any, common_loader: Any) -> None:
        BaseModelLoader.__init__(self, load_config)  # the other loader has checked its options
        self.common_loader = common_loader
        self.startup: Startup | None = None
        self.config: Any = None
        self.bindings: list[LayerBinding] = []
        self.updating = self.reloadable = False

    def load_model(self, *, model_config: Any, device_config: Any) -> Any:
        with release_checked("sglang"), stages.timing(_log):
            if named_shards():
                self._refuse_other_sources(model_config)
            startup = open_startup(discovery.model_name(model_config), model_config.revision)
            self.startup, self.config = startup, model_config
            stages.ended("opening the shards, and checking their source")
            layers.refuse_unsupported(startup)
            on_gpu = device_config.device_type == "cuda"  # Run:ai's own `load_model` would set it
            self.common_loader.target_device_str = (
                f"cuda:{device_config.gpu_id}" if on_gpu else "cpu"
            )
            with self._reading(startup), _index_for(startup, model_config):
                model = super().load_model(model_config=model_config, device_config=device_config)
            stages.ended("waiting for common/ to be hashed")
            check_known_answer(startup.engine, self.bindings, partial(SglangKernel, model), _log)
            stages.ended("the known answer")
            node_store.release(startup.output)
        _loaded[model_config] = startup, self.reloadable
        if not (startup.named or model_config.is_draft_model):
            model.add_module(discovery.GUARD, reloads.Guard(startup, self.reloadable))
        return model

    def _get_all_weights(self, model_config: Any, model: Any) -> Any:
        assert self.startup
        common = copy.copy(model_config)
        common.model_path = str(self.startup.common_folder)
        vars(common).pop("model_weights", None)  # the bucket that Run:ai's loader would stream
        return self.common_loader._get_all_weights(common, model)

    def _get_weights_iterator(self, source: Any, **options: Any) -> Any:
        """Only an update from disk comes here."""
        self.config, self.updating = source.model_config, True
        self.startup = _shards_for_update(self.config)
        if self.startup:
            source = dataclasses.replace(source, model_or_path=str(self.startup.common_folder))
        return super()._get_weights_iterator(source, **options)

    def load_weights_and_postprocess(self, model: Any, weights: Any, device: torch.device) -> None:
        if not self.startup:
            self.common_loader.load_weights_and_postprocess(model, weights, device)
        elif not self.updating:
            self._fill(self.startup, model, weights, device)
        else:
            with self._reading(self.startup):
                self._fill(self.startup, model, weights, device)
            node_store.release(self.startup.output)

    def _fill(self, startup: Startup, model: Any, weights: Any, device: torch.device) -> None:
        stages.ended("building the model")
        if (found := layers.layer_bindings(startup, model, self.config, _log)) is None:
            weights = itertools.chain(weights, draft_tensors(startup.output))
        bindings = self.bindings = found or []
        stages.ended("matching the layers")
        built = [reloads.loaded_shapes(each.engine) for each in bindings]
        try:
            rank_load = RankLoad(bindings, layers.load_threads(startup), _log)
            try:
                self.load_weights_only(model, weights, device)
            except Exception as error:
                if not (bindings and bindings[0].prefix in startup.manifest.drafts):
                    raise
                give_up_slices(bindings, error, _log)
                bindings = self.bindings = []
                rank_load, common = RankLoad([], 1, _log), self._get_all_weights(self.config, model)
                weights = itertools.chain(common, draft_tensors(startup.output))
                self.load_weights_only(model, weights, device)
            self.read_ahead.stop()
            stages.ended("loading common/")
            self.postprocess_weights(model, device)
            rank_load.finish()
        finally:  # after a failure, SGLang's rollback must find its own steps
            for each in bindings:
                give_back_step(each.engine.module)
        self.reloadable = all(map(reloads.takes_weights_again, bindings, built))

    @contextlib.contextmanager
    def _reading(self, startup: Startup) -> Iterator[None]:
        draft = self.config.is_draft_model
        with startup.checking(layers.share(), layers.load_threads(startup), _OVERRIDES, draft):
            rank = None if draft else layers.expected_rank(startup)
            self.read_ahead = read_ahead.ReadAhead(startup.output, rank)
            stages.ended("fetching and checking small files")
            try:
                yield
            finally:
                self.read_ahead.stop()

    def _refuse_other_sources(self, model_config: Any) -> None:
        settings, given = get_model(), self.load_config.load_format
        load_format = getattr(given, "value", given)
        refused = {
            "--weight-cache-mode": settings.weight_cache_mode != "off",
            f"--load-format {load_format}": load_format not in _FORMATS,
            "--model-checksum": settings.model_checksum is not None,
            "--modelopt-quant": getattr(model_config, "modelopt_quant", None),
        }
        if flag := next((flag for flag, is_given in refused.items() if is_given), None):
            raise discovery.refused_with_variable(flag)


def _shards_for_update(config: Any) -> Startup | None:
    """None if it is to other weights. Those may have been written over the model's own folder."""
    if config not in _loaded:
        return None
    startup, reloadable = _loaded[config]
    if not startup.still_serves(config.model_path):
        _log.info("moeconv: %s has other weights than the shards.", config.model_path)
        return None
    if not reloadable:
        raise reloads.no_reload("Nothing was changed. Restart the server")
    return startup


def _index_for(startup: Startup, config: Any) -> contextlib.AbstractContextManager[None]:
    """Llama 4 builds its vision tower only if it finds that in an index on this machine."""
    has_own = startup.named and os.path.isdir(discovery.model_name(config))
    if has_own or not hasattr(get_model_architecture(config)[0], "_has_vision_weights"):
        return contextlib.nullcontext()
    return _index_of(startup.common_tensors(), config.hf_config)


@contextlib.contextmanager
def _index_of(tensors: Iterable[str], hf_config: Any) -> Iterator[None]:
    """Has the config name a folder with an index of these tensors."""
    location = hf_config._name_or_path
    with tempfile.TemporaryDirectory() as folder:
        index = {"weight_map": dict.fromkeys(tensors, "")}
        Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
        hf_config._name_or_path = folder
        try:
            yield
        finally:
            hf_config._name_or_path = location
