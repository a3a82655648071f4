"""Tiny checkpoints written by the real quantizers, each with its producer's own answer.

    case = exported("gemma4-nvfp4")
    case.path, case.prefix, case.answer["output"]

Nothing in this package imports moeconv. The producers run in a subprocess, on first use;
reading the cache needs none of them.
"""

from .cache import Exported, exported
from .recipes import DEFECTIVE, NAMES

__all__ = ["DEFECTIVE", "NAMES", "Exported", "exported"]
