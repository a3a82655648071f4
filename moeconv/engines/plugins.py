"""The entry points that vLLM and SGLang call in each of their processes, for any model."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pkgutil import resolve_name

from moeconv.serve.hooking import Patch, after_import, wrap


def register_vllm() -> None:
    from moeconv.serve.vllm.patches import LOADER, PATCHES

    _register_after(LOADER[0], partial(import_module, LOADER[1]))
    _patch(PATCHES)


def register_sglang() -> None:
    from moeconv.serve.sglang.patches import PATCHES

    _patch(PATCHES)


def _patch(patches: Iterable[Patch]) -> None:
    for patch in patches:
        _register_after(patch.module, partial(_apply, patch))


def _apply(patch: Patch) -> None:
    wrap(patch, resolve_name(patch.hook))


def _register_after(module: str, action: Callable[[], object]) -> None:
    def register() -> None:
        try:
            action()
        except Exception:  # a release that the loader does not fit must still serve other models
            from moeconv.serve.releases import release_problem

            logging.getLogger("moeconv").exception(release_problem(module.partition(".")[0]))

    after_import(module, register)
