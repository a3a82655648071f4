"""The entry points that vLLM and SGLang call in each of their processes, for any model.

Importing an engine's loaders takes seconds, and some of its processes never do. So each plugin
waits until the engine has imported them itself.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def register_vllm() -> None:
    _register_after("vllm.model_executor.model_loader", "moeconv.engines.vllm_loader")


def register_sglang() -> None:
    _register_after("sglang.srt.model_loader", "moeconv.engines.sglang_loader")


def _register_after(package: str, loader: str) -> None:
    def register() -> None:
        try:
            import_module(loader).register()
        except Exception:  # a release that the loader does not fit must still serve other models
            logging.getLogger("moeconv").exception("%s does not fit this %s", loader, package)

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
