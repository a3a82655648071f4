"""Quantized Mixture-of-Experts checkpoints as verified, kernel-ready shards."""

from importlib import import_module
from typing import TYPE_CHECKING

from moeconv.errors import CheckFailed, MoeconvError, Refusal, Unavailable

if TYPE_CHECKING:
    from moeconv.api.check import check
    from moeconv.api.demo import demo
    from moeconv.api.inspect import inspect
    from moeconv.api.merge import merge
    from moeconv.api.pad import pad
    from moeconv.api.plan import plan
    from moeconv.api.pull import pull
    from moeconv.api.push import push
    from moeconv.api.shard import shard
    from moeconv.api.verify import verify
    from moeconv.serve.load import load_rank

from moeconv.runtime.version import __version__ as __version__

__all__ = [
    "CheckFailed",
    "MoeconvError",
    "Refusal",
    "Unavailable",
    "check",
    "demo",
    "inspect",
    "load_rank",
    "merge",
    "pad",
    "plan",
    "pull",
    "push",
    "shard",
    "verify",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    """The functions are imported on first use: every engine imports this package for its plugin."""
    if name not in __all__:
        raise AttributeError(f"module 'moeconv' has no attribute {name!r}")
    from moeconv.arguments import with_checked_arguments

    module = "serve.load" if name == "load_rank" else f"api.{name}"
    function = with_checked_arguments(getattr(import_module(f"moeconv.{module}"), name))
    function.__module__ = __name__  # where pickle looks for it
    return globals().setdefault(name, function)
