"""Patching an engine. A hook runs for every model, in any release, so it relies on no signature.

Every process of an engine imports this, so it imports nothing of moeconv or the engine.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Patch:
    module: str  # the engine's
    name: str  # of a function in it, or `Class.method`
    hook: str  # as `module:function`. It is called with the original as its first argument
    releases: str = ""  # those that have the name, as pip would say it; by default, all


def wrap(patch: Patch, hook: Callable[..., Any]) -> None:
    """A release that lacks the name is left as it is."""
    try:
        original = attrgetter(patch.name)(module := sys.modules[patch.module])
    except AttributeError:
        return

    @functools.wraps(original)
    def hooked(*arguments: Any, **options: Any) -> Any:
        return hook(original, *arguments, **options)

    owner, _, name = patch.name.rpartition(".")
    # A function may have been imported by name elsewhere.
    for holder in [getattr(module, owner)] if owner else [*sys.modules.values()]:
        if owner or getattr(holder, "__dict__", {}).get(name) is original:
            setattr(holder, name, hooked)


def argument(
    name: str, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """What a call gives for this parameter. None if it gives nothing, or there is no such one."""
    by_position = dict(zip(inspect.signature(function).parameters, arguments, strict=False))
    return (by_position | options).get(name)


def after_import(module: str, action: Callable[[], None]) -> None:
    """Importing an engine's loaders takes seconds, and some of its processes never do."""
    if module in sys.modules:
        action()
    elif watcher := _Watcher.of(module):
        watcher.actions.append(action)
    else:
        sys.meta_path.insert(0, _Watcher(module, [action]))


@dataclass(eq=False)
class _Watcher:
    """An import hook that runs some actions once a module has been imported."""

    module: str
    actions: list[Callable[[], None]]

    @classmethod
    def of(cls, module: str) -> "_Watcher | None":
        return next((w for w in sys.meta_path if isinstance(w, cls) and w.module == module), None)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self.module else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            for action in self.actions:
                action()

        loader.exec_module = execute_then_act
        return spec
