"""Quantized Mixture-of-Experts checkpoints as checked, kernel-ready shards."""

from importlib import import_module
from typing import TYPE_CHECKING

from moeconv.errors import CheckFailed, MoeconvError, Refusal, Unavailable

if TYPE_CHECKING:
    from moeconv.checks.verify import verify
    from moeconv.convert.demo import demo
    from moeconv.convert.inspect import inspect
    from moeconv.convert.merge import merge
    from moeconv.convert.pad import pad
    from moeconv.convert.preview import plan
    from moeconv.convert.shard import shard
    from moeconv.hub.pull import pull
    from moeconv.hub.push import push
    from moeconv.shards.load import load_rank

__version__ = "0.1.0"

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
_HOMES = {
    "demo": "convert.demo",
    "inspect": "convert.inspect",
    "load_rank": "shards.load",
    "merge": "convert.merge",
    "pad": "convert.pad",
    "plan": "convert.preview",
    "pull": "hub.pull",
    "push": "hub.push",
    "shard": "convert.shard",
    "verify": "checks.verify",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'moeconv' has no attribute {name!r}")
    return getattr(import_module(f"moeconv.{_HOMES[name]}"), name)
