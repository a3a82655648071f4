"""A hook runs for every model, in any release, so it relies on no name or signature."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: object, name: str, hook: Callable[..., Any]) -> None:
    """Calls go to the hook, with the original as its first argument, if there is such a name."""
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def hooked(*arguments: Any, **options: Any) -> Any:
        return hook(original, *arguments, **options)

    setattr(owner, name, hooked)


def argument(
    name: str, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """What a call gives for this parameter. None if it gives nothing, or there is no such one."""
    by_position = dict(zip(inspect.signature(function).parameters, arguments, strict=False))
    return (by_position | options).get(name)
