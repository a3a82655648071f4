"""What every public function checks of its arguments, before it does anything."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from moeconv.errors import Refusal
from moeconv.stores.open import FOLDER, kind_of
from moeconv.stores.paths import refuse_url

P = ParamSpec("P")
T = TypeVar("T")

_LOCATIONS = ("source", "out", "destination", "path", "repo", "push", "base_model")
# The command line's name for an argument, where that is not the flag of the same name.
_TYPED = {
    "source": "SRC",
    "verify.source": "--source",
    "out": "-o",
    **dict.fromkeys(("verify.out", "merge.out", "push.out", "load_rank.out"), "OUT"),
    "destination": "-o",
    "path": "PATH",
    "push.repo": "TO",
    "pull.repo": "FROM",
    "methods": "--method",
}


def with_checked_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Refuses blank text, which is what an unset variable leaves, and a URL as a location."""
    parameters = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        for name, value in (*zip(parameters, args, strict=False), *kwargs.items()):
            items = value if isinstance(value, list | tuple | set | frozenset) else [value]
            for item in [value] if name == "launch" else items:  # its words may be blank
                if isinstance(item, str | os.PathLike):
                    _check(function.__name__, name, os.fsdecode(item))
        return function(*args, **kwargs)

    return checked


def _check(function: str, name: str, text: str) -> None:
    typed = _TYPED.get(f"{function}.{name}") or _TYPED.get(name)
    label = f"{typed} (`{name}`)" if typed else f"--{name.replace('_', '-')}"
    if not text.strip():
        raise Refusal(
            f"{label} is empty.",
            "Give it a value. If it comes from a variable, check that the variable is set.",
            code="bad_option",
        )
    if name in _LOCATIONS and kind_of(text) is FOLDER:  # no other store takes it
        refuse_url(text, label)
