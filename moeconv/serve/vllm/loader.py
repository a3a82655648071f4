"""moeconv's loader in vLLM. One of vLLM's own reads common/, and the experts are handed over."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm.config import LoadConfig, get_current_vllm_config, replace
from vllm.logger import init_logger
from vllm.model_executor.model_loader import (
    BaseModelLoader,
    get_model_loader,
    register_model_loader,
)

from moeconv.errors import Refusal
from moeconv.serve.discovery import is_output, named_shards
from moeconv.serve.vllm.names import BUCKET_KEY, model_name, pinned_revision
from moeconv.serve.vllm.reloads import refuse_reload

_SETTINGS = "MOECONV_CACHE", "MOECONV_KNOWN_ANSWER", "MOECONV_LOAD_THREADS"


class ShardLoadConfig(LoadConfig):
    """Unpickling it imports this module, in a process that loads no plugins: `vllm preload`'s."""

    @classmethod
    def of(cls, vllm_config: Any, load_format: str) -> "ShardLoadConfig":
        """`load_format` is the one asked for. For a bucket, vLLM has put its streamer in."""
        given, model = vllm_config.load_config, vllm_config.model_config
        extra = dict(given.model_loader_extra_config)
        if load_format != "moeconv":
            extra["common_format"] = load_format if model.model_weights else given.load_format
        _require_common_format(extra.get("common_format", "auto"))
        # Ray's workers would not see the variables.
        extra["settings"] = {name: os.environ[name] for name in _SETTINGS if name in os.environ}
        if (location := named_shards()) and location != extra.get(BUCKET_KEY):
            extra["shards"] = [model_name(model), pinned_revision(model), location]
        return cls(**vars(given) | {"load_format": "moeconv", "model_loader_extra_config": extra})


def _require_common_format(name: str) -> None:
    from moeconv.launch.vllm import COMMON_FORMATS

    if name not in COMMON_FORMATS:
        raise Refusal(
            f"The load format {name!r} cannot read the shards' common/.",
            f"Give one of {', '.join(COMMON_FORMATS)}, as --load-format or as common_format.",
            code="bad_option",
        )


def _require_same_output(startup: Any, folder: str) -> None:
    """The folder is named by its content."""
    if startup.output.path.name != Path(folder).name:
        raise Refusal(
            f"{startup.location} was replaced after vLLM had read its config.",
            "Start again.",
            code="engine_mismatch",
        )


@register_model_loader("moeconv")
class ShardLoader(BaseModelLoader):
    """The rest of moeconv is imported only when it runs."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        extra = dict(load_config.model_loader_extra_config)
        self.named = extra.pop("shards", None)  # the source, its revision, and MOECONV_SHARDS
        for name, value in extra.pop("settings", {}).items():
            os.environ.setdefault(name, value)
        self.bucket = extra.pop(BUCKET_KEY, None)  # the model, for which vLLM has a local folder
        _require_common_format(name := extra.pop("common_format", "auto"))
        self.common_loader = get_model_loader(
            replace(load_config, load_format=name, model_loader_extra_config=extra)
        )
        self.loading: Any = None

    def download_model(self, model_config: Any) -> None:
        """Each rank fetches its own files, once it knows which they are."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        if not self._is_ours(model_config):
            return self.common_loader.load_model(vllm_config, model_config, prefix)
        from moeconv.serve import stages

        with stages.timing(init_logger("vllm.moeconv")):
            with self._started(vllm_config, model_config) as loading:
                model = super().load_model(vllm_config, model_config, prefix)
            loading.finish(model)
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        if not self._is_ours(model_config):
            self.common_loader.load_weights(model, model_config)
        elif hasattr(model, "moeconv_loading"):
            refuse_reload()
        elif self.loading:
            self.loading.load_weights(model, model_config)
        else:  # `vllm preload` builds the model, and runs the layout steps, itself
            with self._started(get_current_vllm_config(), model_config) as loading:
                loading.load_weights(model, model_config)
            loading.finish_after_steps(model)

    def get_all_weights(self, model_config: Any, model: Any) -> Any:
        """For a reload, as after sleep level 2."""
        if loading := getattr(model, "moeconv_loading", None):
            return loading.weights_again(model, model_config)
        return self.common_loader.get_all_weights(model_config, model)

    def _is_ours(self, model_config: Any) -> bool:
        """A draft inherits the load format, but may be another checkpoint."""
        if model_config.runner_type != "draft":
            return True
        if self.named:
            model, revision, _ = self.named
            asked = getattr(model_config.revision, "initial", model_config.revision)
            at_revision = asked is None or pinned_revision(model_config) == revision
            return model_name(model_config) == model and (at_revision or os.path.isdir(model))
        return is_output(model_config.model, model_config.revision, self.load_config.download_dir)

    @contextmanager
    def _started(self, vllm_config: Any, model_config: Any) -> Iterator[Any]:
        from moeconv.serve.releases import release_checked

        with release_checked("vllm") as engine:
            from moeconv.serve import stages
            from moeconv.serve.startup import Startup
            from moeconv.serve.vllm.loading import Loading

            stages.ended("imports")
            folder = model_config.model
            if self.bucket and not self.named and folder == vllm_config.model_config.model:
                startup = Startup.open(engine, self.bucket, None, self.bucket)
                _require_same_output(startup, folder)
            else:
                startup = Startup.open(engine, *self.named or (folder, model_config.revision))
            stages.ended("opening the shards, and checking their source")
            draft = model_config.runner_type == "draft"
            loading = Loading(startup, vllm_config, draft, self.common_loader)
            with loading.reading():
                self.loading = loading
                yield loading
        self.loading = None
