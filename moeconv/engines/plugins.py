"""The entry points that vLLM and SGLang call in each of their processes, for any model.

Importing an engine's loaders takes seconds, and some of its processes never do. So each plugin
waits until the engine has itself imported the module that it extends.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def register_vllm() -> None:
    _register_after("vllm.model_executor.model_loader", "vllm.loader", "register")
    _register_after("vllm.transformers_utils.config", "vllm.hooks", "register_config")
    _register_after("vllm.engine.arg_utils", "vllm.hooks", "register_arguments")
    _register_after("vllm.v1.engine.core", "vllm.hooks", "register_core")


def register_sglang() -> None:
    _register_after("sglang.srt.model_loader", "sglang.loader", "register")
    _register_after("sglang.srt.configs.model_config", "sglang.hooks", "register_config")
    _register_after(
        "sglang.srt.speculative.pp_draft_embedding", "sglang.hooks", "register_draft_embedding"
    )
    _register_after(
        "sglang.srt.managers.scheduler_components.weight_updater",
        "sglang.hooks",
        "register_updater",
    )


def _register_after(package: str, module: str, function: str) -> None:
    loader = f"moeconv.serve.{module}"

    def register() -> None:
        try:
            getattr(import_module(loader), function)()
        except Exception:  # a release that the loader does not fit must still serve other models
            from moeconv.engines.serving import ENGINES
            from moeconv.serve.releases import release_problem

            logging.getLogger("moeconv").exception(
                release_problem(ENGINES[module.partition(".")[0]])
            )

    if package in sys.modules:
        register()
    else:
        sys.meta_path.insert(0, _Watcher(package, register))


class _Watcher:
    """An import hook that runs an action once a package has been imported."""

    def __init__(self, package: str, action: Callable[[], None]) -> None:
        self.package, self.action = package, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self.package else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            self.action()

        loader.exec_module = execute_then_act
        return spec
