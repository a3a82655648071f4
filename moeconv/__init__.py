"""Quantized Mixture-of-Experts checkpoints as verified, kernel-ready shards."""

from importlib import import_module
from typing import TYPE_CHECKING

from moeconv.errors import CheckFailed, MoeconvError, Refusal, Unavailable

if TYPE_CHECKING:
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

__version__ = "0.2.0"

__all__ = [
    "CheckFailed",
    "MoeconvError",
    "Refusal",
    "Unavailable",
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

# Imported on first use: every engine process imports this package for its plugin.
_MODULES = {
    "demo": "api.demo",
    "inspect": "api.inspect",
    "load_rank": "serve.load",
    "merge": "api.merge",
    "pad": "api.pad",
    "plan": "api.plan",
    "pull": "api.pull",
    "push": "api.push",
    "shard": "api.shard",
    "verify": "api.verify",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'moeconv' has no attribute {name!r}")
    from moeconv.arguments import with_checked_arguments

    function = with_checked_arguments(getattr(import_module(f"moeconv.{_MODULES[name]}"), name))
    function.__module__ = __name__  # where pickle looks for it
    return globals().setdefault(name, function)
